//! Finding out whether a sandbox has passed one of its limits, and when to look again.

use super::{Enclosure, meter};
use crate::policy::Policy;
use crate::policy::paths::disk_usage;
use crate::profile::Limit;
use crate::report::Enforcer;
use std::time::{Duration, Instant};

const SOONEST: Duration = Duration::from_millis(2);
const LATEST: Duration = Duration::from_millis(250);
/// For a limit that nothing but sampling holds.
const WATCHFUL: Duration = Duration::from_millis(50);
/// About as fast as processes can touch new memory.
const BYTES_PER_MILLISECOND: u64 = 8 << 20;

impl Enclosure {
    /// How long the sandbox can be left before its first look.
    pub fn first_look(&self, policy: &Policy) -> Duration {
        self.interval(policy, 0, 0)
    }

    fn is_sampled(&self, policy: &Policy, limit: Limit) -> Option<u64> {
        policy.limit(limit).filter(|_| self.enforcer(limit) == Enforcer::Sampling)
    }

    fn interval(&self, policy: &Policy, memory: u64, cpu: u64) -> Duration {
        let sampled = |limit| self.is_sampled(policy, limit);
        let millis = [
            sampled(Limit::Memory)
                .map(|limit| limit.saturating_sub(memory) / BYTES_PER_MILLISECOND),
            sampled(Limit::Cpu).map(|limit| limit.saturating_sub(cpu) / 8),
            sampled(Limit::Processes)
                .or(sampled(Limit::ScratchSize))
                .map(|_| WATCHFUL.as_millis() as u64),
        ];
        millis
            .into_iter()
            .flatten()
            .min()
            .map_or(LATEST, Duration::from_millis)
            .clamp(SOONEST, LATEST)
    }

    /// The limit that has been passed, or else how long to wait before looking again.
    pub fn look(&self, policy: &Policy) -> Result<Duration, Limit> {
        let began = Instant::now();
        let passes = |limit, used| match policy.limit(limit) {
            Some(allowed) if used > allowed => Err(limit),
            _ => Ok(()),
        };
        let mut tree = meter::descendants(self.top());
        let has_warden = self.foundation.lifeline.is_some() && !tree.is_empty();
        let init = if has_warden { tree.remove(0).pid } else { self.top() };
        let scratch = self.check_counters(policy, &tree)?;
        passes(Limit::Processes, tree.iter().map(|member| member.threads).sum())?;
        let (mut memory, mut cpu) = (0, 0);
        if policy.limit(Limit::Cpu).is_some() {
            cpu = crate::sync::lock(&self.cpu).read(init, &tree);
            passes(Limit::Cpu, cpu)?;
        }
        if let Some(limit) = self.is_sampled(policy, Limit::Memory) {
            let system_v = self.shared_memory.as_ref().map_or(0, meter::system_v_memory);
            let shared = scratch + system_v + meter::shared_memory(&tree);
            memory = shared + meter::private_memory(&tree, limit.saturating_sub(shared));
            passes(Limit::Memory, memory)?;
        }
        // Looking must not become a noticeable part of the work.
        Ok(self.interval(policy, memory, cpu).max((began.elapsed() * 20).min(LATEST)))
    }

    /// Reads what the kernel has counted. Returns the bytes of scratch in use.
    fn check_counters(&self, policy: &Policy, tree: &[meter::Member]) -> Result<u64, Limit> {
        self.blueprint
            .ground
            .cgroup
            .as_ref()
            .and_then(|cgroup| cgroup.passed())
            .map_or(Ok(()), Err)?;
        let limit = policy.limit(Limit::ScratchSize);
        let (used, is_full) =
            match self.scratch.as_ref().and_then(|root| rustix::fs::fstatvfs(root).ok()) {
                Some(fs) => {
                    ((fs.f_blocks - fs.f_bfree) * fs.f_bsize, fs.f_bfree == 0 || fs.f_ffree == 0)
                }
                None => {
                    // In this order, or a file that is deleted meanwhile would count twice.
                    let used = self.scratch_directory().map_or(0, |dir| {
                        meter::nameless_files(tree, &[&dir.to_string_lossy()]) + disk_usage(dir)
                    });
                    (used, Some(used) > limit)
                }
            };
        if is_full && limit.is_some() { Err(Limit::ScratchSize) } else { Ok(used) }
    }

    /// The limit that was passed by the time the last command ended, leaving `left` processes.
    pub fn last_look(&self, policy: &Policy, left: u64) -> Option<Limit> {
        if !self.blueprint.host.has_namespaces() {
            return self.look(policy).err();
        }
        let is_past = |limit, used| {
            policy.limit(limit).is_some_and(|allowed| used > allowed).then_some(limit)
        };
        match self.check_counters(policy, &[]) {
            Ok(scratch) => is_past(Limit::Processes, left + 1).or(is_past(Limit::Memory, scratch)),
            Err(limit) => Some(limit),
        }
    }
}
