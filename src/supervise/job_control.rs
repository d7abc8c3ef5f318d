//! Standing in for the command in the caller's shell: passing signals on, and stopping with it.

use super::Run;
use crate::profile::Limit;
use crate::sys::signals::{self, FROM_TERMINAL};
use crate::sys::wire::Reach;
use libc::*;

pub const FORWARDED: [i32; 10] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT];

impl Run {
    /// Acts on a signal that this process caught.
    pub(super) fn forward(&mut self, caught: u8) {
        let signal = i32::from(caught & !FROM_TERMINAL);
        match (signal, &self.terminal) {
            (SIGWINCH, Some(terminal)) => terminal.copy_size(),
            (SIGCONT, _) => self.resume(),
            (SIGTSTP, _) => {
                self.was_asked_to_stop = true;
                self.signal(signal, Reach::Group);
            }
            // A terminal would have signalled the command's whole group.
            _ => self.signal(
                signal,
                if caught & FROM_TERMINAL == 0 { Reach::Command } else { Reach::Group },
            ),
        }
    }

    /// Acts on the command having been stopped by `signal`.
    pub(super) fn follow_stop(&mut self, signal: i32) {
        let mut was_asked = std::mem::take(&mut self.was_asked_to_stop);
        let mut had_keys = false;
        if let Some(terminal) = &mut self.terminal {
            terminal.wants_keys |= signal == SIGTTIN || signal == SIGTTOU;
            had_keys = terminal.is_taking_keys();
            was_asked |= std::mem::take(&mut terminal.was_suspended_by_key);
            if !had_keys && terminal.claim() && !was_asked || had_keys && self.signals.is_none() {
                return self.resume();
            }
        }
        // While this process is stopped nothing holds these limits, so the command cannot be the
        // one to stop it, and all that the command started stops too.
        let is_limited = [Limit::Timeout, Limit::Cpu, Limit::Memory]
            .iter()
            .any(|&it| self.instance.policy.limit(it).is_some());
        if self.signals.is_none() || !was_asked && (is_limited || self.terminal.is_none()) {
            return;
        }
        self.terminal.iter_mut().for_each(|terminal| terminal.release());
        if is_limited {
            self.signal(SIGSTOP, Reach::Everything);
        }
        let _ = signals::suspend(had_keys && was_asked);
        if is_limited {
            self.signal(SIGCONT, Reach::Everything);
        }
        self.resume();
    }

    fn resume(&mut self) {
        let has_terminal = self.terminal.as_mut().is_some_and(|terminal| {
            terminal.copy_size();
            terminal.claim()
        });
        self.instance.enclosure.resume(self.id, has_terminal);
    }
}
