//! A sandbox's init. Once behind the walls it starts commands, which inherit them, reaps whatever
//! is orphaned, and exits when the supervisor goes. It never allocates.

use super::foundation::Ground;
use super::landlock::Ruleset;
use super::protocol::{At, Failure, MAX_BODY, Order, Ready, Spawn, Stage, Walls};
use super::{command, walls};
use crate::sys::wire::{self, Descriptors, Event, Reach};
use crate::sys::{self, clone, signals};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};
use rustix::process::{self, Pid};
use serde::de::DeserializeOwned;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};

pub const MAX_COMMANDS: usize = 256;
const STACK: usize = 256 << 10;

struct Running {
    id: u64,
    pid: i32,
    events: OwnedFd,
}

struct Init<'a> {
    walls: Walls<'static>,
    owns_every_process: bool,
    control: BorrowedFd<'a>,
    supervisor: BorrowedFd<'a>,
    child_changed: OwnedFd,
    terminal: Option<OwnedFd>,
    memory: &'static mut [u8],
    running: [Option<Running>; MAX_COMMANDS],
    /// Processor time and peak size of the orphans reaped so far.
    orphans: (u64, u64),
}

/// `supervisor` is a pidfd.
pub fn main(ground: &Ground, control: BorrowedFd, supervisor: BorrowedFd) {
    match Init::start(ground, control, supervisor) {
        Ok(mut init) => _ = init.serve(),
        Err(failure) => _ = wire::send(control, &Ready::Err(failure), &[], &[]),
    }
}

/// Waits for a message on `socket`, for as long as `supervisor` lives.
pub fn next_message<T: DeserializeOwned>(
    socket: BorrowedFd,
    supervisor: BorrowedFd,
) -> Result<(T, Descriptors)> {
    let mut fds = [supervisor, socket].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
    if fds[0].revents().is_empty() { wire::receive(socket) } else { Err(Errno::PIPE) }
}

fn receive_walls(
    control: BorrowedFd,
    supervisor: BorrowedFd,
) -> Result<(Walls<'static>, Option<Ruleset>)> {
    let (length, [ruleset, ..]) = next_message(control, supervisor)?;
    let body = clone::pages(length)?;
    wire::receive_body(control, body)?;
    let walls: Walls = postcard::from_bytes(body).map_err(|_| Errno::PROTO)?;
    let with_descriptor = |handled| Ok(Ruleset { fd: ruleset.ok_or(Errno::PROTO)?, handled });
    walls.landlock.map(with_descriptor).transpose().map(|ruleset| (walls, ruleset))
}

impl<'a> Init<'a> {
    fn start(
        ground: &Ground,
        control: BorrowedFd<'a>,
        supervisor: BorrowedFd<'a>,
    ) -> std::result::Result<Self, Failure> {
        let detach = || {
            process::setsid()?;
            rustix::thread::set_name(c"stockade-init")?;
            clone::close_all_but(&mut [control.as_raw_fd(), supervisor.as_raw_fd()])?;
            // Nothing may be given a standard stream's number: the command's streams replace those.
            while rustix::io::fcntl_dupfd_cloexec(supervisor, 0)?.into_raw_fd() < 2 {}
            clone::stop_ignoring_signals();
            Ok((clone::signal_descriptor(libc::SIGCHLD)?, clone::pages(STACK + 2 * MAX_BODY)?))
        };
        let (child_changed, memory) = detach().at(Stage::Process)?;
        let resolver = walls::begin(ground)?;
        let (walls, ruleset) = receive_walls(control, supervisor).at(Stage::Process)?;
        let (held, terminal) = walls::raise(ground, &walls, ruleset.as_ref(), resolver)?;
        let held = [held.listener, held.resolver, held.terminal, held.scratch, held.shared_memory];
        let fds = held.each_ref().map(|fd| fd.as_ref().map(AsFd::as_fd));
        wire::send(control, &Ready::Ok(()), &fds, &[]).at(Stage::Process)?;
        Ok(Self {
            walls,
            owns_every_process: ground.has_namespaces,
            control,
            supervisor,
            child_changed,
            terminal,
            memory,
            running: [const { None }; MAX_COMMANDS],
            orphans: (0, 0),
        })
    }

    fn serve(&mut self) -> Result<()> {
        if self.walls.is_for_one_command {
            self.spawn(None)?;
        } else {
            // Just before exec a child takes signals, and in a session there are others to send them.
            clone::forget_signal_handlers();
        }
        loop {
            let mut fds = [self.supervisor, self.child_changed.as_fd(), self.control]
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
            Order::Spawn(spawn) => return self.spawn(Some((spawn, fds))),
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

    fn signal(&self, command: &Running, signal: i32, reach: Reach) {
        let target = match reach {
            Reach::Everything if self.walls.is_for_one_command && self.owns_every_process => -1,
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

    /// With no `order`, the new process waits for its own, so that a warm run does not pay for a fork.
    fn spawn(&mut self, order: Option<(Spawn, Descriptors)>) -> Result<()> {
        let (control, supervisor) = (self.control, self.supervisor);
        let (stack, room) = self.memory.split_at_mut(STACK);
        let complete = |order: Option<_>, room: &mut [u8]| {
            let (spawn, fds): (Spawn, Descriptors) = match order {
                Some(order) => order,
                None => {
                    // The page is faulted in now, and not once the caller is waiting.
                    room[0] = 0;
                    let (Order::Spawn(spawn), fds) = next_message(control, supervisor)? else {
                        return Err(Errno::PROTO);
                    };
                    (spawn, fds)
                }
            };
            wire::receive_body(control, room.get_mut(..spawn.body_length).ok_or(Errno::TOOBIG)?)?;
            Ok((spawn, fds))
        };
        let mut order = order.map(|order| complete(Some(order), room));
        let (terminal, mut event) = (self.terminal.as_ref().map(AsFd::as_fd), Event::Started);
        let start = || {
            if let Ok((spawn, [_, streams @ .., _])) =
                order.get_or_insert_with(|| complete(None, room))
            {
                let (body, table) = room.split_at_mut(spawn.body_length);
                event = command::exec(&self.walls, spawn, body, table, streams, terminal);
            }
        };
        let slot = self.running.iter_mut().find(|slot| slot.is_none());
        let started =
            slot.ok_or(Errno::AGAIN).and_then(|slot| Ok((clone::vfork(stack, start)?, slot)));
        let (spawn, [events, ..]) = match (order, &started) {
            (Some(order), _) => order?,
            (None, Err(_)) => complete(None, room)?,
            // It was killed as it waited.
            (None, Ok(_)) => return Err(Errno::CHILD),
        };
        let events = events.ok_or(Errno::PROTO)?;
        if let Err(errno) = started {
            event = Event::Failed { at_exec: false, errno: errno.raw_os_error() };
        }
        let _ = wire::send(&events, &event, &[], &[]);
        if let (Ok((pid, slot)), Event::Started) = (started, event) {
            *slot = Some(Running { id: spawn.id, pid, events });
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
        if self.walls.is_for_one_command {
            self.count(child);
            if self.owns_every_process && signals::kill(-1, libc::SIGKILL).is_ok() {
                while let Ok(Some(orphan)) = sys::wait(-1, libc::__WALL) {
                    self.count(orphan);
                    left += 1;
                }
            }
            used = self.orphans;
        }
        let ended = Event::Ended { status: child.status, cpu_us: used.0, max_rss_kb: used.1, left };
        let _ = wire::send(&command.events, &ended, &[], &[]);
        if self.walls.is_for_one_command && self.owns_every_process {
            clone::exit(0);
        }
    }
}
