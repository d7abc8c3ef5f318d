//! Stopping a sandbox while its supervisor is stopped, since nothing holds its limits meanwhile.
//! Only a parent is told of a SIGSTOP, so the supervisor's state is polled.

use crate::sys::{clone, kill};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, Mode, OFlags, RawDir};
use rustix::io::Result;
use rustix::path::DecInt;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub const INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 25_000_000 };
/// As many processes as a machine can have.
const MOST_PIDS: usize = 4 << 20;

/// Whether the process with this `/proc/PID/stat` has been stopped by a signal.
pub fn is_stopped(stat: BorrowedFd) -> bool {
    let mut start = [0; 64];
    let length = rustix::io::pread(stat, &mut start, 0).unwrap_or(0);
    let end_of_name = start[..length].iter().rposition(|&byte| byte == b')');
    end_of_name.is_some_and(|at| start.get(at + 2) == Some(&b'T'))
}

/// Returns once the supervisor, whose pidfd is `supervisor`, has been continued or has gone.
pub fn wait_while_stopped(stat: BorrowedFd, supervisor: BorrowedFd) {
    while is_stopped(stat)
        && poll(&mut [PollFd::from_borrowed_fd(supervisor, PollFlags::IN)], Some(&INTERVAL))
            == Ok(0)
    {}
}

/// A process tree that no one signal reaches, because it has no PID namespace.
pub struct Tree {
    init: i32,
    /// Init's `children` file.
    children: OwnedFd,
    queue: &'static mut [[u8; 4]],
}

impl Tree {
    pub fn new(init: i32, children: OwnedFd) -> Result<Self> {
        Ok(Self { init, children, queue: clone::pages(4 * MOST_PIDS)?.as_chunks_mut().0 })
    }

    /// Keeps every process stopped while the supervisor is. One that stopped the tree itself
    /// also continues it, and then nothing is done here.
    pub fn follow_stop(&mut self, stat: BorrowedFd, supervisor: BorrowedFd) {
        let init = self.init;
        let mut has_stopped_any = false;
        // A process may fork between being listed and being stopped.
        for _ in 0..64 {
            let mut found_running = false;
            self.visit(|pid, is_running| {
                if is_running {
                    // Init first, so that it never reports that the command has stopped.
                    let _ = kill(init, libc::SIGSTOP);
                    found_running |= kill(pid, libc::SIGSTOP).is_ok();
                }
            });
            has_stopped_any |= found_running;
            if !found_running || !is_stopped(stat) {
                break;
            }
            let _ = poll(&mut [], Some(&Timespec { tv_sec: 0, tv_nsec: 1_000_000 }));
        }
        wait_while_stopped(stat, supervisor);
        if has_stopped_any {
            self.visit(|pid, _| {
                let _ = kill(pid, libc::SIGCONT);
            });
        }
        let _ = kill(init, libc::SIGCONT);
    }

    /// Calls `act` on each of init's descendants, parents first, with whether it is running.
    fn visit(&mut self, mut act: impl FnMut(i32, bool)) {
        let mut length = 0;
        append_pids(self.children.as_fd(), self.queue, &mut length);
        let Ok(proc) = open(fs::CWD, c"/proc") else { return };
        let mut next = 0;
        while next < length {
            let pid = i32::from_ne_bytes(self.queue[next]);
            next += 1;
            let dir = open(proc.as_fd(), DecInt::new(pid));
            let in_dir = |name| open(dir.as_ref().ok()?.as_fd(), name).ok();
            act(pid, !in_dir(c"stat").is_some_and(|stat| is_stopped(stat.as_fd())));
            let Some(tasks) = in_dir(c"task") else { continue };
            let mut buffer = [MaybeUninit::uninit(); 2048];
            let mut threads = RawDir::new(&tasks, &mut buffer);
            while let Some(Ok(thread)) = threads.next() {
                let children = open(tasks.as_fd(), thread.file_name())
                    .and_then(|thread| open(thread.as_fd(), c"children"));
                if let Ok(children) = children {
                    append_pids(children.as_fd(), self.queue, &mut length);
                }
            }
        }
    }
}

fn open(dir: BorrowedFd, name: impl rustix::path::Arg) -> Result<OwnedFd> {
    fs::openat(dir, name, OFlags::CLOEXEC, Mode::empty())
}

/// Adds the numbers in a `children` file to `queue`, after its first `length`.
fn append_pids(children: BorrowedFd, queue: &mut [[u8; 4]], length: &mut usize) {
    let mut chunk = [0; 1024];
    let mut offset = 0;
    let mut pid = 0;
    while let Ok(count @ 1..) = rustix::io::pread(children, &mut chunk, offset) {
        offset += count as u64;
        for &byte in &chunk[..count] {
            if byte.is_ascii_digit() {
                pid = pid * 10 + i32::from(byte - b'0');
            } else if let Some(slot) = queue.get_mut(*length).filter(|_| pid > 0) {
                *slot = std::mem::take(&mut pid).to_ne_bytes();
                *length += 1;
            }
        }
    }
}
