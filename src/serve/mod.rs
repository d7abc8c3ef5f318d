//! `stockade serve`: JSON-RPC 2.0, one message a line, on standard streams or a unix socket.

mod capacity;
mod connection;
pub mod messages;
mod methods;

pub use connection::APPROVAL_TIMEOUT;

use crate::{Pool, Sandbox, audit, sys};
use capacity::Capacity;
use connection::{Connection, Server};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::Reference;
use stockade_policy::text::quoted;

const MAX_CLIENTS: usize = 256;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  echo '{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"run\",\"params\":{\"argv\":[\"id\"]}}' | stockade serve"
)]
pub struct Options {
    /// Listen on this unix socket instead, for clients of the same user
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// What requests may allow at most
    #[arg(long, value_name = "PROFILE", default_value = "workspace")]
    ceiling: Vec<PathBuf>,
    /// Serve this directory instead of the current one
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Append a JSON line to this file as each run starts and ends
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// How many sandboxes to keep built ahead
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u8).range(..=64))]
    warm: u8,
}

impl Options {
    /// Changes to `dir`. The other paths go on meaning what they did: `dir` is a run's to write.
    fn move_to(&mut self, dir: PathBuf) -> Result<()> {
        // Refuses a directory that is reached through a planted link, as `run --cwd` does.
        let policy = Sandbox::new().profile("system").current_dir(dir).resolve()?;
        for path in &mut self.ceiling {
            if Reference::is_path(&path.to_string_lossy()) && !path.starts_with("~") {
                *path = policy.caller.cwd.join(&path);
            }
        }
        for path in self.audit.iter_mut().chain(&mut self.socket) {
            *path = policy.caller.cwd.join(&path);
        }
        if let Some(file) = &self.audit {
            audit::open(file)?;
        }
        std::env::set_current_dir(&policy.cwd).or_refuse(ErrorKind::Policy, quoted(&policy.cwd))
    }
}

pub fn serve(mut options: Options) -> Result<()> {
    if let Some(dir) = options.cwd.take() {
        options.move_to(dir)?;
    }
    let mut base = Sandbox::new();
    let mut ceiling = Sandbox::new();
    base.freeze_variables();
    for profile in &options.ceiling {
        base.ceiling(profile);
        ceiling.profile(profile);
    }
    ceiling.check()?;
    if let Some(file) = &options.audit {
        audit::open(file)?;
        base.audit(file);
        ceiling.keep_from_commands(file);
    }
    let mut socket = None;
    if let Some(path) = options.socket {
        let listener = listen(&path).or_refuse(ErrorKind::Setup, quoted(&path))?;
        // A run that replaced the socket could pose as the server.
        base.keep_from_commands(&path);
        ceiling.keep_from_commands(&path);
        socket = Some((listener, path));
    }
    sys::keep_one_heap();
    sys::raise_descriptor_limit();
    if options.warm > 0 {
        let pool =
            Pool::new(options.warm.into()).or_refuse(ErrorKind::Setup, "cannot start a thread")?;
        // The default request may be one that this ceiling refuses.
        let _ = base.pool(&pool).warm_up(options.warm.min(2).into());
    }
    let server = Arc::new(Server { base, ceiling, capacity: Capacity::new(options.warm.into()) });
    let served = match socket {
        Some((listener, path)) => accept(&server, &listener, path),
        None => serve_standard_streams(&server),
    };
    served.or_refuse(ErrorKind::Setup, "cannot serve")
}

fn serve_standard_streams(server: &Arc<Server>) -> io::Result<()> {
    let input = sys::duplicate_inherited(0)?;
    let output = sys::duplicate_inherited(1)?;
    Connection::serve(server.clone(), input.into(), output.into());
    if let Some(pool) = &server.base.options().pool {
        pool.close();
    }
    Ok(())
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    stockade_policy::links::real_path_to_write(path)?;
    let is_socket = path.symlink_metadata().is_ok_and(|meta| meta.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    // There is no other thread yet to be affected.
    let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o177));
    let listener = UnixListener::bind(path);
    rustix::process::umask(umask);
    listener
}

fn accept(server: &Arc<Server>, listener: &UnixListener, path: PathBuf) -> io::Result<()> {
    let mut signals = sys::signals::catch(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP])?;
    std::thread::Builder::new().spawn(move || {
        let mut caught = [0];
        let _ = signals.read_exact(&mut caught);
        let _ = std::fs::remove_file(path);
        // Each sandbox ends by itself when this process does.
        std::process::exit(128 + i32::from(caught[0] & 0x7f));
    })?;
    let clients = Arc::new(AtomicUsize::new(0));
    loop {
        let Ok((stream, _)) = listener.accept() else {
            std::thread::sleep(Duration::from_millis(10));
            continue;
        };
        let is_ours = sys::peer_user(&stream) == Ok(rustix::process::geteuid().as_raw());
        if !is_ours || clients.load(Relaxed) >= MAX_CLIENTS {
            continue;
        }
        let Ok(output) = stream.try_clone() else { continue };
        let server = server.clone();
        let clients = clients.clone();
        let _ = std::thread::Builder::new().spawn(move || {
            clients.fetch_add(1, Relaxed);
            Connection::serve(server, OwnedFd::from(stream).into(), OwnedFd::from(output).into());
            clients.fetch_sub(1, Relaxed);
        });
    }
}
