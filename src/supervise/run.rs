//! One command, from its start to its report.

use super::job_control::FORWARDED;
use super::output::Relay;
use super::{Instance, Services, Terminal, Wiring};
use crate::error::{Context, ErrorKind, Result};
use crate::plan::Job;
use crate::policy::Program;
use crate::profile::{Guarantee, Limit};
use crate::report::{ProgramRecord, Report, Status, Usage};
use crate::sys::signals;
use crate::sys::wire::{self, Event, Reach};
use crate::text::quoted;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Between SIGTERM and SIGKILL, at a timeout.
const GRACE: Duration = Duration::from_secs(2);
/// How long init is given to kill everything before it is killed itself.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// However short its timeout, a command is given this long to start.
const TO_START: Duration = Duration::from_secs(10);

/// Set while stockade has a question on the terminal, whose answer is not for the command.
pub static IS_ASKING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
enum Ready {
    Event,
    Signal,
    Service(usize),
    Capture(usize),
    Relay(usize),
    Feed,
    Keys,
    RoomForKeys,
}

/// What is done when the deadline comes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Escalation {
    Terminate,
    Kill,
    KillSandbox,
}

pub struct Ended {
    pub report: Report,
    pub outputs: [Vec<u8>; 2],
    pub remains: Remains,
}

/// Descriptors that can be closed once the caller has its answer.
pub struct Remains {
    _services: Option<Services>,
    _events: UnixStream,
}

pub struct Run {
    pub instance: Instance,
    pub id: u64,
    /// Present if the sandbox is this command's alone, and ends with it.
    services: Option<Services>,
    events: UnixStream,
    wiring: Wiring,
    relays: Vec<Relay>,
    pub(super) terminal: Option<Terminal>,
    pub(super) signals: Option<&'static PipeReader>,
    pub(super) was_asked_to_stop: bool,
    began: Instant,
    deadline: Option<(Instant, Escalation)>,
    next_look: Option<Instant>,
    report: Report,
}

impl Run {
    pub fn catch_signals() -> Result<&'static PipeReader> {
        signals::catch(&FORWARDED).or_refuse(ErrorKind::Setup, "cannot catch signals")
    }

    /// Waits for `job`, which has been given to `instance`, to start.
    pub fn start(
        instance: Instance,
        services: Option<Services>,
        (job, events): (Job, UnixStream),
        mut wiring: Wiring,
        mut terminal: Option<Terminal>,
        signals: Option<&'static PipeReader>,
    ) -> Result<Self> {
        let (id, program) = ({ job.id }, { job }.program);
        let began = Instant::now();
        terminal.iter_mut().for_each(|terminal| _ = terminal.claim());
        let budget = &wiring.budget;
        let relays = wiring
            .relays
            .drain(..)
            .map(|(source, sink)| Relay::start(source, sink, budget.clone()));
        let relays =
            relays.collect::<io::Result<_>>().or_refuse(ErrorKind::Setup, "cannot relay output");
        let relays = match (relays, await_start(&instance, &program, &events)) {
            (Ok(relays), Ok(())) => relays,
            (Err(error), _) | (_, Err(error)) => {
                instance.enclosure.signal(id, libc::SIGKILL, Reach::Everything);
                services.into_iter().for_each(|services| instance.close(services));
                return Err(error);
            }
        };
        let policy = &instance.policy;
        let timeout = policy.limit(Limit::Timeout).map(Duration::from_millis);
        Ok(Self {
            deadline: timeout.map(|timeout| (began + timeout, Escalation::Terminate)),
            next_look: services.as_ref().map(|_| began + instance.enclosure.first_look(policy)),
            report: Report { program: ProgramRecord::from(&program), ..instance.blank_report() },
            was_asked_to_stop: false,
            instance,
            id,
            services,
            events,
            wiring,
            relays,
            terminal,
            signals,
            began,
        })
    }

    pub(super) fn signal(&self, signal: i32, reach: Reach) {
        self.instance.enclosure.signal(self.id, signal, reach);
    }

    /// Supervises the command until it has ended and its output has been delivered.
    pub fn wait(mut self) -> Ended {
        let last = loop {
            let wake =
                [self.deadline.map(|(when, _)| when), self.next_look].into_iter().flatten().min();
            match self.poll(wake, true) {
                Some(Ready::Event) => match wire::receive(&self.events) {
                    Ok((Event::Stopped { signal }, _)) => self.follow_stop(signal),
                    last => break last.ok().map(|(event, _)| event),
                },
                _ => self.keep_limits(),
            }
        };
        // Without a last word from init, the sandbox has been killed.
        let (status, cpu_us, max_rss_kb, left) = match last {
            Some(Event::Ended { status, cpu_us, max_rss_kb, left }) => {
                (status, cpu_us, max_rss_kb, left)
            }
            _ => (libc::SIGKILL, 0, 0, 0),
        };
        let wall_ms = self.began.elapsed().as_micros() as f64 / 1000.0;
        self.report.usage = Usage { wall_ms, cpu_ms: cpu_us as f64 / 1000.0, max_rss_kb };
        if let Some(services) = &self.services {
            let Instance { enclosure, policy, .. } = &self.instance;
            self.report.limit = self.report.limit.or_else(|| enclosure.last_look(policy, left));
            // An init that has emptied its sandbox is waited for when the enclosure is dropped.
            let has_emptied = last.is_some() && enclosure.ends_with_last_command();
            // A published port must be free again by the time that the caller hears of the end.
            if !has_emptied || services.are_running() || !policy.network.publish.is_empty() {
                self.services.take().into_iter().for_each(|it| self.instance.close(it));
            }
        }
        let outputs = self.drain();
        let report = self.conclude(status);
        Ended {
            report,
            outputs,
            remains: Remains { _services: self.services, _events: self.events },
        }
    }

    /// Waits until `wake` at the latest, and serves what is ready. Returns what the caller must see to.
    fn poll(&mut self, wake: Option<Instant>, is_running: bool) -> Option<Ready> {
        let mut watched = Vec::with_capacity(8);
        watched.extend(
            self.relays
                .iter()
                .enumerate()
                .rev()
                .map(|(at, it)| (Ready::Relay(at), it.done.as_fd())),
        );
        watched.extend(self.signals.map(|pipe| (Ready::Signal, pipe.as_fd())));
        if is_running {
            let waiting = self.services.iter().flat_map(|it| it.waiting.iter().enumerate().rev());
            watched.extend(waiting.map(|(at, (fd, _))| (Ready::Service(at), fd.as_fd())));
            let captures = self.wiring.captures.iter().enumerate();
            watched.extend(captures.filter_map(|(at, it)| {
                Some((Ready::Capture(at), it.as_ref()?.source.as_ref()?.as_fd()))
            }));
            watched.extend(self.wiring.feed.as_ref().map(|feed| (Ready::Feed, feed.to.as_fd())));
            watched.extend(self.terminal.as_ref().and_then(|terminal| {
                match terminal.keys.as_ref()? {
                    keys if !keys.is_empty() => Some((Ready::RoomForKeys, keys.to.as_fd())),
                    _ => (terminal.is_taking_keys() && !IS_ASKING.load(Relaxed))
                        .then(|| (Ready::Keys, terminal.user.as_fd())),
                }
            }));
            watched.push((Ready::Event, self.events.as_fd()));
        }
        let wanted = |ready| {
            if matches!(ready, Ready::Feed | Ready::RoomForKeys) {
                PollFlags::OUT
            } else {
                PollFlags::IN
            }
        };
        let mut fds: Vec<_> = watched
            .iter()
            .map(|&(ready, fd)| PollFd::from_borrowed_fd(fd, wanted(ready)))
            .collect();
        let timeout = wake.and_then(|wake| {
            Timespec::try_from(wake.saturating_duration_since(Instant::now())).ok()
        });
        let _ = poll(&mut fds, timeout.as_ref());
        let ready = watched.iter().zip(&fds).filter(|(_, fd)| !fd.revents().is_empty());
        let ready: Vec<_> =
            ready.map(|(&(ready, _), fd)| (ready, fd.revents().contains(PollFlags::IN))).collect();
        ready
            .into_iter()
            .filter_map(|(ready, has_input)| self.serve(ready, has_input, is_running))
            .last()
    }

    fn serve(&mut self, ready: Ready, has_input: bool, is_running: bool) -> Option<Ready> {
        match ready {
            Ready::Event => return Some(ready),
            Ready::Signal => {
                let mut caught = [0];
                self.signals?.read_exact(&mut caught).ok()?;
                let is_fatal = ![libc::SIGWINCH, libc::SIGCONT, libc::SIGTSTP]
                    .contains(&i32::from(caught[0] & 0x7f));
                is_running.then(|| self.forward(caught[0]));
                return is_fatal.then_some(ready);
            }
            Ready::Service(index) if has_input => _ = self.services.as_mut()?.start(index),
            Ready::Service(index) => _ = self.services.as_mut()?.waiting.remove(index),
            Ready::Capture(index) => {
                _ = self.wiring.captures[index].as_mut()?.read_some(&self.wiring.budget)
            }
            Ready::Relay(index) => {
                let failure = self.relays.remove(index).failure()?;
                self.report.notes.push(format!("output was lost: {failure}"));
                self.report.lost_output = true;
            }
            Ready::Feed => {
                self.wiring.feed.as_mut()?.write_some();
                self.wiring.feed.take_if(|feed| feed.is_empty());
            }
            Ready::Keys if IS_ASKING.load(Relaxed) => {}
            Ready::Keys => self.terminal.as_mut()?.read_keys(),
            Ready::RoomForKeys => self.terminal.as_mut()?.keys.as_mut()?.write_some(),
        }
        None
    }

    fn keep_limits(&mut self) {
        let now = Instant::now();
        let mut passed = self.wiring.budget.is_passed().then_some(Limit::Output);
        if self.next_look.is_some_and(|when| when <= now) {
            let look = self.instance.enclosure.look(&self.instance.policy);
            self.next_look = look.ok().map(|interval| Instant::now() + interval);
            passed = passed.or(look.err());
            if !self.instance.is_intact() {
                self.instance.enclosure.kill();
            }
        }
        if passed.is_some() && self.deadline.is_none_or(|(_, next)| next != Escalation::KillSandbox)
        {
            self.report.limit = self.report.limit.or(passed);
            self.deadline = Some((now, Escalation::Kill));
        }
        match self.deadline.filter(|(when, _)| *when <= now).map(|(_, escalation)| escalation) {
            Some(Escalation::Terminate) => {
                self.report.limit = Some(Limit::Timeout);
                self.signal(libc::SIGTERM, Reach::Everything);
                self.signal(libc::SIGCONT, Reach::Everything);
                self.deadline = Some((now + GRACE, Escalation::Kill));
            }
            Some(Escalation::Kill) => {
                self.signal(libc::SIGKILL, Reach::Everything);
                self.deadline = Some((now + LAST_WAIT, Escalation::KillSandbox));
            }
            Some(Escalation::KillSandbox) => {
                self.instance.enclosure.kill();
                self.deadline = Some((now + LAST_WAIT, Escalation::KillSandbox));
            }
            None => {}
        }
    }

    /// Delivers what output is left. A reader that has stopped is waited for until the deadline.
    fn drain(&mut self) -> [Vec<u8>; 2] {
        self.relays.iter_mut().for_each(|relay| relay.stop = None);
        let timeout = self.instance.policy.limit(Limit::Timeout).map(Duration::from_millis);
        let deadline =
            timeout.map(|timeout| (self.began + timeout).max(Instant::now() + LAST_WAIT));
        while !self.relays.is_empty() {
            let is_late = deadline.is_some_and(|deadline| deadline <= Instant::now());
            if is_late || self.poll(deadline, false).is_some() {
                self.report.limit = self.report.limit.or(is_late.then_some(Limit::Timeout));
                self.report.notes.push("output was lost: its reader had stopped".into());
                self.report.lost_output = true;
                break;
            }
        }
        self.terminal = None;
        let budget = &self.wiring.budget;
        self.wiring
            .captures
            .each_mut()
            .map(|it| it.take().map(|it| it.finish(budget)).unwrap_or_default())
    }

    fn conclude(&mut self, status: i32) -> Report {
        self.instance.is_intact();
        let (mut report, Instance { policy, gateway, journal, passed, uncovered, .. }) =
            (std::mem::take(&mut self.report), &self.instance);
        if let Some(path) = uncovered.get() {
            report.enforced.retain(|&guarantee| guarantee != Guarantee::Protect);
            report.notes.push(format!(
                "the host replaced {}, which uncovered it, so the sandbox was ended",
                quoted(path)
            ));
        }
        report.exit_code = libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status) as u8);
        report.signal = libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status));
        let failed = report.exit_code != Some(0);
        // A shell passes on its child's signal as an exit code.
        let cause = report.signal.or(report.exit_code.map(|code| i32::from(code) - 128));
        let signs = [
            (Limit::Output, self.wiring.budget.is_passed()),
            (Limit::FileSize, cause == Some(libc::SIGXFSZ)),
            (
                Limit::Cpu,
                Some(report.usage.cpu_ms as u64) > policy.limit(Limit::Cpu)
                    || cause == Some(libc::SIGXCPU),
            ),
            (Limit::Connections, failed && gateway.was_capped()),
        ];
        let shown =
            signs.into_iter().find(|&(limit, is_shown)| is_shown && policy.limit(limit).is_some());
        report.limit = report.limit.or(passed.get().copied()).or(shown.map(|(limit, _)| limit));
        report.status = match (report.limit, report.signal) {
            (Some(_), _) => Status::Limit,
            (_, Some(_)) => Status::Signaled,
            _ => Status::Exited,
        };
        let (denials, notes) = journal.take(failed);
        report.notes.extend(notes);
        Report { denials, connections: gateway.take_totals(), ..report }
    }
}

fn await_start(instance: &Instance, program: &Program, events: &UnixStream) -> Result<()> {
    let error = io::Error::from_raw_os_error;
    let timeout = instance.policy.limit(Limit::Timeout).map(Duration::from_millis);
    if let Some(timeout) = timeout {
        events
            .set_read_timeout(Some(timeout.max(TO_START)))
            .or_refuse(ErrorKind::Setup, "cannot start the command")?;
    }
    match wire::receive(events) {
        Ok((Event::Started, _)) => Ok(()),
        Ok((Event::Failed { at_exec: true, errno }, _)) => {
            Err(instance.policy.exec_failure(program, error(errno)))
        }
        Ok((Event::Failed { errno, .. }, _)) => {
            Err(error(errno)).or_refuse(ErrorKind::Setup, "cannot start the command")
        }
        Err(Errno::AGAIN) => {
            // Init takes no order until the command has started.
            instance.enclosure.kill();
            Err(ErrorKind::Setup.because("the command had not started by its timeout"))
        }
        _ => Err(ErrorKind::Setup.because("the sandbox ended before the command started")),
    }
}
