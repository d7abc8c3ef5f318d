//! A sandbox's init. Once behind the walls it starts commands, which inherit them, reaps whatever
//! is orphaned, and exits when the supervisor goes. It never allocates.

use super::blueprint::Blueprint;
use super::protocol::{At, Failure, MAX_BODY, Order, Ready, Spawn, Stage};
use super::{command, walls};
use crate::sys::wire::{self, Descriptors, Event, Reach};
use crate::sys::{self, clone, signals};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};
use rustix::process::{self, Pid};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};

pub const MAX_COMMANDS: usize = 256;
const STACK: usize = 256 << 10;

struct Running {
    id: u64,
    pid: i32,
    events: OwnedFd,
    is_last: bool,
}

struct Init<'a> {
    blueprint: &'a Blueprint,
    control: BorrowedFd<'a>,
    child_changed: OwnedFd,
    terminal: Option<OwnedFd>,
    memory: &'static mut [u8],
    running: [Option<Running>; MAX_COMMANDS],
    /// Processor time and peak size of the orphans reaped so far.
    orphans: (u64, u64),
    has_forgotten_handlers: bool,
}

/// `supervisor` is a pidfd. Unlike a parent-death signal, it does not follow one thread.
pub fn main(blueprint: &Blueprint, control: BorrowedFd, supervisor: BorrowedFd) {
    match Init::start(blueprint, control, supervisor) {
        Ok(mut init) => _ = init.serve(supervisor),
        Err(failure) => _ = wire::send(control, &Ready::Err(failure), &[], &[]),
    }
}

impl<'a> Init<'a> {
    fn start(
        blueprint: &'a Blueprint,
        control: BorrowedFd<'a>,
        supervisor: BorrowedFd,
    ) -> std::result::Result<Self, Failure> {
        let detach = || {
            process::setsid()?;
            let ruleset = blueprint.ruleset.as_ref().map_or(-1, |ruleset| ruleset.fd.as_raw_fd());
            clone::close_all_but(&mut [control.as_raw_fd(), supervisor.as_raw_fd(), ruleset])?;
            // Nothing may be given a standard stream's number: the command's streams replace those.
            while rustix::io::fcntl_dupfd_cloexec(supervisor, 0)?.into_raw_fd() < 2 {}
            clone::stop_ignoring_signals();
            Ok((clone::signal_descriptor(libc::SIGCHLD)?, clone::pages(STACK + 2 * MAX_BODY)?))
        };
        let (child_changed, memory) = detach().at(Stage::Process)?;
        let (held, terminal) = walls::raise(blueprint, &mut memory[..STACK])?;
        let held = [held.listener, held.resolver, held.terminal, held.scratch, held.shared_memory];
        let fds = held.each_ref().map(|fd| fd.as_ref().map(AsFd::as_fd));
        wire::send(control, &Ready::Ok(()), &fds, &[]).at(Stage::Process)?;
        let running = [const { None }; MAX_COMMANDS];
        Ok(Self {
            blueprint,
            control,
            child_changed,
            terminal,
            memory,
            running,
            orphans: (0, 0),
            has_forgotten_handlers: false,
        })
    }

    fn serve(&mut self, supervisor: BorrowedFd) -> Result<()> {
        loop {
            let mut fds = [supervisor, self.child_changed.as_fd(), self.control]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            let [orphaned, child_changed, has_order] = fds.map(|fd| !fd.revents().is_empty());
            if orphaned {
                return Ok(());
            }
            if child_changed {
                rustix::io::read(
                    &self.child_changed,
                    &mut [0; size_of::<libc::signalfd_siginfo>()],
                )?;
                self.reap();
            }
            if has_order {
                let (order, fds) = wire::receive(self.control)?;
                self.obey(order, fds)?;
            }
        }
    }

    fn obey(&mut self, order: Order, fds: Descriptors) -> Result<()> {
        let find = |id| self.running.iter().flatten().find(|it| it.id == id);
        match order {
            Order::Spawn(spawn) => return self.spawn(&spawn, fds),
            Order::Signal { id, signal, reach } => {
                find(id).into_iter().for_each(|it| self.signal(it, signal, reach))
            }
            Order::Resume { id, has_terminal } => {
                let Some(command) = find(id) else { return Ok(()) };
                let leader = Pid::from_raw(command.pid)
                    .filter(|_| has_terminal)
                    .unwrap_or_else(process::getpid);
                if let Some(terminal) = &self.terminal {
                    let _ = rustix::termios::tcsetpgrp(terminal, leader);
                }
                self.signal(command, libc::SIGCONT, Reach::Group);
            }
            Order::Socket { family, kind, protocol } => {
                let (family, kind) = (AddressFamily::from_raw(family), SocketType::from_raw(kind));
                let protocol = NonZeroU32::new(protocol).map(Protocol::from_raw);
                let made =
                    rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, protocol).ok();
                if let Some(reply) = &fds[0] {
                    let _ = wire::send(reply, &(), &[made.as_ref().map(AsFd::as_fd)], &[]);
                }
            }
        }
        Ok(())
    }

    fn owns_every_process(&self) -> bool {
        self.blueprint.plan.root.is_some()
    }

    fn signal(&self, command: &Running, signal: i32, reach: Reach) {
        let target = match reach {
            Reach::Everything if command.is_last && self.owns_every_process() => -1,
            Reach::Everything | Reach::Group => -command.pid,
            Reach::Command => command.pid,
        };
        // The command may have moved to another group.
        let has_left = || {
            process::getpgid(Pid::from_raw(command.pid))
                .is_ok_and(|it| it.as_raw_pid() != command.pid)
        };
        let _ = signals::kill(target, signal);
        if target == -command.pid && has_left() {
            let _ = signals::kill(command.pid, signal);
        }
    }

    fn spawn(
        &mut self,
        spawn: &Spawn,
        [events, input, output, errors, _]: Descriptors,
    ) -> Result<()> {
        let (stack, rest) = self.memory.split_at_mut(STACK);
        let (body, table) = rest.split_at_mut_checked(spawn.body_length).ok_or(Errno::TOOBIG)?;
        wire::receive_body(self.control, body)?;
        let events = events.ok_or(Errno::PROTO)?;
        // Just before exec a child takes signals, and in a session there are others to send them.
        if !spawn.is_last && !std::mem::replace(&mut self.has_forgotten_handlers, true) {
            clone::forget_signal_handlers();
        }
        let (streams, terminal) =
            ([input, output, errors], self.terminal.as_ref().map(AsFd::as_fd));
        let slot = self.running.iter_mut().find(|slot| slot.is_none());
        let mut event = Event::Started;
        let start =
            || event = command::exec(self.blueprint, spawn, body, table, &streams, terminal);
        let started =
            slot.ok_or(Errno::AGAIN).and_then(|slot| Ok((clone::vfork(stack, start)?, slot)));
        if let Err(errno) = started {
            event = Event::Failed { at_exec: false, errno: errno.raw_os_error() };
        }
        let _ = wire::send(&events, &event, &[], &[]);
        if let (Ok((pid, slot)), Event::Started) = (started, event) {
            *slot = Some(Running { id: spawn.id, pid, events, is_last: spawn.is_last });
        }
        Ok(())
    }

    fn reap(&mut self) {
        while let Ok(Some(child)) = sys::wait(-1, libc::WNOHANG | libc::WUNTRACED | libc::__WALL) {
            let slot = self
                .running
                .iter_mut()
                .find(|slot| slot.as_ref().is_some_and(|it| it.pid == child.pid));
            if libc::WIFSTOPPED(child.status) {
                if let Some(Some(command)) = slot {
                    let _ = wire::send(
                        &command.events,
                        &Event::Stopped { signal: libc::WSTOPSIG(child.status) },
                        &[],
                        &[],
                    );
                }
            } else if let Some(command) = slot.and_then(Option::take) {
                self.conclude(&command, child);
            } else {
                self.count(child);
            }
        }
    }

    fn count(&mut self, child: sys::Waited) {
        self.orphans = (self.orphans.0 + child.cpu_us, self.orphans.1.max(child.max_rss_kb));
    }

    fn conclude(&mut self, command: &Running, child: sys::Waited) {
        let (mut left, mut used) = (0, (child.cpu_us, child.max_rss_kb));
        if command.is_last {
            self.count(child);
            if self.owns_every_process() && signals::kill(-1, libc::SIGKILL).is_ok() {
                while let Ok(Some(orphan)) = sys::wait(-1, libc::__WALL) {
                    self.count(orphan);
                    left += 1;
                }
            }
            used = self.orphans;
        }
        let ended = Event::Ended { status: child.status, cpu_us: used.0, max_rss_kb: used.1, left };
        let _ = wire::send(&command.events, &ended, &[], &[]);
        if command.is_last && self.owns_every_process() {
            clone::exit(0);
        }
    }
}
