//! The processor time of a whole process tree.

use std::collections::HashMap;
use stockade_jail::procfs::Tree;

/// In microseconds.
#[derive(Debug, Default)]
pub struct CpuMeter {
    /// What each process had used when last seen, by its id and start time.
    living: HashMap<(i32, u64), u64>,
    departed: u64,
    pub total: u64,
}

impl CpuMeter {
    pub fn sample(&mut self, tree: &Tree) {
        let mut living = HashMap::new();
        let mut reaped_ticks = tree.init.reaped_ticks;
        for process in &tree.members {
            let key = (process.pid, process.start);
            let used = crate::sys::process::cpu_us(process.pid).ok();
            living.insert(key, used.or(self.living.get(&key).copied()).unwrap_or(0));
            reaped_ticks += process.reaped_ticks;
        }
        // A parent that ignores SIGCHLD is never charged for its children, so they are tallied here.
        // One that is only missed as it changes parents must not be counted again when it is found.
        for (key, used) in &self.living {
            if living.contains_key(key) {
                continue;
            }
            match crate::sys::process::cpu_us(key.0) {
                Ok(now) if now >= *used => {
                    living.insert(*key, now);
                }
                _ => self.departed += used,
            }
        }
        self.living = living;
        let reaped = reaped_ticks * 1_000_000 / rustix::param::clock_ticks_per_second();
        self.total = self.total.max(self.living.values().sum::<u64>() + reaped.max(self.departed));
    }
}
