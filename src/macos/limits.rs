//! Holding a sandbox to its limits. macOS counts nothing for a tree of processes, so it is sampled.

use super::Enclosure;
use super::mark::Mark;
use crate::policy::{Policy, paths};
use crate::profile::Limit;
use crate::report::Enforcer;
use crate::sync::lock;
use crate::sys::darwin::{self, Usage};
use rustix::process::{Resource, Rlimit};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// For memory and processor time, which can go quickly.
const WATCHFUL: Duration = Duration::from_millis(20);
const LATEST: Duration = Duration::from_millis(250);

pub fn rlimits(policy: &Policy) -> Vec<(Resource, Rlimit)> {
    // All else that the user runs counts too, of which the machine's total is an upper bound.
    let others = || 2 * darwin::all_pids(&mut Mark::room()).len() as u64;
    crate::plan::rlimits(policy, 0, policy.limit(Limit::Processes).map(|most| most + others()))
}

/// Processor time, in microseconds.
#[derive(Debug, Default)]
pub struct CpuMeter {
    /// What each living process had used when last seen, by its id and start time.
    living: HashMap<(i32, u64), u64>,
    departed: u64,
}

impl CpuMeter {
    /// The milliseconds used by `members`, and by those that have gone before.
    fn read(&mut self, members: &[(i32, Usage)]) -> u64 {
        let living = members.iter().map(|(pid, it)| ((*pid, it.started), it.cpu_us)).collect();
        let before = std::mem::replace(&mut self.living, living);
        let gone = before.iter().filter(|(key, _)| !self.living.contains_key(key));
        self.departed += gone.map(|(_, used)| used).sum::<u64>();
        // One that came and went between two looks shows only in its parent's count.
        let reaped: u64 = members.iter().map(|(_, it)| it.children_cpu_us).sum();
        (self.living.values().sum::<u64>() + reaped.max(self.departed)) / 1000
    }
}

impl Enclosure {
    pub fn enforcer(&self, limit: Limit) -> Enforcer {
        match limit {
            Limit::Timeout | Limit::Output | Limit::Connections => Enforcer::Supervisor,
            Limit::FileSize | Limit::OpenFiles => Enforcer::Rlimit,
            Limit::Memory | Limit::Processes | Limit::ScratchSize | Limit::Cpu => {
                Enforcer::Sampling
            }
        }
    }

    /// How long the sandbox can be left before its first look.
    pub fn first_look(&self, policy: &Policy) -> Duration {
        policy.limit(Limit::Memory).or(policy.limit(Limit::Cpu)).map_or(LATEST, |_| WATCHFUL)
    }

    /// The limit that has been passed, or else how long to wait before looking again.
    pub fn look(&self, policy: &Policy) -> Result<Duration, Limit> {
        let began = Instant::now();
        let with_usage = |pid| Some((pid, darwin::usage(pid)?));
        let members = Vec::from_iter(self.mark.bearers(&mut Mark::room()).filter_map(with_usage));
        let used = [
            (Limit::Processes, members.iter().map(|(_, it)| it.threads).sum()),
            (Limit::Memory, members.iter().map(|(_, it)| it.footprint).sum()),
            (Limit::Cpu, lock(&self.cpu).read(&members)),
            (Limit::ScratchSize, self.scratch_directory().map_or(0, paths::disk_usage)),
        ];
        match used.iter().find(|&&(limit, used)| policy.limit(limit).is_some_and(|it| used > it)) {
            Some(&(limit, _)) => Err(limit),
            // Looking must not become a noticeable part of the work.
            None => Ok(self.first_look(policy).max((began.elapsed() * 20).min(LATEST))),
        }
    }

    /// The limit that was passed by the time the last command ended.
    pub fn last_look(&self, policy: &Policy, _left: u64) -> Option<Limit> {
        self.look(policy).err()
    }
}
