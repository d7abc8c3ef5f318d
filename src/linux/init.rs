//! A sandbox's init. Once behind the walls it starts commands, which inherit them, reaps whatever
//! is orphaned, and exits when the supervisor goes. It never allocates.

use super::foundation::Ground;
use super::inbox::{next_order, receive_walls};
use super::protocol::{At, Failure, MAX_BODY, Order, Ready, Spawn, Stage, Walls};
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
}

struct Init<'a> {
    walls: Walls<'static>,
    owns_every_process: bool,
    control: BorrowedFd<'a>,
    supervisor: BorrowedFd<'a>,
    child_changed: OwnedFd,
    terminal: Option<OwnedFd>,
    /// For a new command's process.
    stack: &'static mut [u8],
    /// For the body of its order, and the pointers into that.
    room: &'static mut [u8],
    running: [Option<Running>; MAX_COMMANDS],
    /// Processor time and peak size of the orphans reaped so far.
    orphans: (u64, u64),
}

/// `supervisor` is a pidfd.
pub fn main(ground: &Ground, control: BorrowedFd, supervisor: BorrowedFd) {
    match Init::start(ground, control, supervisor) {
        Ok(mut init) => {
            let _ = init.serve();
            // The kernel would do this too, but only after init had let go of its program, which
            // can be opened for writing once nothing runs it.
            init.kill_the_rest();
        }
        Err(failure) => _ = wire::send(control, &Ready::Err(failure), &[], &[]),
    }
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
        let (stack, room) = memory.split_at_mut(STACK);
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
            stack,
            room,
            running: [const { None }; MAX_COMMANDS],
            orphans: (0, 0),
        })
    }

    fn serve(&mut self) -> Result<()> {
        let is_session = !self.walls.is_for_one_command;
        // Just before exec a child takes signals, which a terminal or a session's others can send.
        (is_session || self.walls.has_terminal).then(clone::forget_signal_handlers);
        // A process that stands by has init's memory, which would count towards a session's limit.
        let keeps_standing_by = is_session && !self.walls.measures_memory;
        let mut should_stand_by = keeps_standing_by || !is_session;
        loop {
            if std::mem::take(&mut should_stand_by) {
                self.stand_by()?;
            }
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
                let is_alone = self.reap();
                should_stand_by = is_alone && keeps_standing_by;
            }
            if has_order && !should_stand_by {
                let order = next_order(self.control, self.supervisor, self.room)?;
                self.obey(order)?;
            }
        }
    }

    /// Makes the next command's process now, so that the command does not pay for a fork. That
    /// process takes the next order, and init does nothing meanwhile, so nothing else may be running.
    fn stand_by(&mut self) -> Result<()> {
        let (mut taken, mut event) = (None, Event::Started);
        let forked = clone::vfork(self.stack, || {
            // If it is killed now, it may have read half of an order.
            taken = Some(Err(Errno::CHILD));
            // The page is faulted in now, and not once a caller is waiting.
            self.room[0] = 0;
            let order = next_order(self.control, self.supervisor, self.room);
            if let Ok((Order::Spawn(spawn), fds)) = taken.insert(order) {
                event = command::exec(&self.walls, spawn, self.room, fds, self.terminal.as_ref());
            }
        });
        match taken.transpose()? {
            Some((Order::Spawn(spawn), fds)) => self.note_start(&spawn, fds, forked, event),
            Some(order) => self.obey(order),
            None => Ok(()),
        }
    }

    fn obey(&mut self, (order, fds): (Order, Descriptors)) -> Result<()> {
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

    fn spawn(&mut self, spawn: &Spawn, fds: Descriptors) -> Result<()> {
        let (mut event, terminal) = (Event::Started, self.terminal.as_ref());
        let start = || event = command::exec(&self.walls, spawn, self.room, &fds, terminal);
        let has_place = self.running.iter().any(Option::is_none);
        let forked = if has_place { clone::vfork(self.stack, start) } else { Err(Errno::AGAIN) };
        self.note_start(spawn, fds, forked, event)
    }

    /// `event` is what the command's process, if there was one, left when it returned or called exec.
    fn note_start(
        &mut self,
        spawn: &Spawn,
        [events, ..]: Descriptors,
        forked: Result<i32>,
        event: Event,
    ) -> Result<()> {
        let events = events.ok_or(Errno::PROTO)?;
        let failed = |errno: Errno| Event::Failed { at_exec: false, errno: errno.raw_os_error() };
        let _ = wire::send(&events, &forked.map_or_else(failed, |_| event), &[], &[]);
        let slot = self.running.iter_mut().find(|slot| slot.is_none());
        if let (Ok(pid), Event::Started, Some(slot)) = (forked, event, slot) {
            *slot = Some(Running { id: spawn.id, pid, events });
        }
        Ok(())
    }

    /// Returns whether init has no child left.
    fn reap(&mut self) -> bool {
        loop {
            let child = match sys::wait(-1, libc::WNOHANG | libc::WUNTRACED | libc::__WALL) {
                Ok(Some(child)) => child,
                last => return matches!(last, Err(Errno::CHILD)),
            };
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

    /// Returns how many processes there were. Without a PID namespace this is the warden's job.
    fn kill_the_rest(&mut self) -> u64 {
        let mut killed = 0;
        if self.owns_every_process && signals::kill(-1, libc::SIGKILL).is_ok() {
            while let Ok(Some(orphan)) = sys::wait(-1, libc::__WALL) {
                self.count(orphan);
                killed += 1;
            }
        }
        killed
    }

    fn conclude(&mut self, command: &Running, child: sys::Waited) {
        let (mut left, mut used) = (0, (child.cpu_us, child.max_rss_kb));
        if self.walls.is_for_one_command {
            self.count(child);
            left = self.kill_the_rest();
            used = self.orphans;
        }
        let ended = Event::Ended { status: child.status, cpu_us: used.0, max_rss_kb: used.1, left };
        let _ = wire::send(&command.events, &ended, &[], &[]);
        if self.walls.is_for_one_command && self.owns_every_process {
            clone::exit(0);
        }
    }
}
