//! Forking a sandbox's init, and ending it.

use crate::error::{During, Failure, Phase};
use crate::fork_config::{CLONED_NAMESPACES, ForkConfig};
use crate::sys::clone::{self, Process};
use crate::sys::{own_pidfd, socket_pair};
use crate::{channel, init, reaper};
use rustix::process::{self, Signal};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, Once};

/// An init, which starts by waiting for its config. Dropping this ends it and all that it started.
#[derive(Debug)]
pub struct InitProcess {
    /// Init, or the reaper above it.
    pub process: Process,
    pub control: Mutex<UnixStream>,
    /// The reaper, if there is one, ends the sandbox when this is closed.
    pub reaper: Option<UnixStream>,
    reaped: Once,
}

impl InitProcess {
    pub fn new(process: Process, control: UnixStream, reaper: Option<UnixStream>) -> Self {
        Self { process, control: control.into(), reaper, reaped: Once::new() }
    }

    #[expect(unsafe_code)]
    pub fn fork(config: &ForkConfig, secrets: &[&[u8]]) -> Result<Self, Failure> {
        let (control, inits_end) = socket_pair().during(Phase::Process)?;
        let supervisor = own_pidfd().during(Phase::Process)?;
        if config.has_namespaces && config.cgroup.is_none() {
            // SAFETY: init does not allocate or lock, and this is the top of a new process.
            let process = unsafe {
                let main = || {
                    clone::overwrite(secrets);
                    init::main(config, inits_end.as_fd(), supervisor.as_fd());
                };
                clone::fork(CLONED_NAMESPACES, None, main)
            };
            return Ok(Self::new(process.during(Phase::Namespaces)?, control, None));
        }
        let (reaper, reapers_end) = socket_pair().during(Phase::Process)?;
        // SAFETY: the same holds for the reaper.
        let process = unsafe {
            let main = || {
                clone::overwrite(secrets);
                reaper::main(config, inits_end.as_fd(), supervisor.as_fd(), reapers_end.as_fd());
            };
            clone::fork(0, None, main)
        };
        Ok(Self::new(process.during(Phase::Process)?, control, Some(reaper)))
    }

    pub fn kill(&self) {
        if let Some(reaper) = &self.reaper {
            let _ = channel::send(reaper, &(), &[], &[]);
        } else {
            // When the init of a PID namespace dies, the kernel kills all the rest.
            let _ = process::pidfd_send_signal(&self.process.pidfd, Signal::KILL);
        }
    }

    pub fn close(&self) {
        self.reaped.call_once(|| {
            match &self.reaper {
                Some(reaper) => drop(reaper.shutdown(Shutdown::Both)),
                None => self.kill(),
            }
            let _ = self.process.wait();
        });
    }
}

impl Drop for InitProcess {
    fn drop(&mut self) {
        self.close();
    }
}
