//! The part of a sandbox that needs no policy: its init, in new namespaces. Making those takes as
//! long as resolving a policy, so the two are done at the same time.

use super::cgroup::Cgroup;
use super::forker::Forker;
use super::protocol::{At, Failure, Stage};
use super::{init, warden};
use crate::sync::lock;
use crate::sys::clone;
use rustix::io::Errno;
use rustix::process::{self, PidfdFlags, Signal};
use rustix::thread;
use std::ffi::CString;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, Once};

/// Init makes the other namespaces itself, off the supervisor's time.
pub const BORN_INTO: i32 = libc::CLONE_NEWUSER | libc::CLONE_NEWPID;

/// What must be settled before init exists.
#[derive(Debug, PartialEq)]
pub struct Ground {
    pub has_namespaces: bool,
    pub has_own_network: bool,
    /// The lines of `uid_map` and `gid_map`.
    pub identity: [String; 2],
    /// The real user and group, so that a head start is not used once they have changed.
    pub real_ids: [u32; 2],
    /// The host directory that stands in for scratch paths without namespaces.
    pub scratch: Option<CString>,
    pub cgroup: Option<Cgroup>,
}

impl Ground {
    /// What most policies need on most hosts.
    pub fn usual() -> Self {
        let ids = [process::geteuid().as_raw(), process::getegid().as_raw()];
        Self {
            has_namespaces: true,
            has_own_network: true,
            identity: ids.map(|id| format!("{id} {id} 1")),
            real_ids: [process::getuid().as_raw(), process::getgid().as_raw()],
            scratch: None,
            cgroup: None,
        }
    }
}

/// An init that waits for its blueprint. Dropping this ends it, and all that it has started.
#[derive(Debug)]
pub struct Foundation {
    /// Init, or the warden above it.
    pub process: clone::Process,
    pub control: Mutex<UnixStream>,
    /// The warden's, if there is one.
    pub lifeline: Option<UnixStream>,
    reaped: Once,
}

pub fn socket_pair() -> Result<(UnixStream, UnixStream), Failure> {
    UnixStream::pair()
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
        .at(Stage::Process)
}

/// A pidfd of this process. Unlike a parent-death signal, it does not follow one thread.
pub fn own_pidfd() -> Result<OwnedFd, Failure> {
    process::pidfd_open(process::getpid(), PidfdFlags::empty()).at(Stage::Process)
}

impl Foundation {
    fn of(process: clone::Process, control: UnixStream, lifeline: Option<UnixStream>) -> Self {
        Self { process, control: control.into(), lifeline, reaped: Once::new() }
    }

    fn lay(ground: &Ground) -> Result<Self, Failure> {
        let ((control, theirs), supervisor) = (socket_pair()?, own_pidfd()?);
        let (theirs, supervisor) = (theirs.as_fd(), supervisor.as_fd());
        if ground.has_namespaces && ground.cgroup.is_none() {
            let init = clone::fork(BORN_INTO, None, || init::main(ground, theirs, supervisor));
            return Ok(Self::of(init.at(Stage::Namespaces)?, control, None));
        }
        let (lifeline, wardens) = socket_pair()?;
        let warden = || warden::main(ground, theirs, supervisor, wardens.as_fd());
        Ok(Self::of(clone::fork(0, None, warden).at(Stage::Process)?, control, Some(lifeline)))
    }

    pub fn kill(&self) {
        match &self.lifeline {
            Some(lifeline) => _ = lifeline.shutdown(Shutdown::Both),
            None => _ = process::pidfd_send_signal(&self.process.pidfd, Signal::KILL),
        }
    }

    pub fn close(&self) {
        self.reaped.call_once(|| {
            self.kill();
            let _ = self.process.wait();
        });
    }
}

impl Drop for Foundation {
    fn drop(&mut self) {
        self.close();
    }
}

/// Moves `child` to another processor. The scheduler often leaves it waiting for this one.
fn move_aside(child: &clone::Process) -> rustix::io::Result<()> {
    let (pid, allowed) = (process::Pid::from_raw(child.pid), thread::sched_getaffinity(None)?);
    let mut others = allowed;
    others.unset(thread::sched_getcpu());
    thread::sched_setaffinity(pid, &others)?;
    thread::sched_setaffinity(pid, &allowed)
}

/// A quicker way to a foundation on the usual ground. The default has none.
#[derive(Default)]
pub struct HeadStart(Option<(Ground, Way)>);

enum Way {
    Laid(Mutex<Option<Foundation>>),
    Forker(Forker),
}

impl HeadStart {
    /// Begins one sandbox now.
    pub fn for_one() -> Self {
        let ground = Ground::usual();
        let laid = Foundation::lay(&ground).inspect(|laid| _ = move_aside(&laid.process));
        Self(laid.ok().map(|laid| (ground, Way::Laid(Some(laid).into()))))
    }

    /// For a process that will build many sandboxes, however large it grows.
    pub fn for_many() -> Self {
        let ground = Ground::usual();
        Self(Forker::start(&ground).ok().map(|forker| (ground, Way::Forker(forker))))
    }

    /// Ends the process that [`HeadStart::for_many`] keeps.
    pub fn close(&self) {
        if let Some((_, Way::Forker(forker))) = &self.0 {
            forker.close();
        }
    }

    pub(super) fn foundation(&self, ground: &Ground) -> Result<Foundation, Failure> {
        let quick =
            self.0.as_ref().filter(|(own, _)| own == ground).and_then(|(_, way)| match way {
                Way::Laid(laid) => lock(laid).take(),
                Way::Forker(forker) => {
                    forker.fork().map(|(init, control)| Foundation::of(init, control, None))
                }
            });
        quick.map_or_else(|| Foundation::lay(ground), Ok)
    }
}
