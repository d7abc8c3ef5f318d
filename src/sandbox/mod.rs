//! [`Sandbox`]: a policy, and what to do around the commands that run under it.

mod resolve;

use crate::command::Command;
use crate::error::Result;
use crate::journal;
use crate::net::Approver;
use crate::policy::{Access, Caller, OWN_FILES, Request, Variables};
use crate::pool::Pool;
use crate::profile::{Count, Guarantee, HostRule, Profile, Reference, Size, Span};
use crate::report::Denial;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// What commands may do. It starts as the `workspace` profile.
///
/// Paths are resolved afresh for each command, so one value can be kept and shared by threads.
///
/// ```
/// use std::time::Duration;
///
/// let mut sandbox = stockade::Sandbox::new();
/// sandbox.profile("strict").timeout(Duration::from_secs(5));
/// let output = sandbox.command("echo").arg("hello").output();
/// assert_eq!(output.stdout, b"hello\n");
/// ```
#[derive(Clone, Default)]
pub struct Sandbox {
    pub(crate) request: Request,
    /// Laid over the request's profiles.
    pub(crate) rules: Profile,
    /// In place of the calling process.
    pub(crate) caller: Option<Arc<Caller>>,
    /// In place of its variables, for a caller that never changes them.
    pub(crate) variables: Option<Arc<Variables>>,
    /// In place of what the request and the rules resolve to.
    pub(crate) resolved: Option<Arc<crate::Policy>>,
    pub(crate) explain: bool,
    pub(crate) listener: Option<journal::Listener>,
    pub(crate) approver: Option<Approver>,
    pub(crate) stage: Option<PathBuf>,
    pub(crate) audit: Option<PathBuf>,
    pub(crate) pool: Option<Pool>,
    pub(crate) most_output: Option<u64>,
}

impl Sandbox {
    /// The default policy.
    pub fn new() -> Self {
        Self::default()
    }

    /// A command that runs in a fresh sandbox of this kind.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::under(self.clone(), program.as_ref())
    }

    /// Lays a profile on top: a built-in name, one of the user's, or a path.
    pub fn profile(&mut self, name_or_path: impl Into<PathBuf>) -> &mut Self {
        self.request.profiles.push(Reference::NameOrPath(name_or_path.into()));
        self
    }

    /// Lays `profile` on top. Its rules are called `name` in denials.
    pub fn layer(&mut self, name: &'static str, profile: Profile) -> &mut Self {
        self.request.profiles.push(Reference::Value(name, profile.into()));
        self
    }

    /// Like [`Sandbox::layer`], but what `profile` extends is laid on as `-p` lays it: `git`
    /// alone goes over `workspace`.
    pub(crate) fn lay_on(&mut self, name: &'static str, mut profile: Profile) {
        let parents = profile.extends.take_if(|parents| !parents.is_empty());
        parents.into_iter().flatten().for_each(|parent| _ = self.profile(parent));
        self.layer(name, profile);
    }

    /// The topmost layer, for whatever has no method of its own.
    pub fn rules(&mut self) -> &mut Profile {
        &mut self.rules
    }

    /// Refuses any policy that allows more than this profile does. Calls add layers to the ceiling.
    pub fn ceiling(&mut self, name_or_path: impl Into<PathBuf>) -> &mut Self {
        self.request.ceiling.push(Reference::NameOrPath(name_or_path.into()));
        self
    }

    /// The working directory, which the default profile makes writable.
    pub fn current_dir(&mut self, dir: impl Into<PathBuf>) -> &mut Self {
        self.request.cwd = Some(dir.into());
        self
    }

    /// Makes `path` readable.
    pub fn read(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.rules.filesystem.read.push(path.into());
        self
    }

    /// Makes `path` readable and writable.
    pub fn write(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.rules.filesystem.write.push(path.into());
        self
    }

    /// Makes `path`, or what the glob matches, unreadable.
    pub fn deny(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.rules.filesystem.deny.push(path.into());
        self
    }

    /// Makes `path`, or what the glob matches, read-only.
    pub fn protect(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.rules.filesystem.protect.push(path.into());
        self
    }

    /// Lets commands connect to `hosts`, such as `"api.example.com:443".parse()?`.
    pub fn allow_host(&mut self, hosts: HostRule) -> &mut Self {
        self.rules.network.allow.push(hosts);
        self
    }

    /// Ends a command after this long.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.rules.limits.timeout = Some(Span(timeout));
        self
    }

    /// Limits the memory of a command and all that it starts.
    pub fn memory(&mut self, bytes: u64) -> &mut Self {
        self.rules.limits.memory = Some(Size::Bytes(bytes));
        self
    }

    /// Limits how many processes and threads there are at one time.
    pub fn processes(&mut self, count: u32) -> &mut Self {
        self.rules.limits.processes = Some(Count(count.into()));
        self
    }

    /// Cuts a command's output, and ends the command, after this much.
    pub fn max_output(&mut self, bytes: u64) -> &mut Self {
        self.rules.limits.output = Some(Size::Bytes(bytes));
        self
    }

    /// Runs without `guarantee`.
    pub fn without(&mut self, guarantee: Guarantee) -> &mut Self {
        self.rules.without.push(guarantee);
        self
    }

    /// Lists refused files and system calls in reports, at some cost in speed.
    pub fn explain(&mut self, explain: bool) -> &mut Self {
        self.explain = explain;
        self
    }

    /// Sends every write to a copy-on-write layer in `dir`. See [`Stage`].
    pub fn stage(&mut self, dir: impl Into<PathBuf>) -> &mut Self {
        self.stage = Some(dir.into());
        self
    }

    /// Appends a record to `file` as each command starts and ends, or refuses to run it.
    pub fn audit(&mut self, file: impl Into<PathBuf>) -> &mut Self {
        let file = file.into();
        self.audit = Some(file.clone());
        self.keep_from_commands(file)
    }

    /// Runs commands in sandboxes that `pool` has built ahead, where it has one that fits.
    pub fn pool(&mut self, pool: &Pool) -> &mut Self {
        self.pool = Some(pool.clone());
        self
    }

    /// Has the pool build `count` sandboxes now, rather than after the first commands.
    pub fn warm_up(&self, count: usize) -> Result<()> {
        let policy = self.resolve_to_run()?;
        let setup = Arc::new(self.setup(&policy));
        let pools = std::iter::repeat_n(&self.pool, count)
            .flatten()
            .filter(|_| Pool::can_hold(&policy, &setup));
        pools.for_each(|pool| pool.restock(policy.clone(), setup.clone(), None));
        Ok(())
    }

    /// Calls `tell` as each destination is first refused.
    pub fn on_refused_destination(
        &mut self,
        tell: impl Fn(&Denial) + Send + Sync + 'static,
    ) -> &mut Self {
        self.listener = Some(Arc::new(tell));
        self
    }

    /// Calls `ask` with each `host:port` that the ceiling allows and the policy does not. The
    /// connection waits for the answer.
    pub fn approve_with(
        &mut self,
        ask: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> &mut Self {
        self.approver = Some(Arc::new(ask));
        self
    }

    /// Keeps commands from changing `file`, which holds a record of them.
    pub fn keep_from_commands(&mut self, file: impl Into<PathBuf>) -> &mut Self {
        self.request.reserved.push((file.into(), Access::Protect, OWN_FILES));
        self
    }
}
