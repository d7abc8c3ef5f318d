//! What measuring a sandbox says of its processes and its limits.

use std::time::Duration;
use stockade_jail::sys::Rusage;
use stockade_policy::Policy;
use stockade_policy::profile::Limit;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub exceeded: Option<Limit>,
    /// The run is so far past a limit that it cannot be given time to clean up.
    pub is_runaway: bool,
    /// How long to wait before the next sample.
    pub next: Duration,
}

impl Sample {
    pub fn new(next: Duration) -> Self {
        Self { exceeded: None, is_runaway: false, next }
    }

    /// Judges what is `used` now.
    pub fn compare(&mut self, policy: &Policy, limit: Limit, used: u64) {
        self.compare_past(policy, limit, used);
        let least_margin = match limit {
            Limit::Processes => 16,
            Limit::Cpu => 1000,
            _ => 8 << 20,
        };
        let is_far_past = |allowed: u64| used > allowed + least_margin.max(allowed / 4);
        self.is_runaway |= policy.limit(limit).is_some_and(is_far_past);
    }

    /// Judges what was `used` at some earlier time.
    pub fn compare_past(&mut self, policy: &Policy, limit: Limit, used: u64) {
        if policy.limit(limit).is_some_and(|allowed| used > allowed) {
            self.exceeded.get_or_insert(limit);
        }
    }
}

/// The figures of a run that has ended.
#[derive(Debug, Clone, Copy)]
pub struct Totals {
    pub exceeded: Option<Limit>,
    pub cpu_us: u64,
    /// In bytes, as the memory limit counts it. Absent if there is no such limit.
    pub peak_memory: Option<u64>,
}

/// A live process of a sandbox.
#[derive(Debug, Clone, Default)]
pub struct Member {
    pub pid: i32,
    /// Its process group, if all of that is the sandbox's and so can be signalled at once.
    pub group: Option<i32>,
    pub is_in_commands_group: bool,
    /// It is stopped, or would not be if it used its terminal from the background.
    pub escapes_job_control: bool,
    pub name: String,
    pub cpu_us: u64,
}

/// Counters of all that a sandbox's processes have done.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Activity {
    /// They could not all be read.
    pub is_unknown: bool,
    /// Of each live process.
    pub cpu_us: Vec<(i32, u64)>,
    /// Of the processes that init has reaped. It moves with each, since each has had one.
    pub reaped_faults: u64,
    pub disk_bytes: u64,
    /// To anything, by the live processes and their children.
    pub written_bytes: u64,
    pub read_bytes: u64,
    pub faults: u64,
}

impl Activity {
    pub const UNKNOWN: Self = Self {
        is_unknown: true,
        cpu_us: Vec::new(),
        reaped_faults: 0,
        disk_bytes: 0,
        written_bytes: 0,
        read_bytes: 0,
        faults: 0,
    };

    pub fn add_reaped(&mut self, reaped: &Rusage) {
        self.reaped_faults += reaped.faults;
        self.disk_bytes += reaped.blocks * 512;
    }
}
