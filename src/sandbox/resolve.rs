//! From a [`Sandbox`] to its policy, and to what else building one needs.

use super::Sandbox;
use crate::error::{ErrorKind, Result};
use crate::plan::{Layer, Setup};
use crate::platform::{Enclosure, HeadStart};
use crate::policy::{Caller, Policy, Question};
use crate::profile::{self, Profile, Reference};
use crate::scrub::Scrubber;
use crate::stage::Stage;
use crate::supervise::Instance;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

/// What the topmost layer is called in denials.
const BUILDER: &str = "builder";

impl Sandbox {
    pub(crate) fn resolve(&self) -> Result<Policy> {
        if let Some(policy) = &self.resolved {
            return Ok(Policy::clone(policy));
        }
        self.question(self.rules.clone())?.answer()
    }

    /// The policy for a sandbox that is about to be built.
    pub(crate) fn resolve_to_run(&self) -> Result<Arc<Policy>> {
        let policy = self.resolve_shared()?;
        if policy.make_own_files()? { self.resolve_shared() } else { Ok(policy) }
    }

    /// Like [`Self::resolve`], but the pool may know that the last answer still holds.
    fn resolve_shared(&self) -> Result<Arc<Policy>> {
        let Some(pool) = self.pool.as_ref().filter(|_| self.stage.is_none()) else {
            return self.resolve().map(Arc::new);
        };
        // These tend to differ from one command to the next, so they are no part of the question.
        let (mut lasting, mut passing) = (self.rules.clone(), Profile::default());
        passing.limits.timeout = lasting.limits.timeout.take();
        if !lasting.env.set.contains_key("PATH") {
            passing.env.set = std::mem::take(&mut lasting.env.set);
        }
        let known = pool.policy(self.question(lasting)?);
        if passing == Profile::default() {
            return known;
        }
        let topped =
            known.and_then(|known| known.topped_with(&profile::Layer::of(BUILDER, passing)));
        let topped = topped.map(|policy| policy.with_output_within(self.most_output));
        // What was refused may be something that the top layer replaces.
        topped.or_else(|_| self.resolve()).map(Arc::new)
    }

    fn question(&self, rules: Profile) -> Result<Question> {
        let mut request = self.request.clone();
        if rules != Profile::default() {
            request.profiles.push(Reference::Value(BUILDER, rules.into()));
        }
        let current =
            || Caller::current(crate::sys::physical_memory(), self.variables.clone()).map(Arc::new);
        let caller = self.caller.clone().map_or_else(current, Ok)?;
        Ok(Question {
            request,
            caller,
            has_stage: self.stage.is_some(),
            most_output: self.most_output,
        })
    }

    /// The policy as it would be enforced now.
    pub fn check(&self) -> Result<Policy> {
        let policy = self.resolve()?;
        #[cfg(target_os = "linux")]
        crate::plan::filter::Filter::new(
            crate::plan::filter::Arch::NATIVE,
            &policy.syscalls,
            true,
            [].iter(),
        )?;
        Ok(policy)
    }

    /// Like [`Sandbox::check`], and builds a sandbox to learn how this host would enforce the
    /// policy, so that its answers are the kernel's.
    pub fn as_enforced_here(&self) -> Result<Policy> {
        let mut policy = self.check()?;
        // Their ports may be in use, and make no difference to any answer.
        policy.network.publish.clear();
        let built = Enclosure::build(&policy, &self.setup(&policy), None, &HeadStart::default());
        let has_mounts = built
            .map_or(true, |(enclosure, _)| enclosure.isolation() == crate::Isolation::Namespaces);
        Ok(if has_mounts { policy } else { policy.without_mounts() })
    }

    /// For a refusal that comes before there is a policy: the variables that were asked for by
    /// flag, builder, request or any profile that can be read.
    pub(crate) fn scrubber_before_policy(&self, more: &BTreeMap<String, String>) -> Scrubber {
        let (mut tables, request) = (vec![self.rules.env.clone()], &self.request);
        for reference in request.profiles.iter().chain(&request.ceiling) {
            let layers = profile::stack(std::slice::from_ref(reference)).unwrap_or_default();
            let own = layers.iter().filter(|it| !it.origin("env", 0, "").is_built_in());
            tables.extend(own.map(|layer| layer.profile.env.clone()));
        }
        let patterns = tables.iter().flat_map(|env| &env.pass);
        let patterns = Vec::from_iter(patterns.flat_map(|it| glob::Pattern::new(it)));
        let mut scrubber = Scrubber::default();
        for (name, value) in std::env::vars_os() {
            if patterns.iter().any(|it| it.matches(&name.to_string_lossy())) {
                scrubber.add_variable(&name, &value);
            }
        }
        for (name, value) in tables.iter().flat_map(|env| &env.set).chain(more) {
            scrubber.add_variable(name.as_ref(), value.as_ref());
        }
        scrubber
    }

    /// The copy-on-write layers of a sandbox for `policy`.
    pub(crate) fn layers(
        &self,
        policy: &Policy,
        stage: Option<&mut Stage>,
    ) -> Result<BTreeMap<PathBuf, Layer>> {
        match stage {
            Some(_) if policy.discards_writes => {
                Err(ErrorKind::Usage
                    .because("this policy discards writes, so they cannot be staged"))
            }
            Some(stage) => stage.begin(policy),
            None if policy.discards_writes => crate::stage::layers_for(policy),
            None => Ok(BTreeMap::new()),
        }
    }

    pub(crate) fn instance(&self, policy: Arc<Policy>, enclosure: Enclosure) -> Instance {
        Instance::new(policy, enclosure, self.explain, self.listener.clone(), self.approver.clone())
    }

    /// What a sandbox for `policy` needs, before anything is known of its commands.
    pub(crate) fn setup(&self, policy: &Policy) -> Setup {
        Setup {
            explain: self.explain,
            can_approve: self.approver.is_some() && !policy.network.approvable.is_empty(),
            replaced_files: Vec::from_iter(policy.git_excludes()),
            ..Setup::default()
        }
    }
}
