//! A cache of policies, each good for as long as its dependencies are unchanged.

use super::mounts::Mounts;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use stockade_jail::sys::lock;
use stockade_policy::error::Result;
use stockade_policy::paths::{Recorder, SETTLING};
use stockade_policy::{Caller, Dependencies, Policy, Request, Uncacheable};

const MAX_ENTRIES: usize = 16;

/// All that a policy is resolved from, besides the host's files.
#[derive(PartialEq)]
pub struct PolicyKey {
    pub request: Request,
    pub caller: Arc<Caller>,
    pub has_stage: bool,
    pub most_output: Option<u64>,
}

impl PolicyKey {
    pub fn resolve(&self, recorder: &Recorder) -> Result<Policy> {
        let mut policy = Policy::resolve(&self.request, &self.caller, recorder)?;
        if self.has_stage || policy.discards_writes {
            policy.stage();
        }
        policy.hold_output_within(self.most_output);
        Ok(policy)
    }
}

struct Entry {
    key: PolicyKey,
    /// Of the host's mounts.
    generation: u64,
    dependencies: Dependencies,
    policy: Arc<Policy>,
}

#[derive(Default)]
pub struct PolicyCache {
    entries: Mutex<VecDeque<Arc<Entry>>>,
    /// One that was resolved just after its files had changed, and when to try it again. A broker
    /// that writes a script and runs it at once would otherwise never have its policy cached.
    postponed: Mutex<Option<(PolicyKey, Instant)>>,
}

impl PolicyCache {
    /// The policy that `key` has now.
    pub fn get(&self, key: PolicyKey, mounts: &Mounts) -> Result<Arc<Policy>> {
        let generation = mounts.generation();
        let entry = lock(&self.entries).iter().find(|it| it.key == key).cloned();
        if let Some(entry) = entry
            && entry.generation == generation
            && entry.dependencies.are_unchanged()
        {
            return Ok(entry.policy.clone());
        }
        let (policy, unsettled) = self.resolve(key, generation)?;
        *lock(&self.postponed) = unsettled.map(|key| (key, Instant::now() + SETTLING));
        Ok(policy)
    }

    /// Gives `key` back if its policy cannot be cached yet.
    fn resolve(&self, key: PolicyKey, generation: u64) -> Result<(Arc<Policy>, Option<PolicyKey>)> {
        let (policy, dependencies) = Dependencies::of(|recorder| key.resolve(recorder));
        let policy = Arc::new(policy?);
        let mut entries = lock(&self.entries);
        entries.retain(|it| it.key != key);
        let dependencies = match dependencies {
            _ if policy.is_staged => return Ok((policy, None)),
            Err(Uncacheable::Incomplete) => return Ok((policy, None)),
            Err(Uncacheable::Unsettled) => return Ok((policy, Some(key))),
            Ok(dependencies) => dependencies,
        };
        entries.truncate(MAX_ENTRIES - 1);
        entries.push_front(Entry { key, generation, dependencies, policy: policy.clone() }.into());
        Ok((policy, None))
    }

    /// Resolves the postponed policy once more, if that is due. Returns how long until it is.
    pub fn catch_up(&self, mounts: &Mounts) -> Duration {
        let due = lock(&self.postponed).take_if(|(_, when)| *when <= Instant::now());
        if let Some((key, _)) = due {
            let _ = self.resolve(key, mounts.generation());
        }
        let when = lock(&self.postponed).as_ref().map(|(_, when)| *when);
        when.map_or(Duration::MAX, |when| when.saturating_duration_since(Instant::now()))
    }
}
