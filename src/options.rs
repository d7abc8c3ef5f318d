//! What a [`Sandbox`](crate::Sandbox) has been told, and the policy that this comes to.

use crate::caller;
use crate::inspection::Inspector;
use crate::leftovers::GrantedFiles;
use crate::platform::SandboxHandle;
use crate::pool::{PolicyKey, Pool};
use crate::project::PendingGuard;
use crate::scrub::Scrubber;
use crate::stage::{self, Stage};
use crate::supervise::Instance;
use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use stockade_gateway::{Approver, Gateway};
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::journal::Journal;
use stockade_policy::paths::Recorder;
use stockade_policy::plan::{Overlay, Setup};
use stockade_policy::profile::{self, Layer, Profile, Reference};
use stockade_policy::{Caller, Policy, Request, Variables, journal};

/// What the topmost layer is called in denials.
const BUILDER: &str = "builder";

#[derive(Clone, Default)]
pub struct Options {
    pub request: Request,
    /// Laid over the request's profiles.
    pub rules: Profile,
    /// In place of the calling process.
    pub caller: Option<Arc<Caller>>,
    /// In place of its variables, for a caller that never changes them.
    pub variables: Option<Arc<Variables>>,
    /// In place of what the request and the rules resolve to.
    pub resolved: Option<Arc<Policy>>,
    pub explain: bool,
    pub keeps_leftovers: bool,
    pub listener: Option<journal::Listener>,
    pub approver: Option<Approver>,
    pub stage: Option<PathBuf>,
    pub audit: Option<PathBuf>,
    pub pool: Option<Pool>,
    /// A bound on output, for whoever must hold all of it, whatever the policy says.
    pub most_output: Option<u64>,
}

/// The policy for a sandbox that is about to be built.
pub struct Resolved {
    pub policy: Arc<Policy>,
    /// What the sandbox is built from. It may lack one command's timeout and variables, which no
    /// wall depends on, so that the pool sees the same policy again.
    pub base: Arc<Policy>,
}

impl Resolved {
    fn whole(policy: Arc<Policy>) -> Self {
        Self { base: policy.clone(), policy }
    }
}

impl Options {
    pub fn resolve(&self) -> Result<Policy> {
        match &self.resolved {
            Some(policy) => Ok(Policy::clone(policy)),
            None => self.key(self.rules.clone())?.resolve(&Recorder::default()),
        }
    }

    pub fn resolve_to_run(&self) -> Result<Resolved> {
        let resolved = self.resolve_cached()?;
        let has_made_stores = self.resolved.is_none() && caller::make_stores(&resolved.policy);
        if caller::prepare_host(&resolved.policy)? || has_made_stores {
            self.resolve_cached()
        } else {
            Ok(resolved)
        }
    }

    /// Like [`Self::resolve`], but the pool may know that the last policy still holds.
    fn resolve_cached(&self) -> Result<Resolved> {
        let uncached = || Ok(Resolved::whole(self.resolve()?.into()));
        let Some(pool) = self.pool.as_ref().filter(|_| self.stage.is_none()) else {
            return uncached();
        };
        // These tend to differ from one command to the next, so they are no part of the key.
        let mut lasting = self.rules.clone();
        let mut passing = Profile::default();
        passing.limits.timeout = lasting.limits.timeout.take();
        if !lasting.env.set.contains_key("PATH") {
            passing.env.set = std::mem::take(&mut lasting.env.set);
        }
        let base = pool.policy(self.key(lasting)?);
        if passing == Profile::default() {
            return base.map(Resolved::whole);
        }
        // A variable can be a secret's, or name its host.
        if let Ok(base) = base
            && (base.inspection.secrets.is_empty() || passing.env.set.is_empty())
            && let Ok(mut policy) = base.topped_with(&Layer::of(BUILDER, passing))
        {
            policy.hold_output_within(self.most_output);
            return Ok(Resolved { policy: policy.into(), base });
        }
        // What was refused may be something that the top layer replaces.
        uncached()
    }

    fn key(&self, rules: Profile) -> Result<PolicyKey> {
        let mut request = self.request.clone();
        if rules != Profile::default() {
            request.profiles.push(Reference::Value(BUILDER, rules.into()));
        }
        let caller = match &self.caller {
            Some(caller) => caller.clone(),
            None => caller::current(self.variables.clone())?.into(),
        };
        let has_stage = self.stage.is_some();
        Ok(PolicyKey { request, caller, has_stage, most_output: self.most_output })
    }

    /// Every profile that is asked for, the topmost last.
    pub fn references(&self) -> Vec<Reference> {
        let mut references = self.request.profiles.clone();
        references.push(Reference::Value(BUILDER, self.rules.clone().into()));
        references
    }

    /// For a refusal that comes before there is a policy: the variables that were asked for by
    /// flag, builder, request or any profile that can be read.
    pub fn scrubber_before_policy(&self, more: &BTreeMap<String, String>) -> Scrubber {
        let mut tables = vec![self.rules.env.clone()];
        let mut secrets = Vec::from_iter(self.rules.secrets.keys().cloned());
        for reference in self.request.profiles.iter().chain(&self.request.ceiling) {
            let layers = profile::stack(std::slice::from_ref(reference)).unwrap_or_default();
            secrets.extend(layers.iter().flat_map(|layer| layer.profile.secrets.keys().cloned()));
            let own = layers.iter().filter(|it| !it.origin("env", 0, "").is_built_in());
            tables.extend(own.map(|layer| layer.profile.env.clone()));
        }
        let patterns = tables.iter().flat_map(|env| &env.pass).chain(&secrets);
        let patterns = Vec::from_iter(patterns.flat_map(|it| glob::Pattern::new(it)));
        let mut scrubber = Scrubber::default();
        for (name, value) in Variables::current().iter() {
            if patterns.iter().any(|it| it.matches(&name.to_string_lossy())) {
                scrubber.add_variable(name, value);
            }
        }
        for (name, value) in tables.iter().flat_map(|env| &env.set).chain(more) {
            scrubber.add_variable(name.as_ref(), value.as_ref());
        }
        scrubber
    }

    /// What a sandbox for `policy` needs, before anything is known of its commands.
    pub fn setup(&self, policy: &Policy) -> Setup {
        Setup {
            explain: self.explain,
            can_approve: self.approver.is_some() && !policy.network.approvable.is_empty(),
            replaced_files: policy.replaced_files(&policy.caller.home),
            ..Setup::default()
        }
    }

    pub fn guard(&self, policy: &Arc<Policy>) -> PendingGuard {
        PendingGuard::new(policy.clone(), self.pool.as_ref().map(Pool::guardian))
    }

    pub fn instance(
        &self,
        policy: Arc<Policy>,
        handle: SandboxHandle,
        guard: PendingGuard,
        granted_files: GrantedFiles,
        inspector: Option<Inspector>,
    ) -> Result<Instance> {
        let journal = Arc::new(Journal::new(self.listener.clone()));
        let inspector = inspector.map(|it| it.attach(journal.clone())).transpose();
        let inspector = inspector.or_refuse(ErrorKind::Setup, "cannot listen to the inspector")?;
        let gateway =
            Gateway::new(policy.clone(), journal.clone(), self.approver.clone(), inspector);
        Instance::new(policy, handle, guard, granted_files, self.explain, journal, gateway)
    }
}

/// The copy-on-write layers of a sandbox for `policy`.
pub fn overlays(policy: &Policy, stage: Option<&mut Stage>) -> Result<BTreeMap<PathBuf, Overlay>> {
    match stage {
        Some(_) if policy.discards_writes => {
            Err(ErrorKind::Usage.because("this policy discards writes, so they cannot be staged"))
        }
        Some(stage) => stage.begin(policy),
        None if policy.discards_writes => stage::layers_for(policy),
        None => Ok(BTreeMap::new()),
    }
}

/// It leaves out the rules, whose variables may be secrets.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |reference: &Reference| match reference {
            Reference::NameOrPath(name) => name.clone(),
            Reference::Value(name, _) => name.into(),
            Reference::Project(_) => profile::project::PROJECT_PROFILE.into(),
        };
        f.debug_struct("Options")
            .field("profiles", &Vec::from_iter(self.request.profiles.iter().map(name)))
            .field("ceiling", &Vec::from_iter(self.request.ceiling.iter().map(name)))
            .field("cwd", &self.request.cwd)
            .field("stage", &self.stage)
            .field("audit", &self.audit)
            .finish_non_exhaustive()
    }
}
