//! The caller's terminal, which the command never holds: it has a private one, and this relays.
//!
//! Keys are left to the caller's shell, or to the rest of the pipeline, until the command wants them.

use super::escapes::Modes;
use super::input::Feed;
use super::output::{Route, Sink};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex};
use rustix::termios::{Termios, Winsize};
use std::io::{self, Cursor};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use stockade_policy::Policy;

/// Whose the keys are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    /// The command is in the background of its terminal, and stops if it wants them.
    Unwanted,
    /// It is in the foreground, and none has been typed yet.
    Awaited,
    /// As `Unwanted`, because they were typed ahead.
    Left,
    Wanted,
}

pub struct Terminal {
    pub user: OwnedFd,
    /// Where output goes: `user` may be open for reading alone.
    screen: Option<OwnedFd>,
    screen_modes: Arc<Modes>,
    /// Keys on their way to the private terminal.
    pub keys: Option<Feed>,
    /// The modes to go back to. Present while keys are being taken.
    saved: Option<Termios>,
    /// The same, once only the output modes are left to restore.
    saved_for_output: Option<Termios>,
    pub state: Keys,
    /// The private terminal's modes when the command started.
    first_modes: Option<Termios>,
    /// The next keys were typed while the caller's terminal was not raw.
    has_cooked_keys: bool,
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
            screen_modes: Arc::default(),
            keys: None,
            saved: None,
            saved_for_output: None,
            state: if is_whole { Keys::Awaited } else { Keys::Unwanted },
            first_modes: None,
            has_cooked_keys: false,
            is_whole,
            was_suspended_by_key: false,
        }))
    }

    /// The modes and size that the private terminal starts with.
    pub fn settings(&mut self) -> io::Result<(Termios, Winsize)> {
        let modes = self.first_modes.insert(termios::tcgetattr(&self.user)?);
        Ok((modes.clone(), termios::tcgetwinsize(&self.user)?))
    }

    /// Takes the private terminal's outer side. Returns the route of its output.
    pub fn attach(&mut self, private: OwnedFd, policy: &Policy) -> io::Result<Option<Route>> {
        self.keys = Some(Feed::new(private.try_clone()?, Vec::new())?);
        let Some(fd) = &self.screen else { return Ok(None) };
        Ok(Some(Route::new(
            private,
            Sink::terminal(fd.try_clone()?, true, policy, self.screen_modes.clone()),
        )))
    }

    /// For a command that was killed, and so could not leave the screen as it found it.
    pub fn reset_screen(&self) {
        if let Some(screen) = &self.screen {
            let _ = rustix::io::write(screen, self.screen_modes.undoing().as_bytes());
        }
    }

    pub fn master(&self) -> Option<&OwnedFd> {
        self.keys.as_ref().map(|keys| &keys.to)
    }

    /// The command's side of the private terminal, where the system can open that from ours.
    pub fn slave(&self) -> Option<OwnedFd> {
        #[cfg(target_os = "linux")]
        {
            use rustix::pty::OpenptFlags;
            let nonblocking = OpenptFlags::from_bits_retain(libc::O_NONBLOCK as u32);
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            rustix::pty::ioctl_tiocgptpeer(self.master()?, flags | nonblocking).ok()
        }
        #[cfg(not(target_os = "linux"))]
        None
    }

    /// Whether the command has changed how keys are read, or was started to read them one by one.
    pub fn has_new_modes(&self) -> bool {
        let now = self.master().and_then(|master| termios::tcgetattr(master).ok());
        now.zip(self.first_modes.as_ref()).is_none_or(|(now, first)| {
            (now.local_modes, now.input_modes) != (first.local_modes, first.input_modes)
                || !now.local_modes.contains(LocalModes::ICANON)
        })
    }

    /// Whether the command is the private terminal's foreground job whenever we are the caller's.
    pub fn is_commands(&self) -> bool {
        matches!(self.state, Keys::Awaited | Keys::Wanted)
    }

    pub fn want_keys(&mut self) {
        if self.state == Keys::Left
            && let Some(slave) = self.slave()
        {
            super::type_ahead::remove_placeholder(&slave);
        }
        self.has_cooked_keys |= self.state != Keys::Wanted;
        self.state = Keys::Wanted;
    }

    /// Passes on the key that made the caller's terminal send `signal`.
    pub fn pass_on_key(&mut self, signal: i32) {
        let key = match signal {
            libc::SIGINT => SpecialCodeIndex::VINTR,
            libc::SIGQUIT => SpecialCodeIndex::VQUIT,
            _ => SpecialCodeIndex::VSUSP,
        };
        self.want_keys();
        self.claim();
        self.was_suspended_by_key |= signal == libc::SIGTSTP;
        if let (Some(keys), Some(modes)) = (&mut self.keys, &self.first_modes) {
            keys.pending.get_mut().push(modes.special_codes[key]);
        }
    }

    pub fn is_in_foreground(&self) -> bool {
        termios::tcgetpgrp(&self.user).map_or(true, |group| group == rustix::process::getpgrp())
    }

    pub fn is_taking_keys(&self) -> bool {
        self.saved.is_some()
    }

    /// Takes keys if they are wanted and ours to take, and says whether it does.
    pub fn claim(&mut self) -> bool {
        if !self.is_commands() || !self.is_in_foreground() {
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
            if self.state == Keys::Awaited {
                // These keys may yet be the shell's, and Ctrl-C must not wait among them.
                raw.input_modes |= modes.input_modes & InputModes::ICRNL;
                raw.local_modes |= modes.local_modes & LocalModes::ISIG;
            }
            if termios::tcsetattr(&self.user, OptionalActions::Now, &raw).is_ok() {
                self.saved = Some(modes);
            }
        }
        self.is_taking_keys()
    }

    /// Gives the keys back for good. Output stays raw: the private terminal has processed it.
    pub fn release_keys(&mut self) {
        self.state = Keys::Unwanted;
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
                self.state = Keys::Unwanted;
                self.release();
            }
        }
        if std::mem::take(&mut self.has_cooked_keys) {
            self.uncook(&mut typed);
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

    /// Undoes what the caller's terminal made of Enter and Ctrl-D.
    fn uncook(&self, typed: &mut [u8]) {
        let Some(Ok(modes)) = self.master().map(termios::tcgetattr) else { return };
        for key in typed {
            match *key {
                b'\n' if !modes.input_modes.contains(InputModes::ICRNL) => *key = b'\r',
                0 if modes.local_modes.contains(LocalModes::ICANON) => {
                    *key = modes.special_codes[SpecialCodeIndex::VEOF];
                }
                _ => {}
            }
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.release();
    }
}
