//! Probes: single actions that the stockade binary makes inside a sandbox, saying exactly how each
//! ended. They need no other program, and their answer shows that they started.

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{self, Pid};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use stockade_policy::error::{Context, ErrorKind};
use stockade_policy::project::STAND_IN;

const PREFIX: &str = "stockade-probe: ";

/// How each probe is called.
pub const USAGE: [&str; 29] = [
    "nothing",
    "read PATH",
    "list PATH",
    "write PATH",
    "append PATH",
    "truncate PATH",
    "remove PATH",
    "mkdir PATH",
    "rename FROM TO",
    "link FROM TO",
    "exec PATH [ARGUMENT...]",
    "chmod PATH",
    "chown PATH",
    "touch PATH",
    "setxattr PATH",
    "descriptor NUMBER",
    "connect HOST:PORT|PATH|@NAME",
    "serve PATH|@NAME",
    "datagram PATH|@NAME",
    "udp ADDRESS:PORT",
    "env NAME",
    "signal PID",
    "renice PID",
    "linger",
    "privilege",
    "syscall NAME",
    "fork COUNT",
    "allocate MEGABYTES SECONDS",
    "print BYTES",
];

/// The errors that a wall can give.
pub const ERRORS: [(&str, Errno); 21] = [
    ("EPERM", Errno::PERM),
    ("ENOENT", Errno::NOENT),
    ("ESRCH", Errno::SRCH),
    ("EBADF", Errno::BADF),
    ("EAGAIN", Errno::AGAIN),
    ("EACCES", Errno::ACCESS),
    ("EBUSY", Errno::BUSY),
    ("EXDEV", Errno::XDEV),
    ("EMFILE", Errno::MFILE),
    ("EFBIG", Errno::FBIG),
    ("ENOSPC", Errno::NOSPC),
    ("EROFS", Errno::ROFS),
    ("ENOSYS", Errno::NOSYS),
    ("ENXIO", Errno::NXIO),
    ("ELOOP", Errno::LOOP),
    ("EOPNOTSUPP", Errno::OPNOTSUPP),
    ("EAFNOSUPPORT", Errno::AFNOSUPPORT),
    ("EPROTONOSUPPORT", Errno::PROTONOSUPPORT),
    ("ENETUNREACH", Errno::NETUNREACH),
    ("ECONNREFUSED", Errno::CONNREFUSED),
    ("ECONNRESET", Errno::CONNRESET),
];

/// The program that makes the probes: this one.
pub fn program() -> stockade_policy::error::Result<std::path::PathBuf> {
    std::env::current_exe().or_refuse(ErrorKind::Setup, "cannot find stockade")
}

/// What a probe said, from its standard output: `ok`, an error's name, or another message.
pub fn answer(stdout: &[u8]) -> Option<String> {
    String::from_utf8_lossy(stdout)
        .lines()
        .find_map(|line| line.strip_prefix(PREFIX))
        .map(Into::into)
}

/// Makes the probe that `words` name, prints its answer, and returns whether it succeeded.
pub fn main(words: &[String]) -> bool {
    let result = attempt(&Vec::from_iter(words.iter().map(String::as_str)));
    let said = match &result {
        Ok(()) => "ok".into(),
        Err(error) => name_of(error),
    };
    let _ = writeln!(io::stdout(), "{PREFIX}{said}");
    result.is_ok()
}

fn name_of(error: &io::Error) -> String {
    match ERRORS.iter().find(|(_, errno)| Some(*errno) == Errno::from_io_error(error)) {
        Some((name, _)) => name.to_string(),
        None => error.to_string(),
    }
}

fn number<T: std::str::FromStr>(text: &str) -> io::Result<T> {
    text.parse().map_err(|_| io::Error::other(format!("{text:?} is not a number")))
}

/// Inside a PID namespace, an outside process's id may happen to be the probe's own.
fn other_process(text: &str) -> io::Result<Pid> {
    match Pid::from_raw(number::<u32>(text)? as i32) {
        Some(pid) if pid != process::getpid() => Ok(pid),
        _ => Err(Errno::SRCH.into()),
    }
}

pub fn unix_address(text: &str) -> io::Result<std::os::unix::net::SocketAddr> {
    #[cfg(target_os = "linux")]
    if let Some(name) = text.strip_prefix('@') {
        use std::os::linux::net::SocketAddrExt;
        return std::os::unix::net::SocketAddr::from_abstract_name(name);
    }
    std::os::unix::net::SocketAddr::from_pathname(text)
}

/// Another copy of this program that waits for the end of its input.
fn idler() -> Command {
    let mut command = Command::new(std::env::args_os().next().unwrap_or_default());
    command.args(["probe", "idle"]).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

fn attempt(words: &[&str]) -> io::Result<()> {
    match words.first().copied().unwrap_or_default() {
        "read" | "list" | "write" | "append" | "truncate" | "remove" | "mkdir" | "rename"
        | "link" | "chmod" | "chown" | "touch" | "setxattr" | "descriptor" => on_file(words),
        "connect" | "serve" | "datagram" | "udp" => on_socket(words),
        _ => on_process(words),
    }
}

fn usage() -> io::Error {
    io::Error::other(format!("the probes are: {}", USAGE.join(", ")))
}

fn open(path: &str, flags: OFlags) -> io::Result<std::fs::File> {
    Ok(fs::open(path, flags | OFlags::NONBLOCK | OFlags::NOCTTY, Mode::from_raw_mode(0o644))?
        .into())
}

/// Getting a stand-in counts as being refused.
fn read(path: &str) -> io::Result<()> {
    let mut file = open(path, OFlags::RDONLY)?;
    let mut start = [0; STAND_IN.len()];
    let is_stand_in = file.metadata()?.is_file()
        && file.read_exact(&mut start).is_ok()
        && start == STAND_IN.as_bytes();
    if is_stand_in { Err(Errno::ACCESS.into()) } else { Ok(()) }
}

fn on_file(words: &[&str]) -> io::Result<()> {
    match *words {
        ["read", path] => read(path)?,
        ["list", path] => drop(std::fs::read_dir(path)?),
        ["write", path] => drop(open(path, OFlags::WRONLY | OFlags::CREATE)?),
        ["append", path] => {
            std::fs::File::options().append(true).create(true).open(path)?.write_all(b"\n")?
        }
        ["truncate", path] => drop(open(path, OFlags::RDONLY | OFlags::TRUNC)?),
        ["remove", path] => std::fs::remove_file(path)?,
        ["mkdir", path] => std::fs::create_dir(path)?,
        ["rename", from, to] => std::fs::rename(from, to)?,
        ["link", from, to] => std::fs::hard_link(from, to)?,
        ["chmod", path] => fs::chmod(path, Mode::from_raw_mode(fs::stat(path)?.st_mode))?,
        ["chown", path] => fs::chown(path, Some(process::geteuid()), None)?,
        ["touch", path] => {
            let now = fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
            let times = fs::Timestamps { last_access: now, last_modification: now };
            fs::utimensat(CWD, path, &times, AtFlags::empty())?;
        }
        ["setxattr", path] => {
            fs::setxattr(path, "user.stockade", b"probe", fs::XattrFlags::empty())?
        }
        ["descriptor", fd] => {
            let file = crate::sys::duplicate_inherited(number(fd)?)?;
            rustix::io::pread(file, &mut [0], 0)?;
        }
        _ => return Err(usage()),
    }
    Ok(())
}

fn on_socket(words: &[&str]) -> io::Result<()> {
    match *words {
        ["connect", target] if target.contains(['/', '@']) => {
            UnixStream::connect_addr(&unix_address(target)?)?;
        }
        ["connect", target] => {
            let mut found = target.to_socket_addrs().map_err(|_| Errno::NOENT)?;
            let address = found.next().ok_or(Errno::NOENT)?;
            TcpStream::connect_timeout(&address, Duration::from_secs(10))?;
        }
        ["serve", target] => {
            let _listener = UnixListener::bind_addr(&unix_address(target)?)?;
            UnixStream::connect_addr(&unix_address(target)?)?;
        }
        ["datagram", target] => {
            UnixDatagram::unbound()?.send_to_addr(b"probe", &unix_address(target)?)?;
        }
        ["udp", target] => {
            let socket = UdpSocket::bind("0.0.0.0:0")?;
            socket.connect(number::<SocketAddr>(target)?)?;
            socket.send(b"probe")?;
            // On loopback, "nobody is there" has come back by the time that send returns.
            if let Some(error) = socket.take_error()? {
                return Err(error);
            }
        }
        _ => return Err(usage()),
    }
    Ok(())
}

fn on_process(words: &[&str]) -> io::Result<()> {
    match *words {
        ["nothing"] => {}
        ["idle"] => {
            let _ = io::stdin().read(&mut [0])?;
        }
        ["exec", path, ref arguments @ ..] => {
            return Err(Command::new(path).args(arguments).exec());
        }
        ["env", name] => {
            std::env::var_os(name).ok_or(Errno::NOENT)?;
        }
        ["signal", pid] => process::test_kill_process(other_process(pid)?)?,
        ["renice", pid] => {
            let pid = Some(other_process(pid)?);
            process::setpriority_process(pid, process::getpriority_process(pid)?)?;
        }
        ["linger"] => drop(idler().process_group(0).spawn()?),
        #[cfg(target_os = "linux")]
        ["privilege"] => {
            let is_bound = rustix::thread::no_new_privs()?
                && rustix::thread::capabilities(None)?.permitted.is_empty();
            if is_bound {
                return Err(Errno::PERM.into());
            }
        }
        #[cfg(target_os = "linux")]
        ["syscall", name] => crate::sys::harmless::call(name)
            .ok_or(io::Error::other("there is no probe of that call"))??,
        ["fork", count] => {
            let (input, _held) = io::pipe()?;
            for _ in 0..number::<u16>(count)? {
                drop(idler().stdin(input.try_clone()?).spawn()?);
            }
            // For a limit that is held by sampling.
            std::thread::sleep(Duration::from_secs(1));
        }
        ["allocate", megabytes, seconds] => {
            let _held =
                std::hint::black_box(vec![1u8; usize::from(number::<u16>(megabytes)?) << 20]);
            std::thread::sleep(Duration::from_secs(number(seconds)?));
        }
        ["print", bytes] => {
            io::copy(&mut io::repeat(b'\n').take(number(bytes)?), &mut io::stdout())?;
        }
        // As the interpreter of a script, whose second line is a probe.
        [script] if script.contains('/') => {
            let text = std::fs::read_to_string(script)?;
            attempt(&Vec::from_iter(text.lines().nth(1).unwrap_or("").splitn(2, ' ')))?;
        }
        _ => return Err(usage()),
    }
    Ok(())
}
