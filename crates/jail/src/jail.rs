//! The supervisor's handle on one sandbox.

use crate::channel;
use crate::cover::{Shown, cover};
use crate::error::{During, Failure, Phase};
use crate::event::{Reach, Stream};
use crate::fork_config::ForkConfig;
use crate::init_process::InitProcess;
use crate::landlock::Ruleset;
use crate::prefork::Prefork;
use crate::procfs::{self, InitFiles};
use crate::protocol::{self, ExecRequest, FileIdentity, MAX_BODY, Ready, ReadyFds, Request};
use crate::spec::{Spec, c_path};
use crate::sys::{Rusage, errno, lock, socket_pair};
use rustix::io::Errno;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

/// One sandbox. Dropping it ends all that runs in it.
#[derive(Debug)]
pub struct Jail {
    config: ForkConfig,
    /// The supervisor's own `stat` file, until the reaper has been given it.
    supervisor_stat: Option<File>,
    /// The root of the sandbox's tmpfs. While this is open, so is the filesystem.
    pub tmpfs: Option<OwnedFd>,
    /// The sandbox's `/proc/sysvipc/shm`, if the spec `measures_memory`.
    pub shared_memory: Option<File>,
    /// Absent if `/proc` cannot show the sandbox's processes.
    pub init_files: Option<InitFiles>,
    // Last, so that init takes the tmpfs down, as it exits, while the rest is dropped.
    init: InitProcess,
}

/// The descriptors of a new sandbox that the supervisor must serve.
#[derive(Debug, Default)]
pub struct JailFds {
    /// Where seccomp notifications arrive.
    pub listener: Option<OwnedFd>,
    /// Where DNS queries arrive.
    pub resolver: Option<OwnedFd>,
    /// The master side of the private terminal.
    pub terminal: Option<OwnedFd>,
}

/// A program to start. Paths are as the sandbox sees them.
#[derive(Debug)]
pub struct Command<'a> {
    /// Tells the commands of one sandbox apart.
    pub id: u64,
    pub program: &'a Path,
    /// The file that must be at `program`, or the command fails with `ESTALE`.
    pub identity: Option<FileIdentity>,
    pub exec_by: ExecBy<'a>,
    pub argv: &'a [OsString],
    pub env: &'a BTreeMap<OsString, OsString>,
    pub cwd: &'a Path,
    pub streams: &'a [Stream; 3],
    /// Each must have been sent to `events`, as its number and its descriptor.
    pub others: &'a [(i32, Stream)],
    /// A socket, on which the command's [`Event`](crate::Event)s are sent.
    pub events: BorrowedFd<'a>,
    /// The command starts as the terminal's foreground job.
    pub has_terminal: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum ExecBy<'a> {
    Path,
    /// The descriptor whose identity was checked.
    Descriptor,
    /// This path, which leads to that descriptor. A script's interpreter must be given a path.
    LinkToDescriptor(&'a Path),
}

impl Jail {
    /// Begins to build a sandbox. Landlock will let `streams` be opened again, as `/dev/stdout` is.
    /// Init's copy of this process's memory is overwritten at `secrets`.
    pub fn start(
        spec: &Spec,
        streams: &[BorrowedFd],
        prefork: &Prefork,
        secrets: &[&[u8]],
    ) -> Result<Self, Failure> {
        let ruleset = match &spec.landlock {
            Some(landlock) => Some(Ruleset::new(landlock, streams).during(Phase::Landlock)?),
            None => None,
        };
        let body = protocol::encode_config(spec, ruleset.as_ref().map(|it| it.handled));
        let config = ForkConfig::of(spec);
        let init = prefork.init_for(&config, secrets)?;
        let supervisor_stat = procfs::own_stat();
        let fds =
            [ruleset.as_ref().map(|it| it.fd.as_fd()), supervisor_stat.as_ref().map(AsFd::as_fd)];
        match channel::send(&*lock(&init.control), &body.len(), &fds, &body) {
            // Init has failed, and its reply says why.
            Err(Errno::PIPE | Errno::CONNRESET) => {}
            sent => sent.during(Phase::Process)?,
        }
        Ok(Self {
            config,
            supervisor_stat,
            tmpfs: None,
            shared_memory: None,
            init_files: None,
            init,
        })
    }

    /// Waits until every wall is up. If this fails, no command has started or will.
    pub fn wait_until_ready(&mut self) -> Result<JailFds, Failure> {
        let reply = channel::receive::<Ready>(&*lock(&self.init.control));
        let (ready, fds) = reply.during(Phase::Process)?;
        ready?;
        let fds = ReadyFds::from_descriptors(fds);
        self.tmpfs = fds.tmpfs;
        self.shared_memory = fds.shared_memory.map(File::from);
        if let (Some(supervisor_stat), Some(stat), Some(children)) =
            (self.supervisor_stat.take(), fds.stat, fds.children)
        {
            if let Some(reaper) = self.init.reaper.as_ref().filter(|_| !self.has_namespaces()) {
                let fds = [Some(supervisor_stat.as_fd()), Some(children.as_fd())];
                let _ = channel::send(reaper, &(), &fds, &[]);
            }
            self.init_files = Some(InitFiles { stat: stat.into(), children: children.into() });
        }
        Ok(JailFds { listener: fds.listener, resolver: fds.resolver, terminal: fds.terminal })
    }

    /// Asks for `command` to be started. This need not wait until the sandbox is ready: init takes
    /// no request before every wall is up.
    pub fn exec(&self, command: &Command) -> Result<(), Errno> {
        let executed = match command.exec_by {
            ExecBy::Path => command.program,
            ExecBy::Descriptor => Path::new(""),
            ExecBy::LinkToDescriptor(link) => link,
        };
        let mut body = Vec::with_capacity(4096);
        for path in [command.program, executed, command.cwd] {
            push_string(&mut body, &[path.as_os_str()])?;
        }
        for argument in command.argv {
            push_string(&mut body, &[argument])?;
        }
        for (name, value) in command.env {
            push_string(&mut body, &[name, "=".as_ref(), value])?;
        }
        if body.len() > MAX_BODY {
            return Err(Errno::TOOBIG);
        }
        let request = ExecRequest {
            id: command.id,
            body_length: body.len(),
            argument_count: command.argv.len(),
            identity: command.identity,
            keeps_descriptor: matches!(command.exec_by, ExecBy::LinkToDescriptor(_)),
            on_terminal: command.streams.each_ref().map(|it| matches!(it, Stream::Terminal)),
            has_terminal: command.has_terminal,
            others: (
                command.others.len() as u8,
                command.others.iter().map(|it| it.0 + 1).max().unwrap_or(0),
            ),
        };
        let [input, output, errors] = command.streams.each_ref().map(Stream::descriptor);
        self.send(Request::Exec(request), &[Some(command.events), input, output, errors], &body)
    }

    pub fn signal(&self, id: u64, signal: i32, reach: Reach) {
        let _ = self.send(Request::Signal { id, signal, reach }, &[], &[]);
    }

    /// Continues a stopped command, in the terminal's foreground if it `has_terminal`.
    pub fn resume(&self, id: u64, has_terminal: bool) {
        let _ = self.send(Request::Resume { id, has_terminal }, &[], &[]);
    }

    /// A new socket in the sandbox's network.
    pub fn socket(
        &self,
        family: AddressFamily,
        kind: SocketType,
        protocol: u32,
    ) -> Result<OwnedFd, Errno> {
        if !self.config.has_own_network {
            let protocol = NonZeroU32::new(protocol).map(Protocol::from_raw);
            return rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, protocol);
        }
        let (reply, theirs) = socket_pair()?;
        let request = Request::Socket { family: family.as_raw(), kind: kind.as_raw(), protocol };
        self.send(request, &[Some(theirs.as_fd())], &[])?;
        drop(theirs);
        let ((), [socket, ..]) = channel::receive(reply)?;
        socket.ok_or(Errno::AFNOSUPPORT)
    }

    /// What the processes that init has reaped have used. Fails with `EPIPE` once init has gone.
    pub fn reaped(&self) -> Result<Rusage, Errno> {
        self.status().map(|(reaped, _)| reaped)
    }

    /// Mounts over what is at `path` now.
    pub fn cover(&self, path: &Path, shown: Shown) -> Result<(), Errno> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = lock(&ONE_AT_A_TIME);
        cover(self.status()?.1.ok_or(Errno::NOTSUP)?.as_fd(), &c_path(path), shown)
    }

    fn status(&self) -> Result<(Rusage, Option<OwnedFd>), Errno> {
        let (reply, theirs) = socket_pair()?;
        reply.set_read_timeout(Some(STATUS_TIMEOUT)).map_err(errno)?;
        self.send(Request::Status, &[Some(theirs.as_fd())], &[]).map_err(|_| Errno::PIPE)?;
        drop(theirs);
        channel::receive(reply).map(|(reaped, [mounts, ..])| (reaped, mounts))
    }

    pub fn has_namespaces(&self) -> bool {
        self.config.has_namespaces
    }

    pub fn cgroup(&self) -> Option<&Path> {
        let cgroup = self.config.cgroup.as_ref()?;
        Some(OsStr::from_bytes(cgroup.path.to_bytes()).as_ref())
    }

    /// Ends everything in the sandbox, whatever its init is doing.
    pub fn kill(&self) {
        self.init.kill();
    }

    /// Ends everything in the sandbox, and waits until nothing of it is left.
    pub fn close(&self) {
        self.init.close();
    }

    fn send(&self, request: Request, fds: &[Option<BorrowedFd>], body: &[u8]) -> Result<(), Errno> {
        channel::send(&*lock(&self.init.control), &request, fds, body)
    }
}

/// Appends `parts` as one C string. A NUL in one would be taken for the start of the next.
fn push_string(body: &mut Vec<u8>, parts: &[&OsStr]) -> Result<(), Errno> {
    for part in parts {
        if part.as_bytes().contains(&0) {
            return Err(Errno::INVAL);
        }
        body.extend(part.as_bytes());
    }
    body.push(0);
    Ok(())
}
