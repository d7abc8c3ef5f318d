//! A process outside the walls that clears up after a sandbox, even one whose supervisor was
//! killed. It is needed only where the kernel would not do that alone: without a PID namespace,
//! or with a cgroup. It never allocates.

use super::foundation::{BORN_INTO, Ground};
use super::pause;
use super::protocol::{At, Failure, Ready, Stage};
use crate::sys::confine::write_file;
use crate::sys::{self, clone, signals, wire};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, AtFlags, Mode, OFlags, RawDir};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;
use rustix::process::{self, Pid, Signal};
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// What has been made, and so must be removed.
#[derive(Default)]
struct Made<'a> {
    /// Held open, because what is at its path can have been changed.
    scratch: Option<(&'a CStr, OwnedFd)>,
    cgroup: Option<&'a CStr>,
}

/// The sandbox is ended when `lifeline` is closed, or when the pidfd `supervisor` says so.
pub fn main(ground: &Ground, control: BorrowedFd, supervisor: BorrowedFd, lifeline: BorrowedFd) {
    let mut made = Made::default();
    match start(ground, control, supervisor, &mut made) {
        Ok((init, children)) => {
            let held =
                [children.as_ref(), made.scratch.as_ref().map(|(_, dir)| dir), Some(&init.pidfd)];
            let [a, b, c] = held.map(|fd| fd.map_or(-1, AsRawFd::as_raw_fd));
            // If this fails we still hold the supervisor's sockets, so we must not wait for it.
            let may_wait =
                clone::close_all_but(&mut [supervisor.as_raw_fd(), lifeline.as_raw_fd(), a, b, c])
                    .is_ok();
            if may_wait {
                let _ = watch(&init, [supervisor, lifeline]);
            }
            let _ = process::pidfd_send_signal(&init.pidfd, Signal::KILL);
            let _ = init.wait();
            children.iter().for_each(|children| kill_descendants(children.as_fd()));
            // The supervisor may still want to read the cgroup's counters.
            if may_wait {
                while wait_for_any([supervisor, lifeline], None) == [false, true]
                    && wire::receive::<()>(lifeline).is_ok()
                {}
            }
        }
        Err(failure) => _ = wire::send(control, &Ready::Err(failure), &[], &[]),
    }
    made.scratch.into_iter().for_each(|(path, dir)| _ = remove_tree(path, dir));
    made.cgroup.into_iter().for_each(|path| _ = fs::rmdir(path));
}

/// Returns init, and the list of this process's children if orphans will be on it.
fn start<'a>(
    ground: &'a Ground,
    control: BorrowedFd,
    supervisor: BorrowedFd,
    made: &mut Made<'a>,
) -> std::result::Result<(clone::Process, Option<OwnedFd>), Failure> {
    // Out of reach of a signal to the supervisor's whole group.
    process::setsid().at(Stage::Process)?;
    clone::stop_ignoring_signals();
    let mut children = None;
    if !ground.has_namespaces {
        process::set_child_subreaper(Some(process::getpid())).at(Stage::Process)?;
        children = Some(
            fs::open(c"/proc/thread-self/children", OFlags::CLOEXEC, Mode::empty())
                .at(Stage::Process)?,
        );
    }
    if let Some(path) = &ground.scratch {
        fs::mkdir(&**path, Mode::RWXU).at(Stage::Scratch)?;
        made.scratch = Some((
            path,
            fs::open(&**path, DIRECTORY, Mode::empty())
                .inspect_err(|_| _ = fs::rmdir(&**path))
                .at(Stage::Scratch)?,
        ));
    }
    let mut cgroup = None;
    if let Some(wanted) = &ground.cgroup {
        fs::mkdir(&*wanted.path, Mode::RWXU).at(Stage::Cgroup)?;
        made.cgroup = Some(&wanted.path);
        let dir =
            cgroup.insert(fs::open(&*wanted.path, DIRECTORY, Mode::empty()).at(Stage::Cgroup)?);
        for (file, value) in &wanted.settings {
            match write_file(OwnedFd::as_fd(dir), file, value.as_bytes()) {
                Err(Errno::NOENT) if *file == c"memory.swap.max" => {}
                result => result.at(Stage::Cgroup)?,
            }
        }
    }
    let init = || super::init::main(ground, control, supervisor);
    let stage = if cgroup.is_some() { Stage::Cgroup } else { Stage::Process };
    let namespaces = if ground.has_namespaces { BORN_INTO } else { 0 };
    Ok((clone::fork(namespaces, cgroup.as_ref().map(AsFd::as_fd), init).at(stage)?, children))
}

/// Returns which of `fds` are ready.
fn wait_for_any<const N: usize>(fds: [BorrowedFd; N], timeout: Option<&Timespec>) -> [bool; N] {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = rustix::io::retry_on_intr(|| poll(&mut fds, timeout));
    fds.map(|fd| !fd.revents().is_empty())
}

/// Waits for init or the supervisor to end, or for the lifeline to be closed.
fn watch(init: &clone::Process, [supervisor, lifeline]: [BorrowedFd; 2]) -> Result<()> {
    let changed = clone::signal_descriptor(libc::SIGCHLD)?;
    let mut following: Option<(OwnedFd, pause::Tree)> = None;
    loop {
        let fds = [changed.as_fd(), lifeline, supervisor, init.pidfd.as_fd()];
        let timeout = following.as_ref().map(|_| &pause::INTERVAL);
        let [has_changed, has_message, false, false] = wait_for_any(fds, timeout) else {
            return Ok(());
        };
        if has_changed {
            // Without a PID namespace the command can stop init, which would then never report.
            rustix::io::read(&changed, &mut [0; size_of::<libc::signalfd_siginfo>()])?;
            process::pidfd_send_signal(&init.pidfd, Signal::CONT)?;
        }
        if has_message && let ((), [Some(stat), Some(children), ..]) = wire::receive(lifeline)? {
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
            let _ = signals::kill(pid, libc::SIGKILL);
        }
        let options = if length == 0 { libc::WNOHANG } else { 0 };
        if sys::wait(-1, options | libc::__WALL).is_err() {
            return;
        }
        while let Ok(Some(_)) = sys::wait(-1, libc::WNOHANG | libc::__WALL) {}
    }
}

/// Removes a tree of any depth with no recursion, by moving what is deep in it up to the top.
fn remove_tree(path: &CStr, top: OwnedFd) -> Result<()> {
    fs::fchmod(&top, Mode::RWXU)?;
    let (mut moved, mut has_more) = (0u64, true);
    while std::mem::take(&mut has_more) {
        let mut hoist = |dir: BorrowedFd, name: &CStr| loop {
            moved += 1;
            match fs::renameat_with(dir, name, &top, DecInt::new(moved), fs::RenameFlags::NOREPLACE)
            {
                Err(Errno::EXIST) => {}
                result => break result,
            }
        };
        remove_entries(top.as_fd(), c".", &mut |top, name| {
            has_more = true;
            remove_entries(top, name, &mut hoist)
        })?;
    }
    fs::rmdir(path)
}

/// Removes the files and empty directories in `parent`'s `name`, and gives the rest to `deeper`.
fn remove_entries(
    parent: BorrowedFd,
    name: &CStr,
    deeper: &mut dyn FnMut(BorrowedFd, &CStr) -> Result<()>,
) -> Result<()> {
    let dir = fs::openat(parent, name, DIRECTORY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&dir, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let removed = match fs::unlinkat(&dir, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => fs::unlinkat(&dir, name, AtFlags::REMOVEDIR),
            result => result,
        };
        match removed {
            Err(Errno::NOTEMPTY) => {
                fs::chmodat(&dir, name, Mode::RWXU, AtFlags::empty())?;
                deeper(dir.as_fd(), name)?;
            }
            Err(Errno::NOENT) => {}
            result => result?,
        }
    }
    Ok(())
}
