//! Calls that name another process, where no PID namespace hides the host's, and the rule that the
//! dynamic loader is not a program. The targets are in registers, which cannot change once read.

use super::Notifier;
use super::caller::Caller;
use crate::sys::Response;
use rustix::io::{Errno, Result};
use stockade_jail::procfs::{self, InitFiles, Process};

impl Notifier {
    /// `target` is a process, zero for the caller's own, a negated group, or -1 for every process.
    pub(super) fn judge_process(&self, target: i32) -> Result<Response> {
        let files = self.jail.init_files.as_ref().ok_or(Errno::PERM)?;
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
        Ok(Response::Continue)
    }

    /// Whether `pid` is one of the run's processes. Init is not.
    pub(super) fn is_member(&self, pid: i32) -> bool {
        let Some(files) = &self.jail.init_files else { return false };
        let is_init = || files.init().ok().flatten().is_none_or(|init| init.pid == pid);
        Process::read(pid).ok().flatten().is_some_and(|it| is_inside(it, files)) && !is_init()
    }

    /// For `PTRACE_ATTACH`. LeakSanitizer starts a child to stop the threads of its own program.
    pub(super) fn judge_attach(&self, caller: &Caller) -> Result<Response> {
        let parent = caller.field("status", "PPid:", 10)? as i32;
        let target = (caller.call.arguments[1] as i32).to_string();
        let is_target = |thread: &i32| {
            let status = procfs::read(*thread, "status").ok().flatten().unwrap_or_default();
            let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
            ids.and_then(|it| it.split_whitespace().last()) == Some(&target)
        };
        let threads = procfs::numbers_in(&format!("/proc/{parent}/task")).unwrap_or_default();
        if self.is_member(parent) && threads.iter().any(is_target) {
            Ok(Response::Continue)
        } else {
            Err(Errno::NOSYS)
        }
    }

    /// Run as a program, the loader would map and start any file that it can read.
    pub(super) fn keep_loader_from_running(&self, caller: &Caller) -> Result<Response> {
        let running = match rustix::fs::stat(caller.proc("exe")) {
            Ok(running) => running,
            // The process has made itself undumpable, which the loader does not do.
            Err(Errno::ACCESS | Errno::PERM) => return Ok(Response::Continue),
            Err(errno) => return Err(errno),
        };
        // Anything but an allowed program, so that replacing the loader on the host changes nothing.
        let exec = &self.policy.exec;
        let mut programs = exec.allow.iter().flatten().filter(|(path, _)| exec.lists(path));
        let is_running = |path| {
            rustix::fs::stat(path)
                .is_ok_and(|it| (it.st_dev, it.st_ino) == (running.st_dev, running.st_ino))
        };
        let named = super::caller::read_link(&caller.proc("exe"))?;
        if exec.lists(&named) || programs.any(|(path, _)| is_running(path)) {
            Ok(Response::Continue)
        } else {
            Err(Errno::ACCESS)
        }
    }
}

fn is_inside(process: Process, files: &InitFiles) -> bool {
    let Ok(Some(init)) = files.init() else { return false };
    let parent = |child: &Process| Process::read(child.parent).ok().flatten();
    std::iter::successors(Some(process), parent)
        .any(|it| it.pid == init.pid || it.parent == init.pid)
}
