//! The caller's terminal, which the command never holds: it has a private one, and this relays.
//!
//! Keys are taken at once only if the command has both ends of the terminal. Otherwise they are
//! left to the rest of the pipeline until the command stops for want of them.

use super::input::Feed;
use super::output::{Route, Sink};
use rustix::termios::{self, OptionalActions, SpecialCodeIndex, Termios, Winsize};
use std::io::{self, Cursor};
use std::os::fd::OwnedFd;

pub struct Terminal {
    pub user: OwnedFd,
    /// Where output goes: `user` may be open for reading alone.
    screen: Option<OwnedFd>,
    /// Keys on their way to the private terminal.
    pub keys: Option<Feed>,
    /// The modes to go back to. Present while keys are being taken.
    saved: Option<Termios>,
    /// The same, once only the output modes are left to restore.
    saved_for_output: Option<Termios>,
    pub wants_keys: bool,
    is_whole: bool,
    /// The suspend key has been typed since the command last stopped.
    pub was_suspended_by_key: bool,
}

impl Terminal {
    /// `streams` are the caller's three, where they are its terminal.
    pub fn new(streams: [Option<OwnedFd>; 3], is_only_job: bool) -> io::Result<Option<Self>> {
        let is_whole = is_only_job && streams[0].is_some() && streams[1].is_some();
        let mut streams = streams.into_iter().flatten();
        let Some(user) = streams.next() else { return Ok(None) };
        let screen = Some(streams.next().map_or_else(|| user.try_clone(), Ok)?);
        Ok(Some(Self {
            user,
            screen,
            keys: None,
            saved: None,
            saved_for_output: None,
            wants_keys: is_whole,
            is_whole,
            was_suspended_by_key: false,
        }))
    }

    pub fn settings(&self) -> io::Result<(Termios, Winsize)> {
        Ok((termios::tcgetattr(&self.user)?, termios::tcgetwinsize(&self.user)?))
    }

    /// Takes the private terminal's outer side. Returns the route of its output.
    pub fn attach(&mut self, private: OwnedFd) -> io::Result<Option<Route>> {
        self.keys = Some(Feed::new(private.try_clone()?, Vec::new())?);
        let Some(fd) = self.screen.take() else { return Ok(None) };
        Ok(Some(Route::new(private, Sink::Terminal { fd, adds_returns: !self.is_whole })))
    }

    pub fn is_in_foreground(&self) -> bool {
        termios::tcgetpgrp(&self.user).map_or(true, |group| group == rustix::process::getpgrp())
    }

    pub fn is_taking_keys(&self) -> bool {
        self.saved.is_some()
    }

    /// Takes keys if they are wanted and ours to take, and says whether it does.
    pub fn claim(&mut self) -> bool {
        if !self.wants_keys || !self.is_in_foreground() {
            self.saved = None;
        } else if let Some(modes) =
            self.saved.take().or_else(|| termios::tcgetattr(&self.user).ok())
        {
            let mut raw = modes.clone();
            raw.make_raw();
            // Another reader may take the keys that woke us, and a read must not then wait.
            raw.special_codes[SpecialCodeIndex::VMIN] = 0;
            if !self.is_whole {
                raw.output_modes = modes.output_modes;
            }
            if termios::tcsetattr(&self.user, OptionalActions::Now, &raw).is_ok() {
                self.saved = Some(modes);
            }
        }
        self.is_taking_keys()
    }

    /// Gives the keys back for good. Output stays raw: the private terminal has processed it.
    pub fn release_keys(&mut self) {
        self.wants_keys = false;
        if let (Some(modes), Ok(now)) = (self.saved.take(), termios::tcgetattr(&self.user)) {
            let mut for_keys = modes.clone();
            for_keys.output_modes = now.output_modes;
            let _ = termios::tcsetattr(&self.user, OptionalActions::Now, &for_keys);
            self.saved_for_output = Some(modes);
        }
    }

    pub fn release(&mut self) {
        if let Some(modes) = self.saved.take().or(self.saved_for_output.take()) {
            let _ = termios::tcsetattr(&self.user, OptionalActions::Now, &modes);
        }
    }

    pub fn copy_size(&self) {
        if let (Ok(size), Some(keys)) = (termios::tcgetwinsize(&self.user), &self.keys) {
            let _ = termios::tcsetwinsize(&keys.to, size);
        }
    }

    pub fn read_keys(&mut self) {
        let mut typed = Vec::with_capacity(4096);
        match rustix::io::read(&self.user, rustix::buffer::spare_capacity(&mut typed)) {
            Ok(1..) | Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
            Ok(0) if termios::isatty(&self.user) => {}
            _ => {
                self.wants_keys = false;
                self.release();
            }
        }
        let has =
            |key| self.saved.as_ref().is_some_and(|it| typed.contains(&it.special_codes[key]));
        self.was_suspended_by_key |= has(SpecialCodeIndex::VSUSP);
        if has(SpecialCodeIndex::VINTR) {
            crate::sys::signals::note_interrupt_key();
        }
        if let Some(keys) = &mut self.keys {
            keys.pending = Cursor::new(typed);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.release();
    }
}
