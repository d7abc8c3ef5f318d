//! Opening a file that stockade writes a record to: a report, an audit log, test results.

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};
use stockade_policy::links::real_path_to_write;

/// How long a FIFO is given to find a reader. One that a run left will never have any.
const READER_TIMEOUT: Duration = Duration::from_secs(2);

/// Makes or empties the file at `path`. A name such as `/dev/stdout` is appended to instead.
pub fn create(path: &Path) -> io::Result<File> {
    let real = real_path_to_write(path)?;
    let position = if is_stream(&real) { OFlags::APPEND } else { OFlags::TRUNC };
    open(&real, OFlags::WRONLY | position, 0o666)
}

/// Opens the log at `path` to be read and added to. A new one is private.
pub fn append(path: &Path) -> io::Result<File> {
    let real = real_path_to_write(path)?;
    let file = open(&real, OFlags::RDWR | OFlags::APPEND, 0o600)?;
    if !is_stream(&real) && !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(file)
}

/// Whether `real` is a device or one of this process's descriptors.
fn is_stream(real: &Path) -> bool {
    real.starts_with("/proc") || real.starts_with("/dev") && !real.starts_with("/dev/shm")
}

fn open(real: &Path, flags: OFlags, mode: u16) -> io::Result<File> {
    let flags = flags | OFlags::CREATE | OFlags::NOCTTY | OFlags::CLOEXEC;
    let began = Instant::now();
    let file = loop {
        match open_once(real, flags | OFlags::NONBLOCK, Mode::from_raw_mode(mode as _)) {
            Err(Errno::NXIO) if began.elapsed() < READER_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(10));
            }
            Err(Errno::NXIO) => return Err(io::Error::other("nothing is reading from it")),
            result => break result?,
        }
    };
    rustix::fs::fcntl_setfl(&file, flags & OFlags::APPEND)?;
    Ok(file.into())
}

/// Follows no link that a concurrent run has made since `real` was judged.
fn open_once(real: &Path, flags: OFlags, mode: Mode) -> rustix::io::Result<std::os::fd::OwnedFd> {
    if is_stream(real) {
        return rustix::fs::open(real, flags, mode);
    }
    #[cfg(target_os = "linux")]
    return rustix::fs::openat2(
        rustix::fs::CWD,
        real,
        flags,
        mode,
        rustix::fs::ResolveFlags::NO_SYMLINKS,
    );
    #[cfg(not(target_os = "linux"))]
    rustix::fs::open(real, flags | OFlags::from_bits_retain(libc::O_NOFOLLOW_ANY as _), mode)
}
