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
        let needs_reaper = !config.has_namespaces || config.cgroup.is_some();
        let pair = needs_reaper.then(socket_pair).transpose().during(Phase::Process)?;
        let (reaper, reapers_end) = pair.unzip();
        let (namespaces, phase) =
            if needs_reaper { (0, Phase::Process) } else { (CLONED_NAMESPACES, Phase::Namespaces) };
        let (inits_end, supervisor) = (inits_end.as_fd(), supervisor.as_fd());
        // SAFETY: neither allocates, locks or reads a secret, and this is the top of a new process.
        let process = unsafe {
            clone::fork(namespaces, None, || {
                clone::overwrite(secrets);
                match &reapers_end {
                    Some(end) => reaper::main(config, inits_end, supervisor, end.as_fd()),
                    None => init::main(config, inits_end, supervisor),
                }
            })
        };
        Ok(Self::new(process.during(phase)?, control, reaper))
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
