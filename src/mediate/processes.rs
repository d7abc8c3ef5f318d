//! Calls that name another process, where no PID namespace hides the host's, and the rule that the
//! dynamic loader is not a program. The targets are in registers, which cannot change once read.

use super::Mediator;
use super::caller::Caller;
use crate::linux::procfs::{InitFiles, Process};
use crate::sys::notify::Answer;
use rustix::io::{Errno, Result};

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
        let files = self.enclosure.init_files().ok_or(Errno::PERM)?;
        match target {
            0 => {}
            -1 => return Err(Errno::PERM),
            // A group is within one session, and no session is partly ours.
            ..-1 => {
                let tree = files.tree().ok().flatten().ok_or(Errno::SRCH)?;
                if !tree.members.iter().any(|it| it.group == target.wrapping_neg()) {
                    return Err(Errno::SRCH);
                }
            }
            _ => {
                let process = Process::read(target).ok().flatten().ok_or(Errno::SRCH)?;
                if !is_inside(process, files) {
                    return Err(Errno::PERM);
                }
            }
        }
        Ok(Answer::Proceed)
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

fn is_inside(process: Process, files: &InitFiles) -> bool {
    let Ok(Some(init)) = files.init() else { return false };
    let parent = |child: &Process| Process::read(child.parent).ok().flatten();
    std::iter::successors(Some(process), parent)
        .any(|it| it.pid == init.pid || it.parent == init.pid)
}
