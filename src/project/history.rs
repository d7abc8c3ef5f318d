//! Telling the host's changes to a tree from a run's.
//!
//! The kernel does not say who made a file. But it counts what each process has run and written, so
//! a change is the host's if the run's counters stood still across it.

use crate::sample::Activity;
use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, SystemTime};
use stockade_policy::paths::SETTLING;

const KEPT: usize = 256;
/// Readings may take this long, and one part in `RESTING` of the sandbox's life.
const ALLOWANCE: Duration = Duration::from_millis(10);
const RESTING: u32 = 200;

/// As files' times are given.
pub fn now() -> i64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_nanos() as i64)
}

/// The run's counters at some moments, the latest last.
pub struct History {
    began: i64,
    readings: VecDeque<(i64, Activity)>,
    /// What taking them has cost.
    spent: Duration,
}

impl History {
    pub fn new() -> Self {
        // A file's time can be a tick behind.
        let began = now() - SETTLING.as_nanos() as i64;
        Self { began, readings: [(began, Activity::default())].into(), spent: Duration::ZERO }
    }

    /// Whether `moment` can be since the sandbox began.
    pub fn covers(&self, moment: i64) -> bool {
        moment >= self.began
    }

    pub fn can_afford_reading(&self) -> bool {
        self.spent < ALLOWANCE + Duration::from_nanos((now() - self.began).max(0) as u64) / RESTING
    }

    /// Adds counters that have just been read, at this `cost`.
    pub fn push(&mut self, activity: Activity, cost: Duration) {
        self.spent += cost;
        if self.readings.back().is_some_and(|(_, last)| *last == activity) {
            return;
        }
        if self.readings.len() == KEPT {
            self.readings.pop_front();
        }
        self.readings.push_back((now(), activity));
    }

    fn before(&self, moment: i64) -> Option<&Activity> {
        self.readings.iter().rfind(|(then, _)| *then <= moment).map(|(_, activity)| activity)
    }

    /// Whether no process of the run has run between `moment` and the reading of `latest`.
    pub fn is_idle_since(&self, moment: i64, latest: &Activity) -> bool {
        !latest.is_unknown && self.before(moment) == Some(latest)
    }

    /// Whether the run has read, or mapped, anything as long as a credential since `moment`.
    pub fn may_have_read(&self, moment: i64, latest: &Activity) -> bool {
        let Some(then) = self.before(moment).filter(|then| !then.is_unknown && !latest.is_unknown)
        else {
            return true;
        };
        latest.read_bytes.abs_diff(then.read_bytes) >= 16
            || (latest.faults, latest.reaped_faults) != (then.faults, then.reaped_faults)
    }

    /// Whether the run can have filled the file at `path` since `moment`. `new_bytes` is its size
    /// if it is new. Only the first write to a page of a file on a disk is counted as such, so for
    /// any other every write counts, even to a pipe.
    pub fn may_have_written(
        &self,
        path: &Path,
        moment: i64,
        new_bytes: Option<u64>,
        latest: &Activity,
    ) -> bool {
        let Some(then) = self.before(moment).filter(|then| !then.is_unknown && !latest.is_unknown)
        else {
            return true;
        };
        if new_bytes.is_some() && path.parent().is_some_and(counts_disk_writes) {
            latest.disk_bytes != then.disk_bytes
        } else {
            latest.written_bytes.abs_diff(then.written_bytes) >= new_bytes.unwrap_or(0).max(1)
                || latest.reaped_faults != then.reaped_faults
        }
    }
}

fn counts_disk_writes(dir: &Path) -> bool {
    /// ext4, XFS, Btrfs, F2FS and overlayfs.
    const KINDS: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x794c_7630];
    rustix::fs::statfs(dir)
        .is_ok_and(|it| KINDS.iter().any(|&kind| i128::from(kind) == i128::from(it.f_type)))
}
