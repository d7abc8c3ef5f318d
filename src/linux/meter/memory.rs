//! The private memory of a process tree, and its peak between samples.
//!
//! The kernel keeps each process's peak resident size, but that counts mapped files too. It also
//! counts page faults, and with huge pages off each new private page takes one. Both bound the
//! peak of private memory from above, and for different reasons, so the lower is close to it.

use crate::sys::process::{Shareable, is_shared};
use std::collections::HashMap;
use std::io;
use stockade_jail::procfs::{self, Process, Tree};
use stockade_jail::sys::Rusage;

/// About how much of its files a small program has mapped.
const SMALL_PROGRAM: u64 = 2 << 20;

/// One process's figures, in bytes.
#[derive(Debug, Clone, Copy, Default)]
struct Resident {
    private: u64,
    /// Pages of files and of shared mappings.
    mapped: u64,
    peak: u64,
}

#[derive(Debug, Default)]
pub struct MemoryMeter {
    last: HashMap<(i32, u64), Resident>,
    last_total: u64,
    last_faults: u64,
    /// The most that the page faults allow the tree to have had at any time.
    most_possible: u64,
    /// The greatest of each figure that any process has shown.
    greatest: Resident,
    /// The sum of the rough figures when the exact ones were last read.
    rough_when_exact: u64,
}

pub struct Reading {
    pub now: u64,
    /// The most since the last sample.
    pub peak: u64,
}

impl MemoryMeter {
    /// The figures are exact wherever they would be above `allowance`.
    pub fn sample(&mut self, tree: &Tree, allowance: u64) -> io::Result<Reading> {
        let own_faults = tree.members.iter().map(|it| it.faults + it.reaped_faults).sum::<u64>();
        let mut possible = self.bound_by_faults(tree.init.reaped_faults + own_faults);
        let mut seen = HashMap::new();
        let mut rough = 0;
        let mut peak = 0;
        let mut has_missed_one = false;
        for process in tree.members.iter().filter(|it| it.is_alive()) {
            let (key, now) = ((process.pid, process.start), Resident::of(process)?);
            let before = self.last.get(&key).copied().unwrap_or_default();
            has_missed_one |= now.peak == 0;
            if now.peak > before.peak {
                // It has run on since its faults were read. If it has gone, it is judged when reaped.
                let Some(later) = Process::read(process.pid)? else {
                    has_missed_one = true;
                    continue;
                };
                possible += pages(later.faults.saturating_sub(process.faults));
                self.most_possible = self.most_possible.max(possible);
                let private = now.peak.saturating_sub(now.mapped.max(before.mapped));
                peak = peak.max(private.min(possible));
            }
            self.greatest.mapped = self.greatest.mapped.max(now.mapped);
            self.greatest.peak = self.greatest.peak.max(now.peak);
            rough += now.private;
            seen.insert(key, now);
        }
        // The rough sum counts a page once for each fork that shares it. Reading the exact one is slow.
        let mut now = rough;
        if seen.len() > 1 && (rough > allowance || rough > self.rough_when_exact / 16 * 17) {
            self.rough_when_exact = rough;
            now = proportional_total(tree, &seen)?;
            peak = peak.max(now);
        } else if seen.len() == 1 {
            peak = peak.max(now);
        }
        self.last = seen;
        // One that exited meanwhile had memory when its faults were read, and more came after.
        self.last_total = if has_missed_one { possible } else { rough };
        Ok(Reading { now, peak })
    }

    pub fn ignore_peak_of(&mut self, init: &Process) {
        // It has yet to touch a little more.
        self.greatest.peak = pages(init.resident_pages) + (1 << 20);
    }

    /// The peak of a process that has been reaped, if no sample saw it.
    pub fn unseen_peak(&mut self, reaped: &Rusage) -> u64 {
        self.bound_by_faults(reaped.faults);
        let resident = reaped.max_rss_kb << 10;
        if resident <= self.greatest.peak {
            return 0;
        }
        self.greatest.peak = resident;
        let less_mapped = resident.saturating_sub(self.greatest.mapped);
        // It may be a fork that no sample saw, and that maps less than its parent does.
        let is_close = self.most_possible < less_mapped + SMALL_PROGRAM;
        let is_fork = is_close && (less_mapped..resident).contains(&self.most_possible);
        if is_fork { self.most_possible } else { less_mapped.min(self.most_possible) }
    }

    /// The most that the tree can have had since the last sample, given its `faults` so far.
    fn bound_by_faults(&mut self, faults: u64) -> u64 {
        let possible = self.last_total + pages(faults.saturating_sub(self.last_faults));
        self.last_faults = faults;
        self.most_possible = self.most_possible.max(possible);
        possible
    }
}

fn pages(count: u64) -> u64 {
    count * rustix::param::page_size() as u64
}

impl Resident {
    fn of(process: &Process) -> io::Result<Self> {
        let status = procfs::read(process.live_thread()?, "status")?.unwrap_or_default();
        Ok(Self {
            private: sum(&status, &["RssAnon:", "VmSwap:", "VmPTE:", "HugetlbPages:"]),
            mapped: sum(&status, &["RssFile:", "RssShmem:"]),
            peak: sum(&status, &["VmHWM:"]),
        })
    }
}

/// Counts each page once, however many forks share it.
fn proportional_total(tree: &Tree, rough: &HashMap<(i32, u64), Resident>) -> io::Result<u64> {
    let mut total = 0;
    for process in tree.members.iter().filter(|it| it.is_alive()) {
        // A vfork child is in its parent's memory.
        if is_shared(Shareable::Memory, process.pid, process.parent) == Ok(true) {
            continue;
        }
        let thread = process.live_thread()?;
        total += match procfs::read(thread, "smaps_rollup") {
            Ok(rollup) => {
                let tables = sum(&procfs::read(thread, "status")?.unwrap_or_default(), &["VmPTE:"]);
                tables
                    + sum(
                        &rollup.unwrap_or_default(),
                        &["Pss_Anon:", "SwapPss:", "Private_Hugetlb:"],
                    )
            }
            Err(_) => rough.get(&(process.pid, process.start)).map_or(0, |it| it.private),
        };
    }
    Ok(total)
}

/// The sum, in bytes, of the lines of a `/proc` table that start with one of `keys`.
fn sum(table: &str, keys: &[&str]) -> u64 {
    let values =
        table.lines().filter_map(|line| keys.iter().find_map(|key| line.strip_prefix(key)));
    let kilobytes = values.filter_map(|value| value.split_whitespace().next()?.parse::<u64>().ok());
    kilobytes.sum::<u64>() << 10
}
