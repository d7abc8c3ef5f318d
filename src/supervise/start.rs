//! Waiting for a sandbox to start the command that it has been given.

use super::instance::Instance;
use super::streams::StdioSetup;
use super::terminal::Terminal;
use crate::job::Job;
use crate::leftovers;
use rustix::io::Errno;
use std::io::{self, PipeReader};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use stockade_jail::{Event, channel};
use stockade_policy::Program;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::text::quoted;

/// However short its timeout, a command is given this long to start.
const TO_START: Duration = Duration::from_secs(10);

/// A command that is ready to be given to a sandbox, and the supervisor's ends of its descriptors.
pub struct Prepared {
    pub job: Job,
    pub events: UnixStream,
    pub stdio: StdioSetup,
    pub terminal: Option<Terminal>,
    pub signals: Option<&'static PipeReader>,
    /// Present if what it leaves in scratch is to be kept.
    pub leftovers: Option<leftovers::Wanted>,
}

/// Returns the command's process id.
pub fn await_start(
    instance: &Instance,
    program: &Program,
    cwd: &Path,
    events: &UnixStream,
) -> Result<i32> {
    let error = io::Error::from_raw_os_error;
    if let Some(timeout) = instance.policy.timeout() {
        events
            .set_read_timeout(Some(timeout.max(TO_START)))
            .or_refuse(ErrorKind::Setup, "cannot start the command")?;
    }
    match channel::receive(events) {
        Ok((Event::Started { pid }, _)) => Ok(pid),
        Ok((Event::Failed { at_exec: true, errno }, _)) => {
            Err(instance.policy.exec_failure(program, error(errno)))
        }
        // In a session, the directory may be one that only the sandbox has, so it is not checked first.
        Ok((Event::Failed { errno: errno @ (libc::ENOENT | libc::ENOTDIR), .. }, _))
            if *cwd != instance.policy.cwd =>
        {
            Err(error(errno))
                .or_refuse(ErrorKind::Policy, format_args!("cannot work in {}", quoted(cwd)))
        }
        Ok((Event::Failed { errno, .. }, _)) => {
            Err(error(errno)).or_refuse(ErrorKind::Setup, "cannot start the command")
        }
        Err(Errno::AGAIN) => {
            // Init takes no request until the command has started.
            instance.handle.kill();
            Err(ErrorKind::Setup.because("the command had not started by its timeout"))
        }
        _ => Err(ErrorKind::Setup.because("the sandbox ended before the command started")),
    }
}
