//! Watching over a running command: its streams, terminal, signals and limits, and its report.

mod handover;
mod input;
mod job_control;
mod output;
mod output_file;
mod run;
mod services;
mod shutdown;
mod streams;
mod terminal;
mod transfer;
mod verdict;

pub use run::{Ended, IS_ASKING, Prepared, Run, SpentFds, catch_signals};
pub use services::Services;
pub(crate) use streams::Source;
pub use streams::{Pipes, Stdio, StdioSetup};
pub use terminal::Terminal;

use crate::platform::SandboxHandle;
use crate::report::{Isolation, LimitRecord, Report};
use crate::sample::Sample;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use stockade_gateway::{Approver, Gateway};
use stockade_policy::Policy;
use stockade_policy::journal::{self, Journal};
use stockade_policy::profile::{Guarantee, Limit};
use stockade_policy::text::quoted;

/// A built sandbox and what serves it. Clones are of the same sandbox.
#[derive(Clone)]
pub struct Instance {
    pub policy: Arc<Policy>,
    journal: Arc<Journal>,
    gateway: Arc<Gateway>,
    /// The limit for which the whole sandbox was ended.
    pub exceeded: Arc<OnceLock<Limit>>,
    /// The guarantee that could no longer be kept, and why.
    breach: Arc<OnceLock<(Guarantee, String)>>,
    files_watched: bool,
    // Last, because dropping it waits for init, which is exiting while the rest is dropped.
    pub handle: Arc<SandboxHandle>,
}

impl Instance {
    pub fn new(
        policy: Arc<Policy>,
        handle: SandboxHandle,
        files_watched: bool,
        listener: Option<journal::Listener>,
        approver: Option<Approver>,
    ) -> Self {
        let journal = Arc::new(Journal::new(listener));
        let gateway = Gateway::new(policy.clone(), journal.clone(), approver);
        Self {
            policy,
            handle: handle.into(),
            journal,
            gateway,
            exceeded: Arc::default(),
            breach: Arc::default(),
            files_watched,
        }
    }

    /// Ends the sandbox, and waits until nothing of it is left.
    pub fn close(&self, services: Services) {
        self.handle.close();
        services.stop();
        self.gateway.close();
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
        sample.ok().filter(|_| self.breach().is_none())
    }

    /// When the host replaces a denied or protected file, the kernel drops the mount that covered it.
    fn breach(&self) -> Option<&(Guarantee, String)> {
        let has_mounts = self.handle.isolation() == Isolation::Namespaces && !self.policy.is_staged;
        if has_mounts && let Some(path) = self.policy.files.replaced() {
            let cause = || format!("the host replaced {}, which uncovered it", quoted(path));
            self.breach.get_or_init(|| (Guarantee::Protect, cause()));
        }
        self.breach.get()
    }

    /// A report that says what this sandbox enforces.
    fn blank_report(&self) -> Report {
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
