//! Saying how a run ended. A limit is judged by what the kernel counted, and not by whether the
//! supervisor happened to be awake when it was exceeded.

use super::instance::Instance;
use super::run::{Exit, Run};
use super::shutdown;
use crate::job::Places;
use crate::leftovers;
use crate::report::{Report, Status, Usage};
use crate::sample::Activity;
use std::time::{Duration, Instant};
use stockade_jail::sys::Rusage;
use stockade_policy::Flag;
use stockade_policy::profile::Limit;
use stockade_policy::text::quoted;

impl Run {
    fn exit_or_killed(&self) -> Exit {
        let killed =
            || Exit { status: libc::SIGKILL, wall: self.began.elapsed(), usage: Rusage::default() };
        self.exit.unwrap_or_else(killed)
    }

    pub(super) fn has_timed_out(&self) -> bool {
        self.instance.policy.timeout().is_some_and(|timeout| self.exit_or_killed().wall > timeout)
    }

    /// Reads the counters while the sandbox still has them.
    pub(super) fn take_last_sample(&mut self) {
        let exit = self.exit_or_killed();
        self.exit = Some(exit);
        let totals = self.instance.handle.last_sample(&self.instance.policy, &exit.usage);
        if self.report.limit.is_none() {
            self.report.limit = self.has_timed_out().then_some(Limit::Timeout).or(totals.exceeded);
        }
        self.report.usage = Usage {
            wall_ms: exit.wall.as_micros() as f64 / 1000.0,
            cpu_ms: totals.cpu_us as f64 / 1000.0,
            max_rss_kb: exit.usage.max_rss_kb,
            peak_memory_kb: totals.peak_memory.map(|bytes| bytes.div_ceil(1024)),
        };
    }

    /// Must come before the sandbox is closed, which takes its scratch away.
    pub(super) fn keep_leftovers(&mut self, is_empty: bool, scratch: Option<Places>) {
        let Instance { policy, handle, granted_files, journal, .. } = &self.instance;
        let orphans = granted_files.orphans();
        if let Some((path, _)) = orphans.first() {
            let kept = if self.leftovers.is_some() { "is in the leftovers" } else { "is lost" };
            journal.fail(format!(
                "the host replaced {} during the run, and what the run then wrote to it {kept}; grant its directory instead",
                quoted(path)
            ));
        }
        let Some(wanted) = &self.leftovers else { return };
        // A process that is still dying could put a link in the place of a file.
        let deadline = Instant::now() + shutdown::TO_DIE;
        while !is_empty && handle.has_processes() {
            if Instant::now() > deadline {
                return self
                    .report
                    .notes
                    .push("what the run left in scratch could not be kept".into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        // The run could have replaced a directory that is no mount.
        let scratch =
            scratch.filter(|it| it.has_mounts).unwrap_or_else(|| handle.scratch_places(policy));
        let outcome = leftovers::set_aside(policy, wanted, &scratch, orphans);
        self.report.leftovers = outcome.dir.map(|dir| dir.to_string_lossy().into_owned());
        self.report.notes.extend(outcome.notes);
    }

    /// Makes harmless what the command has left. If the sandbox is its own, that is empty by now.
    pub(super) fn sweep(&mut self, is_all_reaped: bool) {
        let guard = &self.instance.guard;
        if self.owns_sandbox {
            let mut last = Activity { is_unknown: !is_all_reaped, ..Activity::default() };
            last.add_reaped(&self.exit_or_killed().usage);
            guard.finish(last);
        } else {
            guard.end_command();
        }
        let swept = guard.take_held();
        self.report.held = swept.paths();
        self.report.notes.extend(swept.note(&self.instance.policy.cwd));
    }

    pub(super) fn conclude(&mut self) -> Report {
        let status = self.exit_or_killed().status;
        let mut report = std::mem::take(&mut self.report);
        report.exit_code = libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status) as u8);
        report.signal = libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status));
        let instance = &self.instance;
        report.requests = instance.gateway.take_requests();
        report.limit = (report.limit)
            .or(instance.exceeded.get().copied())
            .or(self.transfer.exceeded())
            .or(self.limit_shown_by(&report));
        report.status = match (report.limit, report.signal) {
            (Some(_), _) => Status::Limit,
            (_, Some(_)) => Status::Signaled,
            _ => Status::Exited,
        };
        if let Some((guarantee, cause)) = instance.breach.get() {
            report.enforced.retain(|kept| kept != guarantee);
            report.failure = Some(cause.clone());
            report.notes.push(format!("{cause}, so the run has failed"));
        } else if let Some(ending) = instance.ending.get()
            && report.limit.is_none()
        {
            report.notes.push(format!("the session {ending}, so its commands were ended"));
        }
        if let Some(cause) = instance.journal.take_failure() {
            report.notes.push(cause.clone());
            report.failure.get_or_insert(cause);
        }
        report.killed = self.killed.len() as u64;
        if report.killed > 0 && report.limit.is_none() {
            report.notes.push(shutdown::describe(&self.killed));
        }
        let (denials, notes) = instance.journal.take(report.exit_code != Some(0));
        report.notes.extend(notes);
        if let Some(top) =
            instance.policy.read_only_checkout().filter(|_| report.exit_code != Some(0))
        {
            let flag = Flag::Write.with(instance.policy.relative(top));
            report.notes.push(format!(
                "the rest of the checkout was read-only; make it writable with {flag}"
            ));
        }
        report.notes.extend(instance.policy.shadowed.iter().cloned());
        let connections = instance.gateway.take_totals();
        if report.exit_code != Some(0)
            && !connections.is_empty()
            && report.limit.is_none()
            && let Some(file) = instance.policy.settings_without_credentials()
        {
            report.notes.push(format!(
                "{} was shown without its credentials; if an index needs them, give them with {}",
                quoted(&file),
                Flag::Read.with(&file)
            ));
        }
        Report { denials, connections, ..report }
    }

    /// The limit that the command's own failure points to.
    fn limit_shown_by(&self, report: &Report) -> Option<Limit> {
        // A shell passes on its child's signal as an exit code.
        let limit = match report.signal.or(report.exit_code.map(|code| i32::from(code) - 128)) {
            Some(libc::SIGXFSZ) => Limit::FileSize,
            Some(libc::SIGXCPU) => Limit::Cpu,
            _ if report.exit_code != Some(0) => self.instance.gateway.cap_reached()?,
            _ => return None,
        };
        self.instance.policy.limit(limit).map(|_| limit)
    }
}
