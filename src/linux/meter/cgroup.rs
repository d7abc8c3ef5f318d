//! Reading the counters of a sandbox's cgroup.

use std::fs::read_to_string;
use std::path::Path;
use stockade_policy::profile::Limit;

/// The limit that the kernel has had to enforce, if any.
pub fn exceeded(cgroup: &Path) -> Option<Limit> {
    let has_happened = |file: &str, event: &str| {
        let events = read_to_string(cgroup.join(file)).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix(event).is_some_and(|count| count != "0"))
    };
    if has_happened("memory.events", "oom_kill ") {
        return Some(Limit::Memory);
    }
    has_happened("pids.events", "max ").then_some(Limit::Processes)
}

pub fn peak_memory(cgroup: &Path) -> Option<u64> {
    read_to_string(cgroup.join("memory.peak")).ok()?.trim().parse().ok()
}
