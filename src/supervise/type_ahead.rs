//! Leaving what is typed ahead for the caller's shell. Keys that have been read cannot be put back,
//! so none is read until the command shows that it wants some.
//!
//! If it has shown nothing by the first key, it becomes a background job of its private terminal,
//! where the kernel stops it if it reads or sets modes. A placeholder there wakes a command that polls.

use super::run::Run;
use super::terminal::{Keys, Terminal};
use rustix::termios::{self, QueueSelector, SpecialCodeIndex};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// How long init is given to take the private terminal's foreground.
const TO_CHANGE_FOREGROUND: Duration = Duration::from_millis(200);

impl Run {
    /// Acts on the first key of a command that has the whole terminal.
    pub(super) fn take_first_key(&mut self) {
        if self.wants_keys() || !self.leave_keys() {
            self.give_keys();
        }
    }

    /// Gives the keys to a command that wants them, and that the kernel will not stop for that.
    pub(super) fn review_keys(&mut self) {
        let is_withheld = |it: &Terminal| matches!(it.state, Keys::Awaited | Keys::Left);
        if self.terminal.as_ref().is_some_and(is_withheld) && self.wants_keys() {
            self.give_keys();
        }
    }

    fn wants_keys(&self) -> bool {
        let Some(terminal) = &self.terminal else { return false };
        let has_lost_placeholder = |slave: &OwnedFd| {
            terminal.state == Keys::Left && rustix::io::ioctl_fionread(slave) == Ok(0)
        };
        terminal.has_new_modes()
            || terminal.slave().is_none_or(|it| has_reader(&it) || has_lost_placeholder(&it))
            || self.members().iter().any(|member| member.escapes_job_control)
    }

    fn give_keys(&mut self) {
        let Some(terminal) = &mut self.terminal else { return };
        let was_in_background = terminal.state == Keys::Left;
        terminal.want_keys();
        if terminal.claim() && was_in_background {
            self.instance.handle.resume(self.id, true);
        }
    }

    /// Returns whether the command is now in the background, with no read under way.
    fn leave_keys(&mut self) -> bool {
        let Some(terminal) = &mut self.terminal else { return false };
        let Some((master, slave)) = terminal.master().zip(terminal.slave()) else { return false };
        let foreground = termios::tcgetpgrp(master);
        self.instance.handle.resume(self.id, false);
        let began = Instant::now();
        while termios::tcgetpgrp(master) == foreground && began.elapsed() < TO_CHANGE_FOREGROUND {
            std::thread::sleep(Duration::from_micros(100));
        }
        let is_left = termios::tcgetpgrp(master) != foreground
            && !has_reader(&slave)
            && !terminal.has_new_modes()
            && add_placeholder(master).is_ok();
        terminal.state = Keys::Left;
        if is_left {
            terminal.release();
        }
        is_left
    }
}

/// A read holds the terminal's lock while it waits, and one that may not wait then fails.
fn has_reader(slave: &OwnedFd) -> bool {
    rustix::io::read(slave, &mut [0; 0]).is_err()
}

/// Makes the terminal readable, with nothing that shows when it is echoed.
fn add_placeholder(master: &OwnedFd) -> rustix::io::Result<usize> {
    let end_of_file = termios::tcgetattr(master)?.special_codes[SpecialCodeIndex::VEOF];
    rustix::io::write(master, &[b' ', end_of_file])
}

pub(super) fn remove_placeholder(slave: &OwnedFd) {
    let _ = termios::tcflush(slave, QueueSelector::IFlush);
}
