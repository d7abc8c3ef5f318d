//! [`Session`]: many commands in one sandbox.

use crate::command::Command;
use crate::inspection::Inspector;
use crate::leftovers::GrantedFiles;
use crate::options::{self, Options};
use crate::platform::SandboxHandle;
use crate::pool::Pool;
use crate::sample::Activity;
use crate::supervise::{Instance, Services};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::{Limit, Origin, Span};

/// One sandbox whose commands share its scratch, its loopback and their background processes.
///
/// Its policy is resolved once, when it is opened. `timeout` and `output` are limits on each
/// command, and the others on the session. Dropping it ends everything in it.
///
/// ```
/// # use std::time::Duration;
/// let session = stockade::Sandbox::new().session(Duration::from_secs(60))?;
/// let report = session.command("sh").args(["-c", "echo kept > ${TMPDIR:-/tmp}/note"]).status();
/// assert!(report.success());
/// let output = session.command("sh").args(["-c", "cat ${TMPDIR:-/tmp}/note"]).output();
/// assert_eq!(output.stdout, b"kept\n");
/// # Ok::<(), stockade::Error>(())
/// ```
#[must_use = "dropping a session ends it"]
pub struct Session {
    /// What a command in a session takes from its sandbox.
    options: Options,
    instance: Instance,
    keeper: Option<(Sender<()>, JoinHandle<()>)>,
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").field("has_ended", &self.has_ended()).finish_non_exhaustive()
    }
}

/// Starts the threads that serve a session and hold its limits. Closing the sender ends it.
fn keep(
    instance: Instance,
    mut services: Services,
    expiry: Duration,
) -> std::io::Result<(Sender<()>, JoinHandle<()>)> {
    while !services.waiting.is_empty() {
        services.start(0)?;
    }
    let (stop, stopped) = channel();
    let opened = Instant::now();
    let keeper = std::thread::Builder::new().spawn(move || {
        keep_limits(&instance, &stopped, opened, expiry);
        services.close(&instance);
        instance.guard.finish(Activity::UNKNOWN);
    })?;
    Ok((stop, keeper))
}

/// Samples the session until it is `stopped`, expires or exceeds a limit, and then winds it down.
fn keep_limits(instance: &Instance, stopped: &Receiver<()>, opened: Instant, expiry: Duration) {
    let mut interval = instance.handle.first_sample(&instance.policy);
    let left = || expiry.saturating_sub(opened.elapsed());
    while stopped.recv_timeout(interval.min(left())) == Err(RecvTimeoutError::Timeout)
        && !left().is_zero()
    {
        let Some(sample) = instance.sample(0) else {
            instance.ending.get_or_init(|| "could no longer keep its guarantees");
            return;
        };
        if let Some(limit) = sample.exceeded {
            instance.exceeded.get_or_init(|| limit);
            instance.ending.get_or_init(|| "has exceeded a limit");
            break;
        }
        interval = sample.next;
    }
    instance
        .ending
        .get_or_init(|| if left().is_zero() { "has expired" } else { "has been closed" });
    instance.wind_down();
}

impl Session {
    pub(crate) fn open(options: &Options, expiry: Duration) -> Result<Self> {
        if options.stage.is_some() {
            let cause = "a session cannot be staged; stage each run to the same directory";
            return Err(ErrorKind::Usage.because(cause));
        }
        if let Some(log) = &options.audit {
            crate::audit::open(log)?;
        }
        let policy = options.resolve_to_run()?.policy;
        let mut setup = options.setup(&policy);
        setup.is_for_session = true;
        setup.overlays = options::overlays(&policy, None)?;
        let inspector = Inspector::start(&policy, &mut setup)?;
        let prefork = options.pool.as_ref().map(Pool::prefork).unwrap_or_default();
        let (handle, fds) = SandboxHandle::build(&policy, &setup, None, &prefork)?;
        let mut guard = options.guard(&policy);
        guard.prepare(handle.root())?;
        let granted_files = GrantedFiles::open(&policy);
        let instance = options.instance(policy, handle, guard, granted_files, inspector)?;
        instance.guard.await_commands();
        let keeper = Services::new(&instance, setup.into(), fds)
            .and_then(|services| keep(instance.clone(), services, expiry))
            .inspect_err(|_| instance.handle.kill())
            .or_refuse(ErrorKind::Setup, "cannot serve the session")?;
        let options = Options { audit: options.audit.clone(), ..Options::default() };
        Ok(Self { options, instance, keeper: Some(keeper) })
    }

    /// A command that runs in this session.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::under(self.options.clone(), Some(self.instance.clone()), program.as_ref())
    }

    /// A command that ends after `timeout`, or after the session's own if that is shorter.
    pub fn command_within(&self, program: impl AsRef<OsStr>, timeout: Duration) -> Command {
        let mut instance = self.instance.clone();
        let timeout = Span(timeout).millis();
        if instance.policy.limit(Limit::Timeout).is_none_or(|own| timeout < own) {
            let limit = (timeout, Origin::implied("the command's timeout"));
            Arc::make_mut(&mut instance.policy).limits.insert(Limit::Timeout, limit);
        }
        Command::under(self.options.clone(), Some(instance), program.as_ref())
    }

    /// Fails unless a command in this session may set `variables`.
    pub(crate) fn admit_variables(&self, variables: &BTreeMap<String, String>) -> Result<()> {
        self.instance.policy.admit_session_variables(variables)
    }

    /// Whether it has expired, or been ended for exceeding a limit.
    pub fn has_ended(&self) -> bool {
        self.instance.ending.get().is_some()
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
