//! Holding a sandbox to its limits. macOS counts nothing for a tree of processes, so it is sampled.

use super::SandboxHandle;
use super::mark::Mark;
use crate::disk_usage::DiskMeter;
use crate::sample::{Member, Sample, Totals};
use crate::sys::darwin::{self, Usage};
use rustix::process::{Resource, Rlimit};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use stockade_jail::sys::{Rusage, lock};
use stockade_policy::Policy;
use stockade_policy::plan::Enforcer;
use stockade_policy::profile::Limit;

/// For memory and processor time, which can go quickly.
const WATCHFUL: Duration = Duration::from_millis(20);
const LATEST: Duration = Duration::from_millis(250);

pub fn rlimits(policy: &Policy) -> Vec<(Resource, Rlimit)> {
    // All else that the user runs counts too, of which the machine's total is an upper bound.
    let others = || 2 * darwin::all_pids(&mut Mark::buffer()).len() as u64;
    let processes = policy.limit(Limit::Processes).map(|most| most + others());
    let both =
        |(resource, limit)| (resource, Rlimit { current: Some(limit), maximum: Some(limit) });
    stockade_policy::plan::rlimits(policy, 0, processes).into_iter().map(both).collect()
}

#[derive(Debug, Default)]
pub struct Meter {
    cpu: CpuMeter,
    disk: DiskMeter,
    peak_memory: u64,
}

/// Processor time, in microseconds.
#[derive(Debug, Default)]
struct CpuMeter {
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
        // One that came and went between two samples shows only in its parent's count.
        let reaped: u64 = members.iter().map(|(_, it)| it.children_cpu_us).sum();
        (self.living.values().sum::<u64>() + reaped.max(self.departed)) / 1000
    }
}

impl SandboxHandle {
    pub fn enforcer(&self, limit: Limit) -> Enforcer {
        Enforcer::portable(limit)
    }

    /// How long the sandbox can be left before its first sample.
    pub fn first_sample(&self, policy: &Policy) -> Duration {
        policy.limit(Limit::Memory).or(policy.limit(Limit::Cpu)).map_or(LATEST, |_| WATCHFUL)
    }

    fn usages(&self) -> Vec<(i32, Usage)> {
        let with_usage = |pid| Some((pid, darwin::usage(pid)?));
        self.mark.bearers(&mut Mark::buffer()).filter_map(with_usage).collect()
    }

    /// The sandbox's live processes.
    pub fn members(&self, command: i32) -> Vec<Member> {
        let member = |(pid, usage): (i32, Usage)| {
            let group = rustix::process::getpgid(rustix::process::Pid::from_raw(pid));
            Member {
                pid,
                group: None,
                is_in_commands_group: group.is_ok_and(|group| group.as_raw_pid() == command),
                escapes_job_control: false,
                name: format!("process {pid}"),
                cpu_us: usage.cpu_us,
            }
        };
        self.usages().into_iter().map(member).collect()
    }

    /// `departed` processes have just ended, and count as if they had not.
    pub fn sample(&self, policy: &Policy, departed: u64) -> std::io::Result<Sample> {
        let began = Instant::now();
        let members = self.usages();
        let mut meter = lock(&self.meter);
        let memory = members.iter().map(|(_, it)| it.footprint).sum();
        meter.peak_memory = meter.peak_memory.max(memory);
        let mut sample = Sample::new(self.first_sample(policy));
        let threads: u64 = members.iter().map(|(_, it)| it.threads).sum();
        sample.compare(policy, Limit::Processes, threads + departed);
        sample.compare(policy, Limit::Memory, memory);
        sample.compare(policy, Limit::Cpu, meter.cpu.read(&members));
        if let Some((dir, limit)) = self.scratch_directory().zip(policy.limit(Limit::ScratchSize)) {
            sample.compare(policy, Limit::ScratchSize, meter.disk.measure(dir, limit)?);
        }
        // Sampling must not become a noticeable part of the work.
        sample.next = sample.next.max((began.elapsed() * 20).min(LATEST));
        Ok(sample)
    }

    /// Judges a command that has ended, by what it had `used` when it was reaped.
    pub fn last_sample(&self, policy: &Policy, used: &Rusage) -> Totals {
        let last = if self.setup.is_for_session { None } else { self.sample(policy, 0).ok() };
        let mut sample = last.unwrap_or(Sample::new(LATEST));
        sample.compare(policy, Limit::Cpu, used.cpu_us / 1000);
        let peak_memory = policy.limit(Limit::Memory).map(|_| lock(&self.meter).peak_memory);
        Totals { exceeded: sample.exceeded, cpu_us: used.cpu_us, peak_memory }
    }
}
