//! Calls that name another process, where no PID namespace hides the host's, and the rule that the
//! dynamic loader is not a program. The targets are in registers, which cannot change once read.

use super::Mediator;
use super::caller::Caller;
use crate::linux::meter::{descendants, stat_fields};
use crate::sys::notify::Answer;
use rustix::io::{Errno, Result};

const PARENT: usize = 0;
const GROUP: usize = 1;

impl Mediator {
    pub(super) fn judge_target_process(&self, name: &str, arguments: &[u64; 6]) -> Result<Answer> {
        let [first, second, third, ..] = arguments.map(|argument| argument as i32);
        // As kill(2) spells it: a process, zero for the caller's own, or a negated group.
        let target = match (name, first) {
            ("fcntl", _) => third,
            ("setpriority", 0) | ("ioprio_set", 1) => second,
            ("setpriority", 1) | ("ioprio_set", 2) => second.wrapping_neg(),
            ("setpriority" | "ioprio_set", _) => -1,
            _ => first,
        };
        let in_group = |pid| stat_fields(pid).get(GROUP) == Some(&target.unsigned_abs().into());
        match target {
            0 => Ok(()),
            -1 => Err(Errno::PERM),
            // A group is within one session, and no session is partly ours.
            ..-1 => descendants(self.enclosure.top())
                .iter()
                .any(|it| in_group(it.pid))
                .then_some(())
                .ok_or(Errno::SRCH),
            _ if stat_fields(target).is_empty() => Err(Errno::SRCH),
            _ => self.is_inside(target).then_some(()).ok_or(Errno::PERM),
        }
        .map(|()| Answer::Proceed)
    }

    fn is_inside(&self, pid: i32) -> bool {
        let parent = |pid: &i32| {
            stat_fields(*pid).get(PARENT).map(|&parent| parent as i32).filter(|&it| it > 0)
        };
        std::iter::successors(parent(&pid), parent).any(|ancestor| ancestor == self.enclosure.top())
    }

    /// Run as a program, the loader would map and start any file that it can read.
    pub(super) fn keep_loader_from_running(&self, caller: &Caller) -> Result<Answer> {
        let running = match rustix::fs::stat(caller.proc("exe")) {
            Ok(running) => running,
            // The process has made itself undumpable, which the loader does not do.
            Err(Errno::ACCESS | Errno::PERM) => return Ok(Answer::Proceed),
            Err(errno) => return Err(errno),
        };
        // Anything but an allowed program, so that replacing the loader on the host changes nothing.
        let mut programs = self.policy.exec.allow.iter().flatten().filter(|(_, it)| !it.is_loader);
        let is_running = |path| {
            rustix::fs::stat(path)
                .is_ok_and(|it| (it.st_dev, it.st_ino) == (running.st_dev, running.st_ino))
        };
        let named = super::caller::read_link(&caller.proc("exe"))?;
        let is_listed = self
            .policy
            .exec
            .allow
            .as_ref()
            .and_then(|allow| allow.get(&named))
            .is_some_and(|it| !it.is_loader);
        (is_listed || programs.any(|(path, _)| is_running(path)))
            .then_some(Answer::Proceed)
            .ok_or(Errno::ACCESS)
    }
}
