//! A small process that forks inits for a large one. A fork copies the page tables, and then
//! costs each thread a fault for every page that it writes. It never allocates.

use super::foundation::{BORN_INTO, Ground, own_pidfd, socket_pair};
use super::inbox::next_message;
use super::init;
use super::protocol::{At, Failure, Stage};
use crate::sync::lock;
use crate::sys::{clone, wire};
use rustix::io::{Errno, Result};
use rustix::process;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, Once};

pub struct Forker {
    process: clone::Process,
    orders: Mutex<UnixStream>,
    reaped: Once,
}

impl Forker {
    pub fn start(ground: &Ground) -> std::result::Result<Self, Failure> {
        let ((orders, theirs), supervisor) = (socket_pair()?, own_pidfd()?);
        let main = || _ = serve(ground, theirs.as_fd(), supervisor.as_fd());
        let process = clone::fork(0, None, main).at(Stage::Process)?;
        Ok(Self { process, orders: orders.into(), reaped: Once::new() })
    }

    /// A new init, which is a child of this process, and its control socket.
    pub fn fork(&self) -> Option<(clone::Process, UnixStream)> {
        let ((control, theirs), orders) = (socket_pair().ok()?, lock(&self.orders));
        wire::send(&*orders, &(), &[Some(theirs.as_fd())], &[]).ok()?;
        let pid = wire::receive::<Option<i32>>(&*orders).ok()?.0?;
        // No one else waits for it, so the number is still its own.
        let opened = process::Pid::from_raw(pid)
            .and_then(|pid| process::pidfd_open(pid, process::PidfdFlags::empty()).ok());
        let Some(pidfd) = opened else {
            let _ = crate::sys::signals::kill(pid, libc::SIGKILL);
            let _ = crate::sys::wait(pid, libc::__WALL);
            return None;
        };
        Some((clone::Process { pid, pidfd }, control))
    }

    /// Ends it, and waits until it is gone.
    pub fn close(&self) {
        self.reaped.call_once(|| {
            // Not by a signal, which a caller that has since dropped privileges could not send.
            let _ = lock(&self.orders).shutdown(Shutdown::Both);
            let _ = self.process.wait();
        });
    }
}

impl Drop for Forker {
    fn drop(&mut self) {
        self.close();
    }
}

fn serve(ground: &Ground, orders: BorrowedFd, supervisor: BorrowedFd) -> Result<()> {
    process::setsid()?;
    rustix::thread::set_name(c"stockade-forker")?;
    clone::close_all_but(&mut [orders.as_raw_fd(), supervisor.as_raw_fd()])?;
    loop {
        let ((), [control, ..]) = next_message(orders, supervisor)?;
        let control = control.ok_or(Errno::PROTO)?;
        let main = || init::main(ground, control.as_fd(), supervisor);
        let init = clone::fork(BORN_INTO | libc::CLONE_PARENT, None, main);
        wire::send(orders, &init.ok().map(|it| it.pid), &[], &[])?;
    }
}
