//! One command, from its start until all that it started has ended and its output is delivered.

use super::instance::Instance;
use super::services::Services;
use super::shutdown::{self, Schedule, Step, TO_DIE};
use super::start::{Prepared, await_start};
use super::terminal::{Keys, Terminal};
use super::transfer::{self, Transfer, Watch};
use crate::job::Job;
use crate::report::{ProgramRecord, Report};
use crate::sample::Member;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use stockade_jail::sys::Rusage;
use stockade_jail::{Event, Others, Reach, channel};
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::Limit;

/// How often the processes that remain are counted, where nothing says when they have gone.
const RECOUNT: Duration = Duration::from_millis(5);

/// Set while stockade has a question on the terminal, whose answer is not for the command.
pub static IS_ASKING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
enum Ready {
    Event,
    Signal,
    Service(usize),
    Project,
    Stream(transfer::Ready),
    Keys,
    KeysWritable,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Running,
    /// The command has ended, and init will say when the last of the others has.
    AwaitingOthers,
    /// The command has ended, and the others are being counted.
    CountingOthers,
    /// Only output is left to deliver.
    Draining,
}

/// How the command's own process ended.
#[derive(Debug, Clone, Copy)]
pub struct Exit {
    /// As wait(2) gives it.
    pub status: i32,
    pub wall: Duration,
    pub usage: Rusage,
}

pub struct Ended {
    pub report: Report,
    pub outputs: [Vec<u8>; 2],
    pub spent: SpentFds,
}

/// Descriptors that can be closed once the caller has its answer.
pub struct SpentFds {
    _services: Option<Services>,
    _events: UnixStream,
}

pub struct Run {
    pub instance: Instance,
    pub id: u64,
    /// The command's process and group, as the sandbox numbers them.
    pid: i32,
    pub owns_sandbox: bool,
    services: Option<Services>,
    events: UnixStream,
    pub(super) transfer: Transfer,
    pub(super) terminal: Option<Terminal>,
    pub(super) signals: Option<&'static PipeReader>,
    pub(super) was_asked_to_stop: bool,
    /// The last signal that was passed on, and whom it reached.
    pub(super) forwarded: Option<(i32, Reach)>,
    pub(super) began: Instant,
    pub(super) phase: Phase,
    pub(super) schedule: Schedule,
    next_sample: Option<Instant>,
    /// Absent until the command ends, and if the sandbox was killed first.
    pub(super) exit: Option<Exit>,
    /// The names of the processes that did not end in their time.
    pub(super) killed: Vec<String>,
    pub(super) leftovers: Option<crate::leftovers::Wanted>,
    pub(super) report: Report,
}

impl Run {
    /// Waits for a command, which has been given to `instance`, to start. There are `services` only if
    /// the sandbox is this command's alone, and ends with it.
    pub fn start(
        instance: Instance,
        services: Option<Services>,
        prepared: Prepared,
    ) -> Result<Self> {
        let Prepared { job, events, stdio, mut terminal, signals, leftovers } = prepared;
        // The sandbox has its own copies of these, and a stream ends only when all are closed.
        let Job { id, program, cwd, streams, others, events: sandboxs_end, .. } = job;
        drop((streams, others, sandboxs_end));
        if let Some(terminal) = &mut terminal {
            terminal.claim();
        }
        let policy = &instance.policy;
        let transfer = Transfer::start(stdio, policy.limit(Limit::FileSize).is_some())
            .or_refuse(ErrorKind::Setup, "cannot relay output");
        let (transfer, pid) = match (transfer, await_start(&instance, &program, &cwd, &events)) {
            (Ok(transfer), Ok(pid)) => (transfer, pid),
            (Err(error), _) | (_, Err(error)) => {
                instance.handle.signal(id, libc::SIGKILL, Reach::Everything);
                if let Some(services) = services {
                    services.close(&instance);
                }
                return Err(error);
            }
        };
        let began = Instant::now();
        Ok(Self {
            schedule: Schedule::new(policy.timeout().map(|timeout| began + timeout)),
            next_sample: services.as_ref().map(|_| began + instance.handle.first_sample(policy)),
            report: Report { program: ProgramRecord::from(&program), ..instance.blank_report() },
            owns_sandbox: services.is_some(),
            was_asked_to_stop: false,
            forwarded: None,
            phase: Phase::Running,
            exit: None,
            killed: Vec::new(),
            instance,
            id,
            pid,
            services,
            events,
            transfer,
            terminal,
            signals,
            leftovers,
            began,
        })
    }

    /// Supervises the run until it has ended and its output has been delivered.
    pub fn wait(mut self) -> Ended {
        // Once init has gone, scratch can be reached only read-only, and what the run has closed stays so.
        let Instance { policy, handle, .. } = &self.instance;
        let scratch = self.leftovers.is_some().then(|| handle.scratch_places(policy));
        let mut is_empty = false;
        while self.phase != Phase::Draining {
            let recount = (self.phase == Phase::CountingOthers).then(|| Instant::now() + RECOUNT);
            let wake = [self.schedule.due(), self.next_sample, recount].into_iter().flatten().min();
            match self.poll(wake) {
                Some(Ready::Event) => is_empty = self.take_event(),
                _ if recount.is_some() && self.members().is_empty() => self.phase = Phase::Draining,
                _ => self.keep_limits(),
            }
        }
        self.take_last_sample();
        self.keep_leftovers(is_empty, scratch);
        // An init that has emptied its sandbox is waited for when the handle is dropped. But a
        // published port must be free again by the time that the caller hears of the end.
        let can_wait = is_empty
            && self.instance.handle.has_pid_namespace()
            && self.instance.policy.network.publish.is_empty();
        if let Some(services) = self.services.take_if(|it| !can_wait || it.are_running()) {
            services.close(&self.instance);
        }
        self.sweep(is_empty);
        self.drain();
        let has_exited =
            self.exit.is_some_and(|exit| libc::WIFEXITED(exit.status)) && self.killed.is_empty();
        if let Some(terminal) = self.terminal.take().filter(|_| !has_exited) {
            terminal.reset_screen();
        }
        let outputs = self.transfer.finish(&mut self.report);
        let report = self.conclude();
        Ended {
            report,
            outputs,
            spent: SpentFds { _services: self.services, _events: self.events },
        }
    }

    /// Returns whether init has said that no process is left.
    fn take_event(&mut self) -> bool {
        match channel::receive(&self.events).map(|(event, _)| event) {
            Ok(Event::Stopped { signal }) => self.follow_stop(signal),
            Ok(Event::Ended { status, wall_us, usage, others }) => {
                self.exit = Some(Exit { status, wall: Duration::from_micros(wall_us), usage });
                self.command_ended(others);
                return others == Others::None;
            }
            Ok(Event::Emptied { usage }) => {
                self.exit = self.exit.map(|exit| Exit { usage, ..exit });
                self.phase = Phase::Draining;
                return true;
            }
            // Without a last word from init, the sandbox has been killed.
            _ => self.phase = Phase::Draining,
        }
        false
    }

    fn command_ended(&mut self, others: Others) {
        // In a session, what a command leaves is a background job, unless the command was cut short.
        let awaits_others = self.owns_sandbox || self.schedule.has_begun();
        self.phase = match others {
            Others::Running => Phase::AwaitingOthers,
            Others::Unknown if awaits_others && !self.members().is_empty() => Phase::CountingOthers,
            Others::Unknown | Others::None => Phase::Draining,
        };
        if self.phase != Phase::Draining {
            self.pass_on_fatal_signal();
            self.schedule.command_ended();
            // The command was one of the processes until a moment ago.
            self.sample(1);
        }
    }

    /// The live processes that end with this run.
    pub(super) fn members(&self) -> Vec<Member> {
        let mut members = self.instance.handle.members(self.pid);
        members.retain(|member| self.owns_sandbox || member.is_in_commands_group);
        members
    }

    pub(super) fn signal(&self, signal: i32, reach: Reach) {
        let is_for_init = match reach {
            Reach::Everything if self.owns_sandbox => self.instance.handle.has_pid_namespace(),
            _ => self.phase == Phase::Running,
        };
        if is_for_init {
            self.instance.handle.signal(self.id, signal, reach);
        } else {
            shutdown::signal_each(&self.members(), signal);
        }
    }

    /// Waits until `wake` at the latest, and serves what is ready. Returns what the caller must see to.
    fn poll(&mut self, wake: Option<Instant>) -> Option<Ready> {
        let inputs_due = self.transfer.inputs_due();
        let guard_due = self.instance.guard.unattended().map(|(due, _)| due);
        let wake = wake.into_iter().chain(inputs_due.iter().map(|it| it.1)).chain(guard_due).min();
        let wait = wake.map(|wake| wake.saturating_duration_since(Instant::now()));
        let watches = self.watches();
        let to_poll = |&(_, fd, flags)| PollFd::from_borrowed_fd(fd, flags);
        let mut fds = Vec::from_iter(watches.iter().map(to_poll));
        let _ = poll(&mut fds, wait.and_then(|wait| Timespec::try_from(wait).ok()).as_ref());

        let mut streams = Vec::from_iter(inputs_due.iter().map(|it| it.0));
        let mut others = Vec::new();
        for ((ready, ..), fd) in watches.iter().zip(&fds).filter(|it| !it.1.revents().is_empty()) {
            match *ready {
                Ready::Stream(ready) => streams.push(ready),
                ready => others.push((ready, fd.revents().contains(PollFlags::IN))),
            }
        }
        self.transfer.serve(&streams);
        if guard_due.is_some_and(|due| due <= Instant::now()) {
            self.instance.guard.attend();
        }
        let mut for_caller = None;
        for (ready, has_input) in others {
            for_caller = self.serve(ready, has_input).or(for_caller);
        }
        for_caller
    }

    fn watches(&self) -> Vec<Watch<'_, Ready>> {
        let streams = self.transfer.watches().into_iter();
        let mut watches =
            Vec::from_iter(streams.map(|(it, fd, flags)| (Ready::Stream(it), fd, flags)));
        watches.extend(self.signals.map(|pipe| (Ready::Signal, pipe.as_fd(), PollFlags::IN)));
        if self.phase == Phase::Draining {
            return watches;
        }
        if let Some(services) = &self.services {
            for (index, (fd, _)) in services.waiting.iter().enumerate().rev() {
                watches.push((Ready::Service(index), fd.as_fd(), PollFlags::IN));
            }
        }
        if let Some((_, Some(fd))) = self.instance.guard.unattended() {
            watches.push((Ready::Project, fd.as_fd(), PollFlags::IN));
        }
        if let Some(terminal) = &self.terminal
            && let Some(keys) = &terminal.keys
        {
            if !keys.is_empty() {
                watches.push((Ready::KeysWritable, keys.to.as_fd(), PollFlags::OUT));
            } else if terminal.is_taking_keys() && !IS_ASKING.load(Relaxed) {
                watches.push((Ready::Keys, terminal.user.as_fd(), PollFlags::IN));
            }
        }
        if self.phase != Phase::CountingOthers {
            watches.push((Ready::Event, self.events.as_fd(), PollFlags::IN));
        }
        watches
    }

    fn serve(&mut self, ready: Ready, has_input: bool) -> Option<Ready> {
        match ready {
            Ready::Event => return Some(ready),
            Ready::Signal => {
                let mut caught = [0];
                self.signals?.read_exact(&mut caught).ok()?;
                return self.forward(caught[0]).then_some(ready);
            }
            Ready::Service(index) if has_input => {
                let _ = self.services.as_mut()?.start(index);
            }
            Ready::Service(index) => drop(self.services.as_mut()?.waiting.remove(index)),
            Ready::Project => self.instance.guard.attend(),
            Ready::Keys if IS_ASKING.load(Relaxed) => {}
            Ready::Keys if self.terminal.as_ref()?.state == Keys::Awaited => self.take_first_key(),
            Ready::Keys => self.terminal.as_mut()?.read_keys(),
            Ready::KeysWritable => self.terminal.as_mut()?.keys.as_mut()?.write_some(),
            Ready::Stream(_) => {}
        }
        None
    }

    fn keep_limits(&mut self) {
        if let Some(limit) = self.transfer.exceeded() {
            self.end_for(limit, Step::Terminate);
        }
        if self.next_sample.is_some_and(|due| due <= Instant::now()) {
            self.sample(0);
            self.review_keys();
        }
        let cpu_us = || self.instance.handle.members(self.pid).iter().map(|it| it.cpu_us).sum();
        match self.schedule.take_step(cpu_us) {
            Some(Step::Terminate) => {
                if self.phase != Phase::Running && self.report.limit.is_none() {
                    self.note_killed();
                }
                self.signal(libc::SIGTERM, Reach::Everything);
                self.signal(libc::SIGCONT, Reach::Everything);
            }
            Some(Step::Kill) => {
                self.note_killed();
                self.signal(libc::SIGKILL, Reach::Everything);
            }
            Some(Step::KillSandbox) => self.instance.handle.kill(),
            None => {}
        }
    }

    /// `departed` processes have just ended, and count as if they had not.
    fn sample(&mut self, departed: u64) {
        if !self.owns_sandbox {
            return;
        }
        let Some(sample) = self.instance.sample(departed) else {
            self.next_sample = None;
            return self.instance.handle.kill();
        };
        self.next_sample = Some(Instant::now() + sample.next);
        if let Some(limit) = sample.exceeded {
            self.end_for(limit, if sample.is_runaway { Step::Kill } else { Step::Terminate });
        }
    }

    fn end_for(&mut self, limit: Limit, step: Step) {
        if self.report.limit.is_none() {
            // What it does while it cleans up after the timeout is not why it ended.
            let has_timed_out = self.schedule.has_begun() && self.has_timed_out();
            self.report.limit = Some(if has_timed_out { Limit::Timeout } else { limit });
        }
        self.schedule.hurry(step);
    }

    fn note_killed(&mut self) {
        let members = self.members();
        if members.len() > self.killed.len() {
            self.killed = members.into_iter().map(|member| member.name).collect();
        }
    }

    /// Delivers what output is left. A reader that has stopped is waited for until the timeout.
    fn drain(&mut self) {
        self.transfer.begin_to_drain();
        let timeout = self.instance.policy.timeout();
        let deadline = timeout.map(|timeout| (self.began + timeout).max(Instant::now() + TO_DIE));
        while !self.transfer.is_drained() {
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                self.report.limit.get_or_insert(Limit::Timeout);
                return;
            }
            if self.poll(deadline).is_some() {
                return;
            }
        }
    }
}
