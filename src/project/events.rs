//! inotify: what happens to the names in some directories, and when a stand-in is opened.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Each watch counts against a limit that the user's editor needs too.
pub const MOST_DIRECTORIES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub enum Change {
    Created,
    /// The two halves of a rename have the same number.
    MovedOut(u32),
    MovedIn(u32),
    Deleted,
    Opened,
    ClosedAfterReading,
    ClosedAfterWriting,
    StandInOpened,
    /// Events have been lost.
    Overflow,
}

pub struct Event {
    pub path: PathBuf,
    pub change: Change,
    pub is_directory: bool,
}

/// It is readable while there are events to take.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct Instance(Option<OwnedFd>);

impl AsFd for Instance {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("it is open until it is dropped").as_fd()
    }
}

#[cfg(target_os = "linux")]
pub use linux::Events;

#[cfg(target_os = "linux")]
mod linux {
    use super::*;
    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
    use std::collections::HashMap;
    use std::ffi::OsStr;
    use std::mem::MaybeUninit;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::net::UnixStream;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    /// A user has 128 by default, and their editor needs some.
    const MOST_INSTANCES: usize = 32;
    /// A run can make events faster than they are read.
    const MOST_AT_ONCE: usize = 32 << 10;

    static INSTANCES: AtomicUsize = AtomicUsize::new(0);

    pub struct Events {
        pub fd: Arc<Instance>,
        directories: HashMap<i32, PathBuf>,
        stand_ins: HashMap<i32, PathBuf>,
    }

    impl Events {
        pub fn new() -> Option<Self> {
            if INSTANCES.load(Relaxed) >= MOST_INSTANCES {
                return None;
            }
            let fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
            let fd = Arc::new(Instance(Some(fd)));
            INSTANCES.fetch_add(1, Relaxed);
            Some(Self { fd, directories: HashMap::new(), stand_ins: HashMap::new() })
        }

        /// Returns whether it is now watched.
        pub fn watch_directory(&mut self, dir: &Path) -> bool {
            let flags = WatchFlags::CREATE
                | WatchFlags::MOVE
                | WatchFlags::DELETE
                | WatchFlags::OPEN
                | WatchFlags::CLOSE;
            if self.directories.len() >= MOST_DIRECTORIES {
                return false;
            }
            let watch = inotify::add_watch(
                &self.fd,
                dir,
                flags | WatchFlags::EXCL_UNLINK | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW,
            );
            watch.map(|watch| self.directories.insert(watch, dir.into())).is_ok()
        }

        /// Watches what is at `path` in the sandbox that has this `root`.
        pub fn watch_stand_in(&mut self, root: &OwnedFd, path: &Path) {
            let inside = Path::new(&stockade_jail::sys::path_of(root))
                .join(path.strip_prefix("/").unwrap_or(path));
            if let Ok(watch) = inotify::add_watch(
                &self.fd,
                inside,
                WatchFlags::OPEN | WatchFlags::DONT_FOLLOW | WatchFlags::MASK_CREATE,
            ) {
                self.stand_ins.insert(watch, path.into());
            }
        }

        /// What has happened since this was last called.
        pub fn take(&mut self) -> Vec<Event> {
            let mut buffer = [MaybeUninit::uninit(); 16 << 10];
            let mut reader = inotify::Reader::new(&self.fd, &mut buffer);
            let mut events = Vec::new();
            while (events.len() < MOST_AT_ONCE || !reader.is_buffer_empty())
                && let Ok(event) = reader.next()
            {
                let flags = event.events();
                let is_directory = flags.contains(ReadFlags::ISDIR);
                let mut add = |path, change| events.push(Event { path, change, is_directory });
                if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                    add(PathBuf::new(), Change::Overflow);
                } else if flags.contains(ReadFlags::IGNORED) {
                    self.directories.remove(&event.wd());
                    self.stand_ins.remove(&event.wd());
                } else if let Some(path) =
                    self.stand_ins.get(&event.wd()).filter(|_| flags.contains(ReadFlags::OPEN))
                {
                    add(path.clone(), Change::StandInOpened);
                } else if let Some(dir) = self.directories.get(&event.wd())
                    && let Some(name) = event.file_name()
                    && let Some(change) = change_of(flags, event.cookie())
                {
                    add(dir.join(OsStr::from_bytes(name.to_bytes())), change);
                }
            }
            events
        }
    }

    impl Drop for Events {
        fn drop(&mut self) {
            for &watch in self.directories.keys().chain(self.stand_ins.keys()) {
                let _ = inotify::remove_watch(&self.fd, watch);
            }
            INSTANCES.fetch_sub(1, Relaxed);
        }
    }

    /// The last close of an inotify instance can wait 20 ms for an SRCU grace period. So a copy is
    /// put in a socket that is then lost in itself, and the kernel's garbage collector closes that.
    impl Drop for Instance {
        fn drop(&mut self) {
            if let (Some(fd), Ok((ours, lost))) = (self.0.take(), UnixStream::pair()) {
                let _ = stockade_jail::channel::send(
                    &ours,
                    &(),
                    &[Some(fd.as_fd()), Some(lost.as_fd())],
                    &[],
                );
                drop(fd);
            }
        }
    }

    fn change_of(flags: ReadFlags, cookie: u32) -> Option<Change> {
        let changes = [
            (ReadFlags::CREATE, Change::Created),
            (ReadFlags::MOVED_FROM, Change::MovedOut(cookie)),
            (ReadFlags::MOVED_TO, Change::MovedIn(cookie)),
            (ReadFlags::DELETE, Change::Deleted),
            (ReadFlags::OPEN, Change::Opened),
            (ReadFlags::CLOSE_NOWRITE, Change::ClosedAfterReading),
            (ReadFlags::CLOSE_WRITE, Change::ClosedAfterWriting),
        ];
        changes.into_iter().find(|(flag, _)| flags.contains(*flag)).map(|(_, change)| change)
    }
}

/// There is no inotify, so the tree is only searched from time to time.
#[cfg(not(target_os = "linux"))]
pub struct Events {
    pub fd: Arc<Instance>,
}

#[cfg(not(target_os = "linux"))]
impl Events {
    pub fn new() -> Option<Self> {
        None
    }

    pub fn watch_directory(&mut self, _: &Path) -> bool {
        false
    }

    pub fn watch_stand_in(&mut self, _: &OwnedFd, _: &Path) {}

    pub fn take(&mut self) -> Vec<Event> {
        Vec::new()
    }
}
