//! [`Session`]: many commands in one sandbox.

use crate::command::Command;
use crate::error::{Context, ErrorKind, Result};
use crate::platform::Enclosure;
use crate::pool::Pool;
use crate::profile::{Limit, Origin, Span};
use crate::sandbox::Sandbox;
use crate::supervise::{Instance, Services};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// One sandbox whose commands share its scratch, its loopback and their background processes.
///
/// Its policy is resolved once, when it is opened. `timeout` and `output` are limits on each
/// command, and the others on the session. Dropping it ends everything in it.
///
/// ```
/// # use std::time::Duration;
/// let session = stockade::Sandbox::new().session(Duration::from_secs(60))?;
/// session.command("sh").args(["-c", "echo kept > ${TMPDIR:-/tmp}/note"]).status();
/// let output = session.command("sh").args(["-c", "cat ${TMPDIR:-/tmp}/note"]).output();
/// assert_eq!(output.stdout, b"kept\n");
/// # Ok::<(), stockade::Error>(())
/// ```
pub struct Session {
    sandbox: Sandbox,
    instance: Instance,
    keeper: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Sandbox {
    /// Opens a session that ends by itself after `expiry`.
    pub fn session(&self, expiry: Duration) -> Result<Session> {
        if self.stage.is_some() {
            return Err(ErrorKind::Usage
                .because("a session cannot be staged; stage each run to the same directory"));
        }
        self.audit.as_deref().map(crate::audit::open).transpose()?;
        let policy = self.resolve_to_run()?;
        let setup = Arc::new(crate::plan::Setup {
            is_for_session: true,
            layers: self.layers(&policy, None)?,
            ..self.setup(&policy)
        });
        let head_start = self.pool.as_ref().map(Pool::head_start).unwrap_or_default();
        let (enclosure, outlets) = Enclosure::build(&policy, &setup, None, &head_start)?;
        let instance = self.instance(policy, enclosure);
        let start = || {
            let mut services = Services::new(&instance, setup, outlets)?;
            (0..services.waiting.len()).try_for_each(|_| services.start(0))?;
            let ((stop, stopped), instance, opened) = (channel(), instance.clone(), Instant::now());
            let keep = move || {
                keep_limits(&instance, &stopped, opened, expiry);
                instance.close(services);
            };
            std::io::Result::Ok((stop, std::thread::Builder::new().spawn(keep)?))
        };
        let keeper = start()
            .inspect_err(|_| instance.enclosure.kill())
            .or_refuse(ErrorKind::Setup, "cannot serve the session")?;
        // A command in a session takes only these from its sandbox.
        let sandbox = Sandbox { audit: self.audit.clone(), ..Sandbox::new() };
        Ok(Session { sandbox, instance, keeper: Some(keeper) })
    }
}

/// Samples the session until it is `stopped`, expires or exceeds a limit, and then winds it down.
fn keep_limits(instance: &Instance, stopped: &Receiver<()>, opened: Instant, expiry: Duration) {
    let mut interval = instance.enclosure.first_sample(&instance.policy);
    let left = || expiry.saturating_sub(opened.elapsed());
    while stopped.recv_timeout(interval.min(left())) == Err(RecvTimeoutError::Timeout)
        && !left().is_zero()
    {
        let Some(sample) = instance.sample(0) else { return };
        if let Some(limit) = sample.exceeded {
            instance.exceeded.get_or_init(|| limit);
            break;
        }
        interval = sample.next;
    }
    instance.wind_down();
}

impl Session {
    /// A command that runs in this session.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.sandbox.command(program);
        command.invocation.session = Some(self.instance.clone());
        command
    }

    /// A command that ends after `timeout`, or after the session's own if that is shorter.
    pub fn command_within(&self, program: impl AsRef<OsStr>, timeout: Duration) -> Command {
        let (mut command, mut instance) = (self.sandbox.command(program), self.instance.clone());
        let timeout = Span(timeout).millis();
        if instance.policy.limit(Limit::Timeout).is_none_or(|own| timeout < own) {
            let limit = (timeout, Origin::implied("the command's timeout"));
            Arc::make_mut(&mut instance.policy).limits.insert(Limit::Timeout, limit);
        }
        command.invocation.session = Some(instance);
        command
    }

    /// Fails unless a command in this session may set `variables`.
    pub(crate) fn admit_variables(&self, variables: &BTreeMap<String, String>) -> Result<()> {
        self.instance.policy.admit_session_variables(variables)
    }

    /// Whether it has expired, or been ended for passing a limit.
    pub fn has_ended(&self) -> bool {
        self.keeper.as_ref().is_none_or(|(_, keeper)| keeper.is_finished())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some((stop, keeper)) = self.keeper.take() {
            drop(stop);
            let _ = keeper.join();
        }
    }
}
