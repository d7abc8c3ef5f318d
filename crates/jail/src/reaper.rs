//! A process outside the walls that cleans up after a sandbox, even one whose supervisor was
//! killed. It is needed only where the kernel would not do that alone: without a PID namespace,
//! or with a cgroup.

use crate::error::{During, Failure, Phase};
use crate::fork_config::{CLONED_NAMESPACES, ForkConfig, NewCgroup};
use crate::protocol::Ready;
use crate::remove_tree::{open_directory, remove_tree};
use crate::sys::confine::write_file;
use crate::sys::{self, clone};
use crate::{channel, init, pause};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, CWD, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{self, Pid, Signal};
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// What the reaper has made or opened.
#[derive(Default)]
struct Held<'a> {
    /// It is held open, because what is at its path can have been changed.
    scratch: Option<(&'a CStr, OwnedFd)>,
    cgroup: Option<&'a CStr>,
    /// The reaper's own `children` file, if orphans come to it.
    children: Option<OwnedFd>,
}

/// The sandbox is ended when `requests` is closed, or when the pidfd `supervisor` says so.
///
/// # Safety
/// As for [`init::main`].
#[expect(unsafe_code)]
pub unsafe fn main(
    config: &ForkConfig,
    control: BorrowedFd,
    supervisor: BorrowedFd,
    requests: BorrowedFd,
) {
    let mut held = Held::default();
    match start_init(config, control, supervisor, &mut held) {
        Ok(init) => {
            let mut keep = [
                supervisor.as_raw_fd(),
                requests.as_raw_fd(),
                init.pidfd.as_raw_fd(),
                held.children.as_ref().map_or(-1, AsRawFd::as_raw_fd),
                held.scratch.as_ref().map_or(-1, |(_, dir)| dir.as_raw_fd()),
            ];
            // SAFETY: the caller's promise. If this fails, the supervisor's ends of the sockets are
            // still open here, and so it must not be waited for.
            let may_wait = unsafe { clone::close_all_but(&mut keep) }.is_ok();
            if may_wait {
                let _ = watch(&init, [supervisor, requests]);
            }
            let _ = process::pidfd_send_signal(&init.pidfd, Signal::KILL);
            let _ = init.wait();
            if let Some(children) = &held.children {
                kill_descendants(children.as_fd());
            }
            // The supervisor may still want to read the cgroup's counters.
            while may_wait
                && wait_for_any([supervisor, requests], None) == [false, true]
                && channel::receive::<()>(requests).is_ok()
            {}
        }
        Err(failure) => {
            let _ = channel::send(control, &Ready::Err(failure), &[], &[]);
        }
    }
    if let Some((path, dir)) = held.scratch {
        let _ = remove_tree(path, dir);
    }
    if let Some(path) = held.cgroup {
        let _ = fs::rmdir(path);
    }
}

#[expect(unsafe_code)]
fn start_init<'a>(
    config: &'a ForkConfig,
    control: BorrowedFd,
    supervisor: BorrowedFd,
    held: &mut Held<'a>,
) -> std::result::Result<clone::Process, Failure> {
    // Out of reach of a signal to the supervisor's whole group.
    process::setsid().during(Phase::Process)?;
    clone::stop_ignoring_signals();
    if !config.has_namespaces {
        process::set_child_subreaper(Some(process::getpid())).during(Phase::Process)?;
        let children = fs::open(c"/proc/thread-self/children", OFlags::CLOEXEC, Mode::empty());
        held.children = Some(children.during(Phase::Process)?);
    }
    if let Some(path) = &config.scratch_directory {
        held.scratch = Some((path, make_directory(path).during(Phase::Scratch)?));
    }
    let mut cgroup = None;
    if let Some(wanted) = &config.cgroup {
        let dir = make_directory(&wanted.path).during(Phase::Cgroup)?;
        held.cgroup = Some(&wanted.path);
        set_limits(dir.as_fd(), wanted).during(Phase::Cgroup)?;
        cgroup = Some(dir);
    }
    let namespaces = if config.has_namespaces { CLONED_NAMESPACES } else { 0 };
    // SAFETY: init does not allocate or lock, and this is the top of a new process.
    let init = unsafe {
        let main = || init::main(config, control, supervisor);
        clone::fork(namespaces, cgroup.as_ref().map(AsFd::as_fd), main)
    };
    init.during(if cgroup.is_some() { Phase::Cgroup } else { Phase::Process })
}

fn make_directory(path: &CStr) -> Result<OwnedFd> {
    fs::mkdir(path, Mode::RWXU)?;
    let dir = open_directory(CWD, path);
    if dir.is_err() {
        let _ = fs::rmdir(path);
    }
    dir
}

fn set_limits(dir: BorrowedFd, cgroup: &NewCgroup) -> Result<()> {
    for (file, value) in &cgroup.settings {
        match write_file(dir, file, value.as_bytes()) {
            // The kernel does not account for swap.
            Err(Errno::NOENT) if *file == c"memory.swap.max" => {}
            result => result?,
        }
    }
    Ok(())
}

/// Returns which of `fds` are ready.
fn wait_for_any<const N: usize>(fds: [BorrowedFd; N], timeout: Option<&Timespec>) -> [bool; N] {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = rustix::io::retry_on_intr(|| poll(&mut fds, timeout));
    fds.map(|fd| !fd.revents().is_empty())
}

/// Waits for init or the supervisor to end, or for `requests` to be closed.
fn watch(init: &clone::Process, [supervisor, requests]: [BorrowedFd; 2]) -> Result<()> {
    let changed = clone::signal_descriptor(libc::SIGCHLD)?;
    let mut following: Option<(OwnedFd, pause::Tree)> = None;
    loop {
        let fds = [changed.as_fd(), requests, supervisor, init.pidfd.as_fd()];
        let timeout = following.as_ref().map(|_| &pause::INTERVAL);
        let [has_changed, has_message, false, false] = wait_for_any(fds, timeout) else {
            return Ok(());
        };
        if has_changed {
            // Without a PID namespace the command can stop init, which would then never report.
            rustix::io::read(&changed, &mut [0; size_of::<libc::signalfd_siginfo>()])?;
            process::pidfd_send_signal(&init.pidfd, Signal::CONT)?;
        }
        if has_message {
            // One with no descriptors ends the sandbox, and leaves its scratch for now.
            let ((), [Some(stat), Some(children), ..]) = channel::receive(requests)? else {
                return Ok(());
            };
            following = Some((stat, pause::Tree::new(init.pid, children)?));
        }
        if let Some((stat, tree)) = &mut following
            && pause::is_stopped(OwnedFd::as_fd(stat))
        {
            tree.follow_stop(OwnedFd::as_fd(stat), supervisor);
        }
    }
}

/// Kills children until none is left. Each one's own children become ours as it dies.
fn kill_descendants(children: BorrowedFd) {
    let mut list = [0; 4096];
    loop {
        let length = rustix::io::pread(children, &mut list, 0).unwrap_or(0);
        // Only a number that a space follows is whole.
        let words = list[..length]
            .split_inclusive(|&byte| byte == b' ')
            .filter_map(|word| word.strip_suffix(b" "));
        for pid in words.filter_map(|word| str::from_utf8(word).ok()?.parse().ok()) {
            // The whole group at once, or a fork loop could outrun this one. It cannot hold an
            // outside process, because init began a session.
            if let Ok(group) = process::getpgid(Pid::from_raw(pid)) {
                let _ = process::kill_process_group(group, Signal::KILL);
            }
            let _ = sys::kill(pid, libc::SIGKILL);
        }
        let options = if length == 0 { libc::WNOHANG } else { 0 };
        if sys::wait(-1, options | libc::__WALL).is_err() {
            return;
        }
        while let Ok(Some(_)) = sys::wait(-1, libc::WNOHANG | libc::__WALL) {}
    }
}
