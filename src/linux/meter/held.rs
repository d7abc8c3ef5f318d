//! What a process tree holds besides its private memory: files with no name, and the kernel's
//! buffers. Each is counted once, by its inode, however many processes have it.

use crate::sys::process::{Shareable, is_shared};
use rustix::fs::{Mode, OFlags};
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use stockade_jail::Jail;
use stockade_jail::procfs::{self, Process, Tree, unless_gone};
use stockade_jail::unix_diag::{self, Attribute};

/// Fewer pipes and sockets than this hold too little to be worth asking about.
const MANY: usize = 32;

#[derive(Default)]
pub struct Held {
    /// The sizes of shared anonymous mappings and memfds.
    anonymous: HashMap<u64, u64>,
    /// The sizes of files that were deleted from the directory that stands in for scratch.
    deleted: HashMap<u64, u64>,
    /// A path by which each pipe can be opened.
    pipes: HashMap<u64, String>,
    sockets: HashSet<u64>,
}

impl Held {
    pub fn by(tree: &Tree, scratch: Option<&Path>) -> io::Result<Self> {
        let scratch = scratch.map(Path::to_string_lossy);
        let mut held = Self::default();
        for process in tree.members.iter().filter(|it| it.is_alive()) {
            held.add_mappings(process, scratch.as_deref())?;
        }
        // An open file's size is known exactly, and so replaces that of its mapping.
        for process in tree.members.iter().filter(|it| it.is_alive()) {
            let first = process.live_thread()?;
            for thread in process.thread_ids()? {
                // A thread can have descriptors of its own.
                if thread == first || is_shared(Shareable::Descriptors, thread, first) != Ok(true) {
                    unless_exiting(thread, held.add_descriptors(thread, scratch.as_deref()))?;
                }
            }
        }
        Ok(held)
    }

    /// Where the size of the file that `/proc` calls `name` is kept, if it is counted.
    fn sizes_for(&mut self, name: &str, scratch: Option<&str>) -> Option<&mut HashMap<u64, u64>> {
        let name = name.strip_suffix(" (deleted)")?;
        if name == "/dev/zero" || name.starts_with("/memfd:") {
            Some(&mut self.anonymous)
        } else {
            scratch.filter(|dir| name.starts_with(dir)).map(|_| &mut self.deleted)
        }
    }

    /// A file that is only mapped counts at the size of its mappings: its pages stay when no process
    /// shows them.
    fn add_mappings(&mut self, process: &Process, scratch: Option<&str>) -> io::Result<()> {
        let thread = process.live_thread()?;
        let maps = unless_exiting(thread, procfs::read(thread, "maps"))?.unwrap_or_default();
        let mut own = HashMap::<u64, u64>::new();
        for line in maps.lines() {
            let name = line.find('/').map_or("", |at| &line[at..]);
            if let Some(sizes) = self.sizes_for(name, scratch)
                && let Some((inode, size)) = parse_mapping(line)
            {
                let mapped = own.entry(inode).or_default();
                *mapped += size;
                let most = sizes.entry(inode).or_default();
                *most = (*most).max(*mapped);
            }
        }
        Ok(())
    }

    fn add_descriptors(&mut self, thread: i32, scratch: Option<&str>) -> io::Result<()> {
        for number in procfs::numbers_in(&format!("/proc/{thread}/fd"))? {
            let path = format!("/proc/{thread}/fd/{number}");
            let Some(target) = unless_gone(std::fs::read_link(&path))? else { continue };
            let target = target.to_string_lossy();
            let inode = |kind| target.strip_prefix(kind)?.strip_suffix(']')?.parse::<u64>().ok();
            if let Some(inode) = inode("pipe:[") {
                self.pipes.insert(inode, path);
            } else if let Some(inode) = inode("socket:[") {
                self.sockets.insert(inode);
            } else if let Some(sizes) = self.sizes_for(&target, scratch)
                && let Some(meta) = unless_gone(std::fs::metadata(&path))?
            {
                sizes.insert(meta.ino(), meta.blocks() * 512);
            }
        }
        Ok(())
    }

    pub fn anonymous(&self) -> u64 {
        self.anonymous.values().sum()
    }

    pub fn deleted_from_scratch(&self) -> u64 {
        self.deleted.values().sum()
    }

    /// The bytes that wait in pipes and sockets. `member` is in the sandbox's network.
    pub fn buffered(&self, member: i32, jail: &Jail) -> u64 {
        if self.pipes.len() + self.sockets.len() < MANY {
            return 0;
        }
        let mut total = self.pipes.values().filter_map(|path| pipe_contents(path)).sum();
        let unix = unix_diag::list(jail, unix_diag::ANY_STATE, Attribute::Queues);
        for (inode, queues) in unix.unwrap_or_default() {
            if let Some(unread) = queues.first_chunk().filter(|_| self.sockets.contains(&inode)) {
                total += u64::from(u32::from_ne_bytes(*unread));
            }
        }
        for table in ["net/tcp", "net/tcp6", "net/udp", "net/udp6"] {
            let table = procfs::read(member, table).ok().flatten().unwrap_or_default();
            for (inode, queued) in table.lines().filter_map(parse_socket) {
                if self.sockets.contains(&inode) {
                    total += queued;
                }
            }
        }
        total
    }
}

/// Once a thread has let go of its memory, its files in `/proc` are root's.
fn unless_exiting<T: Default>(thread: i32, result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(_) if Process::read(thread)?.is_none_or(|it| it.resident_pages == 0) => {
            Ok(T::default())
        }
        result => result,
    }
}

fn pipe_contents(path: &str) -> Option<u64> {
    // The descriptor may be another file's by now, and opening some devices acts on them.
    let handle =
        File::from(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?);
    if handle.metadata().ok()?.mode() & libc::S_IFMT != libc::S_IFIFO {
        return None;
    }
    let path = stockade_jail::sys::path_of(&handle);
    let pipe = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
    // One whose mode keeps us out is taken to be as full as a pipe can be made.
    Some(pipe.and_then(rustix::io::ioctl_fionread).unwrap_or(1 << 20))
}

/// The inode and size of a line of `/proc/PID/maps`.
fn parse_mapping(line: &str) -> Option<(u64, u64)> {
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let size = u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?;
    Some((fields.nth(3)?.parse().ok()?, size))
}

/// The inode in a row of `/proc/net/tcp` and its like, and the bytes in its two queues.
fn parse_socket(row: &str) -> Option<(u64, u64)> {
    let fields = Vec::from_iter(row.split_whitespace());
    let (unsent, unread) = fields.get(4)?.split_once(':')?;
    let queued = u64::from_str_radix(unsent, 16).ok()? + u64::from_str_radix(unread, 16).ok()?;
    Some((fields.get(9)?.parse().ok()?, queued))
}

/// The resident and swapped size of the segments in an open `/proc/sysvipc/shm`.
pub fn system_v_memory(segments: &File) -> io::Result<u64> {
    let table = procfs::read_afresh(segments)?;
    let sizes = table.lines().flat_map(|line| line.split_whitespace().rev().take(2));
    Ok(sizes.filter_map(|size| size.parse::<u64>().ok()).sum())
}
