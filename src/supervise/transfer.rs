//! Moving a running command's input and output, from the supervisor's poll loop.

use super::output::{self, Relay, Route};
use super::streams::StdioSetup;
use crate::report::Report;
use rustix::event::PollFlags;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;
use stockade_policy::profile::Limit;

/// A descriptor to poll, what for, and what it means.
pub type Watch<'a, T> = (T, BorrowedFd<'a>, PollFlags);

/// Those with an index are listed from the last, so that serving one does not move the next.
#[derive(Clone, Copy)]
pub enum Ready {
    Capture(usize),
    /// A stream has its first output, or its reader has gone.
    Idle(usize),
    Finished(usize),
    Cut(usize),
    Feed,
    Input(usize),
}

pub struct Transfer {
    /// Its `routes` are those that have had no output yet. A silent command costs no thread.
    stdio: StdioSetup,
    relays: Vec<Relay>,
    cut: Vec<OwnedFd>,
    has_file_size_limit: bool,
    exceeded_file_size: bool,
    losses: Vec<String>,
}

impl Transfer {
    pub fn start(mut stdio: StdioSetup, has_file_size_limit: bool) -> io::Result<Self> {
        let mut relays = Vec::new();
        for route in std::mem::take(&mut stdio.routes) {
            if route.sink.hang_up().is_some() && !route.outlives_command {
                stdio.routes.push(route);
            } else {
                relays.push(Relay::start(route, stdio.budget.clone())?);
            }
        }
        Ok(Self {
            stdio,
            relays,
            cut: Vec::new(),
            has_file_size_limit,
            exceeded_file_size: false,
            losses: Vec::new(),
        })
    }

    pub fn watches(&self) -> Vec<Watch<'_, Ready>> {
        let mut watches = Vec::with_capacity(8);
        for (index, relay) in self.relays.iter().enumerate().rev() {
            watches.push((Ready::Finished(index), relay.done.as_fd(), PollFlags::IN));
        }
        for (index, route) in self.stdio.routes.iter().enumerate().rev() {
            watches.push((Ready::Idle(index), route.source.as_fd(), PollFlags::IN));
            if let Some(fd) = route.sink.hang_up() {
                watches.push((Ready::Idle(index), fd, PollFlags::empty()));
            }
        }
        for (index, capture) in self.stdio.captures.iter().enumerate() {
            if let Some(source) = capture.as_ref().and_then(|it| it.source.as_ref()) {
                watches.push((Ready::Capture(index), source.as_fd(), PollFlags::IN));
            }
        }
        for (index, source) in self.cut.iter().enumerate().rev() {
            watches.push((Ready::Cut(index), source.as_fd(), PollFlags::IN));
        }
        if let Some(feed) = &self.stdio.feed {
            watches.push((Ready::Feed, feed.to.as_fd(), PollFlags::OUT));
        }
        for (index, input) in self.stdio.inputs.iter().enumerate() {
            watches.extend(input.interest().map(|(fd, flags)| (Ready::Input(index), fd, flags)));
        }
        watches
    }

    /// The inputs that are to be served although no descriptor says so, and when.
    pub fn inputs_due(&self) -> Vec<(Ready, Instant)> {
        let inputs = self.stdio.inputs.iter().enumerate();
        inputs.filter_map(|(index, input)| Some((Ready::Input(index), input.due()?))).collect()
    }

    /// `ready` is in the order of [`Self::watches`].
    pub fn serve(&mut self, ready: &[Ready]) {
        let mut last_idle = None;
        for &ready in ready {
            match ready {
                Ready::Finished(index) => {
                    if let Some(error) = self.relays.remove(index).failure() {
                        self.note_failure(error);
                    }
                }
                // Both of a route's descriptors can be ready.
                Ready::Idle(index) if last_idle.replace(index) == Some(index) => {}
                Ready::Idle(index) => {
                    let route = self.stdio.routes.remove(index);
                    self.wake(route);
                }
                Ready::Capture(index) => {
                    if let Some(capture) = &mut self.stdio.captures[index] {
                        capture.read_some(&self.stdio.budget);
                    }
                }
                Ready::Cut(index) => {
                    if !output::discard(&self.cut[index]) {
                        self.cut.remove(index);
                    }
                }
                Ready::Feed => {
                    if let Some(feed) = &mut self.stdio.feed {
                        feed.write_some();
                        if feed.is_empty() {
                            self.stdio.feed = None;
                        }
                    }
                }
                Ready::Input(index) => {
                    let result = self.stdio.inputs[index].step();
                    self.note_input(result);
                }
            }
        }
        self.cut.extend(self.stdio.budget.take_cut());
    }

    /// Starts to relay `route` if it has output, and otherwise closes it.
    fn wake(&mut self, route: Route) {
        if rustix::io::ioctl_fionread(&route.source) == Ok(0) {
            return;
        }
        match Relay::start(route, self.stdio.budget.clone()) {
            Ok(relay) => self.relays.push(relay),
            Err(error) => self.note_failure(error),
        }
    }

    fn note_input(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            self.losses.push(format!("input was lost: {error}"));
        }
    }

    fn note_failure(&mut self, error: io::Error) {
        if error.kind() == io::ErrorKind::FileTooLarge && self.has_file_size_limit {
            self.exceeded_file_size = true;
        } else {
            self.losses.push(format!("output was lost: {error}"));
        }
    }

    pub fn exceeded(&self) -> Option<Limit> {
        if self.stdio.budget.is_exceeded() {
            return Some(Limit::Output);
        }
        self.exceeded_file_size.then_some(Limit::FileSize)
    }

    /// Ends the input, and has each relay deliver what is left.
    pub fn begin_to_drain(&mut self) {
        self.stdio.feed = None;
        for route in std::mem::take(&mut self.stdio.routes) {
            self.wake(route);
        }
        for relay in &mut self.relays {
            relay.stop = None;
        }
        // Only now, or a socket's relay would take this for the command's own shutdown(2).
        for input in std::mem::take(&mut self.stdio.inputs) {
            self.note_input(input.finish());
        }
        for capture in self.stdio.captures.iter_mut().flatten() {
            capture.drain(&self.stdio.budget);
        }
        self.cut.clear();
    }

    pub fn is_drained(&self) -> bool {
        self.relays.is_empty()
    }

    /// Says in `report` what went wrong, and returns the output that was captured.
    pub fn finish(&mut self, report: &mut Report) -> [Vec<u8>; 2] {
        if !self.is_drained() {
            self.losses.push("output was lost: its reader had not taken it by the timeout".into());
        }
        report.lost_output = !self.losses.is_empty();
        report.notes.append(&mut self.losses);
        for saved in &self.stdio.saved {
            let change =
                "the command changed the mode, group or attributes of a standard stream's file";
            match saved.restore() {
                Ok(false) => {}
                Ok(true) => report.notes.push(format!("{change}, and they were put back")),
                Err(error) => {
                    report.notes.push(format!("{change}, and they cannot be put back: {error}"))
                }
            }
        }
        self.stdio.captures.each_mut().map(|it| it.take().map(|it| it.bytes).unwrap_or_default())
    }
}
