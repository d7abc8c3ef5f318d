//! [`Sandbox`]: a policy, and what to do around the commands that run under it.

use crate::command::Command;
use crate::options::Options;
use crate::platform::{Prefork, SandboxHandle};
use crate::pool::Pool;
use crate::report::Isolation;
use crate::session::Session;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use stockade_policy::error::Result;
use stockade_policy::profile::project::Project;
use stockade_policy::profile::{
    Count, Guarantee, HomeName, HostRule, Profile, Reference, RequestRule, Size, Span,
};
use stockade_policy::{Access, Caller, Denial, OWN_FILES, Variables};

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
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Sandbox {
    options: Options,
}

impl Sandbox {
    /// The default policy.
    pub fn new() -> Self {
        Self::default()
    }

    /// A command that runs in a fresh sandbox of this kind.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::under(self.options.clone(), None, program.as_ref())
    }

    /// Opens a session that ends by itself after `expiry`.
    pub fn session(&self, expiry: Duration) -> Result<Session> {
        Session::open(&self.options, expiry)
    }

    /// The policy as it would be enforced now.
    pub fn check(&self) -> Result<crate::Policy> {
        let policy = self.options.resolve()?;
        #[cfg(target_os = "linux")]
        stockade_policy::plan::linux::check_syscall_names(&policy)?;
        Ok(crate::Policy(policy))
    }

    /// Like [`Sandbox::check`], and builds a sandbox to learn how this host would enforce the
    /// policy, so that its answers are the kernel's.
    pub fn as_enforced_here(&self) -> Result<crate::Policy> {
        let mut policy = self.check()?.0;
        // Their ports may be in use, and make no difference to any answer.
        policy.network.publish.clear();
        let setup = self.options.setup(&policy);
        if let Ok((handle, _)) = SandboxHandle::build(&policy, &setup, None, &Prefork::default())
            && handle.isolation() != Isolation::Namespaces
        {
            policy = policy.without_mounts();
        }
        Ok(crate::Policy(policy))
    }

    /// Lays a profile on top: a built-in name, one of the user's, or a path.
    pub fn profile(&mut self, name_or_path: impl Into<PathBuf>) -> &mut Self {
        self.options.request.profiles.push(Reference::NameOrPath(name_or_path.into()));
        self
    }

    /// Lays `profile` on top. Its rules are called `name` in denials.
    pub fn layer(&mut self, name: &'static str, profile: Profile) -> &mut Self {
        self.options.request.profiles.push(Reference::Value(name, profile.into()));
        self
    }

    /// The topmost layer, for whatever has no method of its own.
    pub fn rules(&mut self) -> &mut Profile {
        &mut self.options.rules
    }

    /// Refuses any rule that allows more than this profile does, and lowers the built-in defaults to
    /// fit it. Calls add layers to the ceiling.
    pub fn ceiling(&mut self, name_or_path: impl Into<PathBuf>) -> &mut Self {
        self.options.request.ceiling.push(Reference::NameOrPath(name_or_path.into()));
        self
    }

    /// The working directory, which the default profile makes writable.
    pub fn current_dir(&mut self, dir: impl Into<PathBuf>) -> &mut Self {
        self.options.request.cwd = Some(dir.into());
        self
    }

    /// Makes `path` readable.
    pub fn read(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.options.rules.filesystem.read.push(path.into());
        self
    }

    /// Makes `path` readable and writable.
    pub fn write(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.options.rules.filesystem.write.push(path.into());
        self
    }

    /// Makes `path`, or what the glob matches, unreadable.
    pub fn deny(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.options.rules.filesystem.deny.push(path.into());
        self
    }

    /// Shows a stand-in for each file that matches `path`.
    pub fn mask(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.rules().filesystem.mask.push(path.into());
        self
    }

    /// Makes `path`, or what the glob matches, read-only.
    pub fn protect(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.options.rules.filesystem.protect.push(path.into());
        self
    }

    /// Gives commands this home, such as `"project".parse()?`, in place of a fresh one.
    pub fn home(&mut self, home: HomeName) -> &mut Self {
        self.options.rules.filesystem.home = Some(home);
        self
    }

    /// Sets aside what a command leaves in scratch, as `stockade run` does. The report's
    /// `leftovers` says where. Sessions keep nothing.
    pub fn keep_leftovers(&mut self, keep: bool) -> &mut Self {
        self.options.keeps_leftovers = keep;
        self
    }

    /// Lets commands connect to `hosts`, such as `"api.example.com:443".parse()?`.
    pub fn allow_host(&mut self, hosts: HostRule) -> &mut Self {
        self.options.rules.network.allow.push(hosts);
        self
    }

    /// Refuses `hosts`, whatever allows them.
    pub fn deny_host(&mut self, hosts: HostRule) -> &mut Self {
        self.options.rules.network.deny.push(hosts);
        self
    }

    /// Allows the host of a rule such as `"GET api.example.com/v1/**".parse()?`, for its rules only.
    pub fn allow_http(&mut self, requests: RequestRule) -> &mut Self {
        self.options.rules.network.http.push(requests);
        self
    }

    /// Gives commands a placeholder for this process's variable `name`. Requests to `hosts`, which
    /// this allows, are sent with the real value.
    pub fn secret(&mut self, name: impl Into<String>, hosts: HostRule) -> &mut Self {
        self.options.rules.secrets.entry(name.into()).or_default().hosts.push(hosts);
        self
    }

    /// Ends a command after this long.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.options.rules.limits.timeout = Some(Span(timeout));
        self
    }

    /// Limits the memory of a command and all that it starts.
    pub fn memory(&mut self, bytes: u64) -> &mut Self {
        self.options.rules.limits.memory = Some(Size::Bytes(bytes));
        self
    }

    /// Limits how many processes and threads there are at one time.
    pub fn processes(&mut self, count: u32) -> &mut Self {
        self.options.rules.limits.processes = Some(Count(count.into()));
        self
    }

    /// Cuts a command's output, and ends the command, after this much.
    pub fn max_output(&mut self, bytes: u64) -> &mut Self {
        self.options.rules.limits.output = Some(Size::Bytes(bytes));
        self
    }

    /// Runs without `guarantee`.
    pub fn without(&mut self, guarantee: Guarantee) -> &mut Self {
        self.options.rules.without.push(guarantee);
        self
    }

    /// Lists refused files and system calls in reports, at some cost in speed.
    pub fn explain(&mut self, explain: bool) -> &mut Self {
        self.options.explain = explain;
        self
    }

    /// Sends every write to a copy-on-write layer in `dir`. See [`Stage`](crate::Stage).
    pub fn stage(&mut self, dir: impl Into<PathBuf>) -> &mut Self {
        self.options.stage = Some(dir.into());
        self
    }

    /// Appends a record to `file` as each command starts and ends, or refuses to run it.
    pub fn audit(&mut self, file: impl Into<PathBuf>) -> &mut Self {
        let file = file.into();
        self.options.audit = Some(file.clone());
        self.keep_from_commands(file)
    }

    /// Runs commands in sandboxes that `pool` has built ahead, where it has one that fits.
    pub fn pool(&mut self, pool: &Pool) -> &mut Self {
        self.options.pool = Some(pool.clone());
        self
    }

    /// Has the pool build `count` sandboxes now, rather than after the first commands.
    pub fn warm_up(&self, count: usize) -> Result<()> {
        let policy = self.options.resolve_to_run()?.base;
        let setup = Arc::new(self.options.setup(&policy));
        if let Some(pool) = &self.options.pool
            && Pool::can_hold(&policy, &setup)
        {
            for _ in 0..count {
                pool.restock(policy.clone(), setup.clone(), None);
            }
        }
        Ok(())
    }

    /// Calls `tell` as each destination is first refused.
    pub fn on_refused_destination(
        &mut self,
        tell: impl Fn(&Denial) + Send + Sync + 'static,
    ) -> &mut Self {
        self.on_denial(move |denial| {
            if denial.is_destination() {
                tell(denial);
            }
        })
    }

    /// Calls `ask` with each `host:port` that the ceiling allows and the policy does not. The
    /// connection waits for the answer.
    pub fn approve_with(
        &mut self,
        ask: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> &mut Self {
        self.options.approver = Some(Arc::new(ask));
        self
    }

    /// Keeps commands from changing `file`, which holds a record of them.
    pub fn keep_from_commands(&mut self, file: impl Into<PathBuf>) -> &mut Self {
        self.options.request.reserved.push((file.into(), Access::Protect, OWN_FILES));
        self
    }
}

/// For the server, the suites and the command line.
impl Sandbox {
    /// A sandbox whose `~`, working directory and variables are those of `caller`.
    pub(crate) fn for_caller(caller: Arc<Caller>) -> Self {
        Self { options: Options { caller: Some(caller), ..Options::default() } }
    }

    /// Calls `tell` as each destination is first refused, and each masked file first opened.
    pub(crate) fn on_denial(
        &mut self,
        tell: impl Fn(&Denial) + Send + Sync + 'static,
    ) -> &mut Self {
        self.options.listener = Some(Arc::new(tell));
        self
    }

    /// For a person at work in the directory, to whom `git.checkout` applies.
    pub(crate) fn interactive(&mut self) -> &mut Self {
        self.options.request.is_interactive = true;
        self
    }

    /// For a working directory in `project`.
    pub(crate) fn in_project(&mut self, project: &Project) -> &mut Self {
        self.options.request.root = Some(project.root.clone());
        self.options.request.profiles.extend(project.profile.clone());
        self
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    pub(crate) fn resolve(&self) -> Result<stockade_policy::Policy> {
        self.options.resolve()
    }

    /// Enforces `policy` as it is, whatever the profiles and rules say.
    pub(crate) fn enforce(&mut self, policy: stockade_policy::Policy) -> &mut Self {
        self.options.resolved = Some(policy.into());
        self
    }

    /// Like [`Sandbox::layer`], but what `profile` extends is laid on as `-p` lays it: `git`
    /// alone goes over `workspace`.
    pub(crate) fn lay_on(&mut self, name: &'static str, mut profile: Profile) -> &mut Self {
        for parent in profile.extends.take_if(|parents| !parents.is_empty()).unwrap_or_default() {
            self.profile(parent);
        }
        self.layer(name, profile)
    }

    /// Forgets the profiles that have been laid on. The project's, the ceiling and the working directory stay.
    pub(crate) fn clear_profiles(&mut self) -> &mut Self {
        self.options.request.profiles.retain(|it| matches!(it, Reference::Project(_)));
        self
    }

    /// Reads this process's variables now, and not for each command.
    pub(crate) fn freeze_variables(&mut self) -> &mut Self {
        self.options.variables = Some(Variables::current().into());
        self
    }

    /// Lowers any output limit to `bytes`, for a caller that must hold all of the output.
    pub(crate) fn hold_output_within(&mut self, bytes: u64) -> &mut Self {
        self.options.most_output = Some(bytes);
        self
    }
}
