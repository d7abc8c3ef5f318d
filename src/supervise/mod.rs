//! Watching over a running command: its streams, terminal, signals and limits, and its report.

mod job_control;
mod output;
mod run;
mod services;
pub mod spares;
mod streams;
mod terminal;

pub use run::{Ended, IS_ASKING, Remains, Run};
pub use services::Services;
pub(crate) use streams::Source;
pub use streams::{Pipes, Stdio, Wiring};
pub use terminal::Terminal;

use crate::journal::{self, Journal};
use crate::net::{Approver, Gateway};
use crate::platform::Enclosure;
use crate::policy::Policy;
use crate::profile::{Guarantee, Limit};
use crate::report::{Isolation, LimitRecord, Report};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

/// A built sandbox and what serves it. Clones are of the same sandbox.
#[derive(Clone)]
pub struct Instance {
    pub policy: Arc<Policy>,
    journal: Arc<Journal>,
    gateway: Arc<Gateway>,
    /// The limit for which the whole sandbox was ended.
    pub passed: Arc<OnceLock<Limit>>,
    uncovered: Arc<OnceLock<PathBuf>>,
    files_watched: bool,
    // Last, because dropping it waits for init, which is exiting while the rest is dropped.
    pub enclosure: Arc<Enclosure>,
}

impl Instance {
    pub fn new(
        policy: Arc<Policy>,
        enclosure: Enclosure,
        files_watched: bool,
        listener: Option<journal::Listener>,
        approver: Option<Approver>,
    ) -> Self {
        if !policy.network.allow.is_empty() || approver.is_some() {
            crate::sys::prepare_resolver();
        }
        let journal = Arc::new(Journal::new(listener));
        let gateway = Gateway::new(policy.clone(), journal.clone(), approver);
        Self {
            policy,
            enclosure: enclosure.into(),
            journal,
            gateway,
            passed: Arc::default(),
            uncovered: Arc::default(),
            files_watched,
        }
    }

    /// Ends the sandbox, and waits until nothing of it is left.
    pub fn close(&self, services: Services) {
        self.enclosure.close();
        services.stop();
        self.gateway.close();
    }

    /// Whether the walls are still as they were built. When the host replaces a denied or protected
    /// file, the kernel drops the mount that covered it, and the sandbox must then be ended.
    pub fn is_intact(&self) -> bool {
        let has_mounts =
            self.enclosure.isolation() == Isolation::Namespaces && !self.policy.is_staged;
        if has_mounts && let Some(path) = self.policy.files.replaced() {
            self.uncovered.get_or_init(|| path.clone());
        }
        self.uncovered.get().is_none()
    }

    /// A report that says what this sandbox enforces.
    fn blank_report(&self) -> Report {
        let policy = &self.policy;
        let (waived, mut enforced): (_, Vec<_>) =
            Guarantee::ALL.iter().partition(|&&it| policy.waives(it));
        enforced.retain(|&guarantee| self.enclosure.keeps(guarantee));
        let record = |(&limit, &(value, _))| {
            (limit, LimitRecord { value, enforced_by: self.enclosure.enforcer(limit) })
        };
        Report {
            version: Report::VERSION,
            isolation: Some(self.enclosure.isolation()),
            enforced,
            waived,
            limits: policy.limits.iter().map(record).collect(),
            files_watched: self.files_watched,
            ..Report::default()
        }
    }
}
