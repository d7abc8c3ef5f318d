//! Standing in for the command in the caller's shell: passing signals on, and stopping with it.

use super::run::{Phase, Run};
use super::shutdown::{Step, signal_each};
use super::terminal::Keys;
use crate::sys::signals::{self, FROM_TERMINAL};
use libc::*;
use std::io::PipeReader;
use stockade_jail::Reach;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::Limit;

const FORWARDED: [i32; 10] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT];

pub fn catch_signals() -> Result<&'static PipeReader> {
    signals::catch(&FORWARDED).or_refuse(ErrorKind::Setup, "cannot catch signals")
}

impl Run {
    /// Acts on a signal that this process caught. Returns whether it is one that ends a process.
    pub(super) fn forward(&mut self, caught: u8) -> bool {
        let signal = i32::from(caught & !FROM_TERMINAL);
        let is_fatal = ![SIGWINCH, SIGCONT, SIGTSTP].contains(&signal);
        match (self.phase, signal, &mut self.terminal) {
            (Phase::Running, SIGINT | SIGQUIT | SIGTSTP, Some(terminal))
                if terminal.state == Keys::Awaited && caught & FROM_TERMINAL != 0 =>
            {
                terminal.pass_on_key(signal);
            }
            (Phase::Running, SIGWINCH, Some(terminal)) => {
                terminal.copy_size();
                // The kernel tells only the foreground job.
                if terminal.state == Keys::Left {
                    self.signal(signal, Reach::Group);
                }
            }
            (Phase::Running, SIGCONT, _) => self.resume(),
            (Phase::Running, SIGTSTP, _) => {
                self.was_asked_to_stop = true;
                self.signal(signal, Reach::Group);
            }
            (Phase::Running, ..) => {
                // A terminal would have signalled the command's whole group. So do most senders of
                // SIGINT, and a shell that gets it alone waits for its child.
                let is_for_group = caught & FROM_TERMINAL != 0 || signal == SIGINT;
                let reach = if is_for_group { Reach::Group } else { Reach::Command };
                self.forwarded = Some((signal, reach));
                self.signal(signal, reach);
            }
            (Phase::AwaitingOthers | Phase::CountingOthers, ..) if is_fatal => {
                self.signal(signal, Reach::Everything);
                if [SIGHUP, SIGINT, SIGQUIT, SIGTERM].contains(&signal) {
                    self.schedule.hurry(Step::Terminate);
                }
                signals::note_unhandled(signal);
            }
            _ => {}
        }
        is_fatal
    }

    /// If a signal from outside has ended the command, gives it to the processes that it missed.
    /// None gets it twice, which would interrupt its cleaning up.
    pub(super) fn pass_on_fatal_signal(&mut self) {
        let had_keys = self.terminal.as_ref().is_some_and(|terminal| terminal.is_taking_keys());
        if let Some(terminal) = &mut self.terminal {
            // What is typed from now on is for the caller's shell.
            terminal.release_keys();
        }
        let status = self.exit.map_or(0, |exit| exit.status);
        if !WIFSIGNALED(status) || self.schedule.has_begun() {
            return;
        }
        let signal = WTERMSIG(status);
        let reached = match self.forwarded {
            Some((forwarded, reach)) if forwarded == signal => reach,
            _ if had_keys && [SIGINT, SIGQUIT].contains(&signal) => Reach::Group,
            _ => return,
        };
        match reached {
            Reach::Command => self.signal(signal, Reach::Everything),
            _ => self.signal_other_groups(signal),
        }
    }

    fn signal_other_groups(&self, signal: i32) {
        let mut members = self.members();
        members.retain(|member| !member.is_in_commands_group);
        signal_each(&members, signal);
    }

    /// Acts on the command having been stopped by `signal`.
    pub(super) fn follow_stop(&mut self, signal: i32) {
        let mut was_asked = std::mem::take(&mut self.was_asked_to_stop);
        let mut had_keys = false;
        if let Some(terminal) = &mut self.terminal {
            let wants_keys = signal == SIGTTIN || signal == SIGTTOU;
            if wants_keys {
                terminal.want_keys();
            }
            had_keys = terminal.is_taking_keys();
            was_asked |= std::mem::take(&mut terminal.was_suspended_by_key);
            // It may have been given the keys between its stop and this news of it.
            let is_served = (wants_keys || !had_keys) && terminal.claim();
            if is_served && !was_asked || had_keys && self.signals.is_none() {
                return self.resume();
            }
        }
        // A command must not be able to put off its own timeout by stopping this process.
        let has_timeout = self.instance.policy.limit(Limit::Timeout).is_some();
        if self.signals.is_none() || !was_asked && (has_timeout || self.terminal.is_none()) {
            return;
        }
        if let Some(terminal) = &mut self.terminal {
            terminal.release();
        }
        // While this process is stopped nothing holds the limits, so the whole run stops too.
        self.signal(SIGSTOP, Reach::Everything);
        let _ = signals::suspend(had_keys && was_asked);
        self.resume();
        if !self.instance.handle.has_pid_namespace() {
            self.signal_other_groups(SIGCONT);
        }
    }

    fn resume(&mut self) {
        let mut has_terminal = false;
        if let Some(terminal) = &mut self.terminal {
            terminal.copy_size();
            has_terminal = terminal.claim();
        }
        self.instance.handle.resume(self.id, has_terminal);
    }
}
