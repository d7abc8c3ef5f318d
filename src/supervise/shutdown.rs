//! Ending a run in good order: time to finish, then SIGTERM and time to clean up, then SIGKILL.

use crate::sample::Member;
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// How long the processes that a command leaves are given to finish by themselves.
const TO_FINISH: Duration = Duration::from_secs(2);
/// The same, for as long as they are computing, as a compressor behind `tee` is.
const TO_FINISH_IF_BUSY: Duration = Duration::from_secs(5);
/// Between SIGTERM and SIGKILL.
pub const TO_CLEAN_UP: Duration = Duration::from_secs(2);
/// How long SIGKILL is given to work before init is killed too.
pub const TO_DIE: Duration = Duration::from_secs(1);
/// Processes are busy if they use a tenth of a processor over this long.
const BUSY_WINDOW: Duration = Duration::from_millis(250);

/// Sends `signal` to each of `members` once. Signalling a group also catches a child forked meanwhile.
pub fn signal_each(members: &[Member], signal: i32) {
    let targets = members.iter().map(|member| member.group.map_or(member.pid, |group| -group));
    let mut signalled = HashSet::new();
    for target in targets {
        if signalled.insert(target) {
            let _ = stockade_jail::sys::kill(target, signal);
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Terminate,
    Kill,
    KillSandbox,
}

/// What is done to a run next, and when.
#[derive(Debug)]
pub struct Schedule {
    next: Step,
    due: Option<Instant>,
    timeout: Option<Instant>,
    /// When the command ended, if it left processes that have not yet been told to end.
    finishing_since: Option<Instant>,
    /// When their processor time was last read, and what it was.
    last_cpu: Option<(Instant, u64)>,
}

impl Schedule {
    pub fn new(timeout: Option<Instant>) -> Self {
        Self { next: Step::Terminate, due: timeout, timeout, finishing_since: None, last_cpu: None }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Whether the run has been told to end.
    pub fn has_begun(&self) -> bool {
        self.next > Step::Terminate
    }

    /// Brings `step` forward to now, unless it has been taken.
    pub fn hurry(&mut self, step: Step) {
        if self.next <= step {
            self.next = step;
            self.due = Some(Instant::now());
            self.finishing_since = None;
        }
    }

    /// Gives the processes that the command has left their time to finish.
    pub fn command_ended(&mut self) {
        if !self.has_begun() && self.due.is_none_or(|due| due > Instant::now()) {
            self.finishing_since = Some(Instant::now());
            self.postpone(TO_FINISH - BUSY_WINDOW);
        }
    }

    fn postpone(&mut self, by: Duration) {
        let wanted = Instant::now() + by;
        self.due = Some(self.timeout.map_or(wanted, |timeout| timeout.min(wanted)));
    }

    /// The step to take now, if any. `cpu_us` gives the processor time of the processes that remain.
    pub fn take_step(&mut self, cpu_us: impl FnOnce() -> u64) -> Option<Step> {
        let now = Instant::now();
        if self.due.is_none_or(|due| due > now) {
            return None;
        }
        let may_go_on = |since: Instant| {
            now < since + TO_FINISH_IF_BUSY && self.timeout.is_none_or(|timeout| now < timeout)
        };
        if self.finishing_since.is_some_and(may_go_on) {
            let used = cpu_us();
            let is_busy = self.last_cpu.replace((now, used)).is_none_or(|(then, before)| {
                u128::from(used.abs_diff(before)) * 10 > (now - then).as_micros()
            });
            if is_busy {
                self.postpone(BUSY_WINDOW);
                return None;
            }
        }
        let step = self.next;
        let (next, wait) = match step {
            Step::Terminate => (Step::Kill, TO_CLEAN_UP),
            Step::Kill | Step::KillSandbox => (Step::KillSandbox, TO_DIE),
        };
        self.next = next;
        self.due = Some(now + wait);
        self.finishing_since = None;
        Some(step)
    }
}

/// The line that tells a person of `killed`, which is not empty.
pub fn describe(killed: &[String]) -> String {
    let mut names = Vec::new();
    for name in killed.iter().map(stockade_policy::text::quoted) {
        if !names.contains(&name) && names.len() < 5 {
            names.push(name);
        }
    }
    let count = match killed.len() {
        1 => "1 process was".into(),
        count => format!("{count} processes were"),
    };
    format!(
        "{count} still running at the end of the run, and had to be killed ({})",
        names.join(", ")
    )
}
