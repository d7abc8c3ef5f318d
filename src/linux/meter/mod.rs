//! Measuring a sandbox from outside, for the limits that no kernel counter holds.

mod cgroup;
mod cpu;
mod held;
mod memory;

use super::SandboxHandle;
use crate::disk_usage::DiskMeter;
use crate::sample::{Sample, Totals};
use held::Held;
use rustix::time::{ClockId, clock_gettime};
use std::io;
use std::time::{Duration, Instant};
use stockade_jail::procfs::Tree;
use stockade_jail::sys::{Rusage, lock};
use stockade_policy::Policy;
use stockade_policy::plan::Enforcer;
use stockade_policy::profile::Limit;

const SOONEST: Duration = Duration::from_millis(2);
const LATEST: Duration = Duration::from_millis(250);
/// For a limit that nothing but sampling holds.
const WATCHFUL: Duration = Duration::from_millis(50);
/// About as fast as processes can touch new memory.
const BYTES_PER_MILLISECOND: u64 = 8 << 20;
/// About as fast as they can be started.
const PROCESSES_PER_MILLISECOND: u64 = 4;
/// Sampling takes at most one part in this many of the time.
const THRIFT: u32 = 20;
/// Except for this much at first, so that a short program is seen before it has gone.
const FREE_EFFORT: Duration = Duration::from_millis(5);
/// A process cannot be read while it starts or exits. For longer than this, it is hiding.
const LONGEST_BLINDNESS: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub struct Meter {
    cpu: cpu::CpuMeter,
    memory: memory::MemoryMeter,
    disk: DiskMeter,
    /// What is slow to measure, and so is measured less often.
    outside_processes: Shared,
    peak_memory: u64,
    blind_since: Option<Instant>,
    effort: Duration,
}

/// The bytes that belong to no one process.
#[derive(Debug, Clone, Copy, Default)]
struct Shared {
    /// In the host directory that stands in for scratch.
    on_disk: u64,
    in_memory: u64,
    stale_at: Option<Instant>,
}

/// This thread's processor time. On a busy machine, most of the time that passes is spent waiting.
fn effort() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl SandboxHandle {
    /// How long the sandbox can be left before its first sample.
    pub fn first_sample(&self, policy: &Policy) -> Duration {
        self.interval(policy, 0, 0, 1)
    }

    /// A command starts in init's memory, and the kernel takes that size for its first peak.
    pub(super) fn calibrate(&self, policy: &Policy) {
        if self.sampled(policy, Limit::Memory).is_some()
            && let Some(Ok(Some(init))) = self.jail.init_files.as_ref().map(|files| files.init())
        {
            lock(&self.meter).memory.ignore_peak_of(&init);
        }
    }

    fn sampled(&self, policy: &Policy, limit: Limit) -> Option<u64> {
        policy.limit(limit).filter(|_| self.enforcer(limit) == Enforcer::Sampling)
    }

    fn interval(&self, policy: &Policy, memory: u64, cpu_ms: u64, threads: u64) -> Duration {
        let sampled = |limit| self.sampled(policy, limit);
        let waits = [
            sampled(Limit::Memory)
                .map(|limit| limit.saturating_sub(memory) / BYTES_PER_MILLISECOND),
            sampled(Limit::Cpu).map(|limit| limit.saturating_sub(cpu_ms) / 8),
            // The kernel refuses more, but does not say that it has.
            (policy.limit(Limit::Processes))
                .map(|limit| limit.saturating_sub(threads) / PROCESSES_PER_MILLISECOND),
            sampled(Limit::Processes)
                .or(sampled(Limit::ScratchSize))
                .map(|_| WATCHFUL.as_millis() as u64),
        ];
        let shortest = waits.into_iter().flatten().min();
        shortest.map_or(LATEST, Duration::from_millis).clamp(SOONEST, LATEST)
    }

    /// `departed` processes have just ended, and count as if they had not. Fails once a sampled
    /// limit can no longer be measured.
    pub fn sample(&self, policy: &Policy, departed: u64) -> io::Result<Sample> {
        let mut meter = lock(&self.meter);
        let mut sample = Sample::new(LATEST);
        match self.measure(&mut meter, policy, departed, &mut sample) {
            Err(error) => {
                let blind_since = meter.blind_since.get_or_insert_with(Instant::now);
                if blind_since.elapsed() > LONGEST_BLINDNESS {
                    return Err(error);
                }
                sample.next = SOONEST;
            }
            Ok(()) => meter.blind_since = None,
        }
        Ok(sample)
    }

    fn measure(
        &self,
        meter: &mut Meter,
        policy: &Policy,
        departed: u64,
        sample: &mut Sample,
    ) -> io::Result<()> {
        let began = Instant::now();
        let effort_before = effort();
        let in_tmpfs = self.read_counters(policy, sample);
        let Some(files) = &self.jail.init_files else { return Ok(()) };
        let Some(tree) = files.tree()? else { return Ok(()) };
        let threads = tree.members.iter().map(|process| process.threads).sum::<u64>();
        sample.compare(policy, Limit::Processes, threads + tree.hidden.len() as u64 + departed);
        let measures_cpu = policy.limit(Limit::Cpu).is_some();
        let memory_limit = self.sampled(policy, Limit::Memory);
        if !tree.hidden.is_empty() && (measures_cpu || memory_limit.is_some()) {
            return Err(io::Error::other("/proc hides one of the run's processes (hidepid)"));
        }
        if measures_cpu {
            meter.cpu.sample(&tree);
            sample.compare(policy, Limit::Cpu, meter.cpu.total / 1000);
        }
        let mut private = memory::Reading { now: 0, peak: 0 };
        let total = |meter: &Meter, private: u64| {
            private + in_tmpfs + meter.outside_processes.on_disk + meter.outside_processes.in_memory
        };
        if let Some(limit) = memory_limit {
            private = meter.memory.sample(&tree, limit.saturating_sub(total(meter, 0)))?;
        }
        let took = effort() - effort_before;
        // No run is ended for a figure that is out of date.
        let is_near =
            memory_limit.is_some_and(|limit| total(meter, private.now).max(private.peak) > limit);
        if is_near || meter.outside_processes.stale_at.is_none_or(|stale_at| stale_at <= began) {
            meter.outside_processes = self.measure_shared(&mut meter.disk, policy, &tree)?;
        }
        sample.compare(policy, Limit::ScratchSize, meter.outside_processes.on_disk);
        let memory = total(meter, private.now);
        if memory_limit.is_some() {
            sample.compare(policy, Limit::Memory, memory);
            sample.compare_past(policy, Limit::Memory, private.peak);
            let together = total(meter, private.now.min(private.peak));
            meter.peak_memory = meter.peak_memory.max(private.peak).max(together);
        }
        // A child that nobody is charged for counts only for what was seen of it.
        let loses_children = measures_cpu && tree.members.iter().any(|it| it.ignores_sigchld);
        let wanted = if loses_children {
            SOONEST
        } else {
            self.interval(policy, memory, meter.cpu.total / 1000, threads)
        };
        meter.effort += took;
        let rest = if meter.effort < FREE_EFFORT { Duration::ZERO } else { took * THRIFT };
        sample.next = wanted.max(rest.min(LATEST));
        Ok(())
    }

    fn measure_shared(
        &self,
        disk: &mut DiskMeter,
        policy: &Policy,
        tree: &Tree,
    ) -> io::Result<Shared> {
        let effort_before = effort();
        let memory_limit = self.sampled(policy, Limit::Memory);
        let disk_limit = memory_limit.into_iter().chain(policy.limit(Limit::ScratchSize)).min();
        let scratch = self.scratch_directory().zip(disk_limit);
        let mut shared = Shared::default();
        if memory_limit.is_none() && scratch.is_none() {
            return Ok(shared);
        }
        // Before the walk, or a file that is deleted meanwhile would count twice.
        let held = Held::by(tree, self.scratch_directory());
        if let Some((dir, limit)) = scratch {
            let deleted = held.as_ref().map_or(0, Held::deleted_from_scratch);
            shared.on_disk = deleted + disk.measure(dir, limit)?;
        }
        if memory_limit.is_some() {
            let held = held?;
            shared.in_memory = held.anonymous();
            if let Some(member) = tree.members.iter().find(|it| !it.is_zombie) {
                shared.in_memory += held.buffered(member.pid, &self.jail);
            }
            if let Some(segments) = &self.jail.shared_memory {
                shared.in_memory += held::system_v_memory(segments)?;
            }
        }
        shared.stale_at = Some(Instant::now() + ((effort() - effort_before) * THRIFT).min(LATEST));
        Ok(shared)
    }

    /// Adds what the kernel has counted to `sample`. Returns the bytes in the sandbox's tmpfs.
    fn read_counters(&self, policy: &Policy, sample: &mut Sample) -> u64 {
        sample.exceeded = self.jail.cgroup().and_then(cgroup::exceeded);
        let Some(Ok(tmpfs)) = self.jail.tmpfs.as_ref().map(rustix::fs::fstatvfs) else { return 0 };
        if (tmpfs.f_bfree == 0 || tmpfs.f_ffree == 0) && policy.limit(Limit::ScratchSize).is_some()
        {
            sample.exceeded.get_or_insert(Limit::ScratchSize);
        }
        (tmpfs.f_blocks - tmpfs.f_bfree) * tmpfs.f_bsize
    }

    /// Judges a command that has ended, by what it had `used` when it was reaped.
    pub fn last_sample(&self, policy: &Policy, used: &Rusage) -> Totals {
        let mut meter = lock(&self.meter);
        let mut sample = Sample::new(LATEST);
        let is_session = !self.plan.spec.is_for_one_command;
        let memory_limit = self.sampled(policy, Limit::Memory);
        let mut scratch = 0;
        if is_session && memory_limit.is_some() {
            // This brings the count of page faults up to date. The session's keeper acts on the rest.
            let _ = self.measure(&mut meter, policy, 0, &mut Sample::new(LATEST));
        } else if !is_session {
            scratch = self.read_counters(policy, &mut sample);
            if let Some(dir) = self.scratch_directory() {
                scratch = meter.disk.measure(dir, 0).unwrap_or(0);
                sample.compare(policy, Limit::ScratchSize, scratch);
            }
        }
        let cpu_us = if is_session { used.cpu_us } else { used.cpu_us.max(meter.cpu.total) };
        sample.compare(policy, Limit::Cpu, cpu_us / 1000);
        let mut peak_memory = self.jail.cgroup().and_then(cgroup::peak_memory);
        if memory_limit.is_some() {
            let peak = meter.memory.unseen_peak(used).max(scratch);
            sample.compare(policy, Limit::Memory, peak);
            meter.peak_memory = meter.peak_memory.max(peak);
            peak_memory = Some(meter.peak_memory);
        }
        let peak_memory = peak_memory.filter(|_| policy.limit(Limit::Memory).is_some());
        Totals { exceeded: sample.exceeded, cpu_us, peak_memory }
    }
}
