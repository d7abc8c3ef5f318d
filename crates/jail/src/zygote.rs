//! A small process that forks inits for a large one. A fork copies the page tables, and then
//! costs each thread a fault for every page that it writes.

use crate::fork_config::{CLONED_NAMESPACES, ForkConfig};
use crate::inbox::next_message;
use crate::init_process::InitProcess;
use crate::sys::clone::{self, Process};
use crate::sys::{self, lock, own_pidfd, socket_pair};
use crate::{channel, init};
use rustix::io::{Errno, Result};
use rustix::process::{self, Pid, PidfdFlags};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, Once};

#[derive(Debug)]
pub struct Zygote {
    process: Process,
    requests: Mutex<UnixStream>,
    reaped: Once,
}

impl Zygote {
    #[expect(unsafe_code)]
    pub fn start(config: &ForkConfig) -> Result<Self> {
        let (requests, theirs) = socket_pair()?;
        let supervisor = own_pidfd()?;
        // SAFETY: the zygote does not allocate or lock, and this is the top of a new process.
        let process = unsafe {
            clone::fork(0, None, || {
                let _ = serve(config, theirs.as_fd(), supervisor.as_fd());
            })?
        };
        Ok(Self { process, requests: requests.into(), reaped: Once::new() })
    }

    /// A new init, which is a child of this process.
    pub fn fork(&self) -> Option<InitProcess> {
        let (control, theirs) = socket_pair().ok()?;
        let requests = lock(&self.requests);
        channel::send(&*requests, &(), &[Some(theirs.as_fd())], &[]).ok()?;
        let pid = channel::receive::<Option<i32>>(&*requests).ok()?.0?;
        // No one else waits for it, so the number is still its own.
        let Ok(pidfd) = process::pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()) else {
            let _ = sys::kill(pid, libc::SIGKILL);
            let _ = sys::wait(pid, libc::__WALL);
            return None;
        };
        Some(InitProcess::new(Process { pid, pidfd }, control, None))
    }

    /// Ends it, and waits until it is gone.
    pub fn close(&self) {
        self.reaped.call_once(|| {
            // Not by a signal, which a caller that has since dropped privileges could not send.
            let _ = lock(&self.requests).shutdown(Shutdown::Both);
            let _ = self.process.wait();
        });
    }
}

impl Drop for Zygote {
    fn drop(&mut self) {
        self.close();
    }
}

/// # Safety
/// As for [`init::main`].
#[expect(unsafe_code)]
unsafe fn serve(config: &ForkConfig, requests: BorrowedFd, supervisor: BorrowedFd) -> Result<()> {
    process::setsid()?;
    rustix::thread::set_name(c"stockade-zygote")?;
    // SAFETY: the caller's promise.
    unsafe { clone::close_all_but(&mut [requests.as_raw_fd(), supervisor.as_raw_fd()])? };
    loop {
        let ((), [control, ..]) = next_message(requests, supervisor)?;
        let control = control.ok_or(Errno::PROTO)?;
        // SAFETY: init does not allocate or lock, and this is the top of a new process.
        let init = unsafe {
            let main = || init::main(config, control.as_fd(), supervisor);
            clone::fork(CLONED_NAMESPACES | libc::CLONE_PARENT, None, main)
        };
        channel::send(requests, &init.ok().map(|it| it.pid), &[], &[])?;
    }
}
