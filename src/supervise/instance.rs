//! A built sandbox, as all the commands that run in it share it.

use super::shutdown;
use crate::leftovers::GrantedFiles;
use crate::platform::SandboxHandle;
use crate::project::{Breach, Guard, PendingGuard};
use crate::report::{LimitRecord, Report};
use crate::sample::Sample;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use stockade_gateway::Gateway;
use stockade_policy::Policy;
use stockade_policy::error::Result;
use stockade_policy::journal::Journal;
use stockade_policy::profile::{Guarantee, Limit};

/// A built sandbox and what serves it. Clones are of the same sandbox.
#[derive(Clone)]
pub struct Instance {
    pub policy: Arc<Policy>,
    pub(super) journal: Arc<Journal>,
    pub(super) gateway: Arc<Gateway>,
    /// The limit for which the whole sandbox was ended.
    pub exceeded: Arc<OnceLock<Limit>>,
    /// What has become of a session that takes no more commands, such as "has expired".
    pub ending: Arc<OnceLock<&'static str>>,
    pub(super) breach: Breach,
    pub guard: Arc<Guard>,
    pub(super) granted_files: Arc<GrantedFiles>,
    files_watched: bool,
    // Last, because dropping it waits for init, which is exiting while the rest is dropped.
    pub handle: Arc<SandboxHandle>,
}

impl Instance {
    pub fn new(
        policy: Arc<Policy>,
        handle: SandboxHandle,
        guard: PendingGuard,
        granted_files: GrantedFiles,
        files_watched: bool,
        journal: Arc<Journal>,
        gateway: Arc<Gateway>,
    ) -> Result<Self> {
        let (handle, breach) = (Arc::new(handle), Breach::default());
        let guard = guard.attach(handle.clone(), journal.clone(), breach.clone())?.into();
        Ok(Self {
            policy,
            handle,
            journal,
            gateway,
            exceeded: Arc::default(),
            ending: Arc::default(),
            breach,
            guard,
            granted_files: granted_files.into(),
            files_watched,
        })
    }

    /// Gives every process SIGTERM, and time to clean up.
    pub fn wind_down(&self) {
        shutdown::signal_each(&self.handle.members(0), libc::SIGTERM);
        shutdown::signal_each(&self.handle.members(0), libc::SIGCONT);
        let began = Instant::now();
        while began.elapsed() < shutdown::TO_CLEAN_UP && !self.handle.members(0).is_empty() {
            match self.sample(0) {
                Some(sample) if !sample.is_runaway => {
                    std::thread::sleep(sample.next.min(Duration::from_millis(5)));
                }
                _ => return,
            }
        }
    }

    /// Measures the sandbox. Gives nothing if a guarantee no longer holds: it must then be ended.
    pub fn sample(&self, departed: u64) -> Option<Sample> {
        let sample = self.handle.sample(&self.policy, departed);
        if let Err(error) = &sample {
            let cause = format!("the run's use of its limits could not be measured ({error})");
            self.breach.get_or_init(|| (Guarantee::Limits, cause));
        }
        sample.ok().filter(|_| self.breach.get().is_none())
    }

    /// A report that says what this sandbox enforces.
    pub(super) fn blank_report(&self) -> Report {
        let policy = &self.policy;
        let (waived, mut enforced): (_, Vec<_>) =
            Guarantee::ALL.iter().partition(|&&it| policy.waives(it));
        enforced.retain(|&guarantee| self.handle.keeps(guarantee));
        let record = |(&limit, &(value, _))| {
            (limit, LimitRecord { value, enforced_by: self.handle.enforcer(limit) })
        };
        Report {
            version: Report::VERSION,
            isolation: Some(self.handle.isolation()),
            enforced,
            waived,
            limits: policy.limits.iter().map(record).collect(),
            files_watched: self.files_watched,
            ..Report::default()
        }
    }
}
