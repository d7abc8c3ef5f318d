//! A sandbox's init. Once behind the walls it starts commands, which inherit them, reaps whatever
//! is orphaned, and exits when the supervisor goes. It never allocates.

use super::foundation::Ground;
use super::inbox::{Received, next_order, receive_walls};
use super::protocol::{At, Failure, MAX_BODY, Order, Ready, Spawn, Stage, Walls};
use super::{command, pause, walls};
use crate::sys::wire::{self, Descriptors, Event, Others, Reach};
use crate::sys::{self, Rusage, clone, signals};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};
use rustix::process::{self, Pid};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::time::Instant;

pub const MAX_COMMANDS: usize = 256;
const STACK: usize = 256 << 10;

struct Running {
    id: u64,
    pid: i32,
    began: Instant,
    events: OwnedFd,
}

struct Init<'a> {
    walls: Walls<'static>,
    has_pid_namespace: bool,
    control: BorrowedFd<'a>,
    supervisor: BorrowedFd<'a>,
    /// The supervisor's `stat` file, if it is init's job to stop the sandbox when that stops.
    supervisor_stat: Option<OwnedFd>,
    child_changed: OwnedFd,
    terminal: Option<OwnedFd>,
    /// For a new command's process.
    stack: &'static mut [u8],
    /// For the body of its order, and the pointers into that.
    room: &'static mut [u8],
    running: [Option<Running>; MAX_COMMANDS],
    has_children: bool,
    /// The supervisor has stopped every process, and will say when they go on.
    is_paused: bool,
    /// Where to say that the last process has gone, once the sandbox's one command has ended.
    last_events: Option<OwnedFd>,
    /// Of every process that has been reaped.
    reaped: Rusage,
}

/// `supervisor` is a pidfd.
pub fn main(ground: &Ground, control: BorrowedFd, supervisor: BorrowedFd) {
    match Init::start(ground, control, supervisor) {
        Ok(mut init) => {
            let _ = init.serve();
            // The kernel would do this too, but only after init had let go of its program, which
            // can be opened for writing once nothing runs it.
            if init.has_pid_namespace && signals::kill(-1, libc::SIGKILL).is_ok() {
                while let Ok(Some(_)) = sys::wait(-1, libc::__WALL) {}
            }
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
        let mut handles = walls::begin(ground)?;
        let Received { walls, ruleset, supervisor_stat } =
            receive_walls(control, supervisor).at(Stage::Process)?;
        let terminal = walls::raise(ground, &walls, ruleset.as_ref(), &mut handles)?;
        let handles = handles.into_descriptors();
        let fds = handles.each_ref().map(|fd| fd.as_ref().map(AsFd::as_fd));
        wire::send(control, &Ready::Ok(()), &fds, &[]).at(Stage::Process)?;
        Ok(Self {
            walls,
            has_pid_namespace: ground.has_namespaces,
            control,
            supervisor,
            supervisor_stat: supervisor_stat.filter(|_| ground.has_namespaces),
            child_changed,
            terminal,
            stack,
            room,
            running: [const { None }; MAX_COMMANDS],
            has_children: false,
            is_paused: false,
            last_events: None,
            reaped: Rusage::default(),
        })
    }

    fn serve(&mut self) -> Result<()> {
        // Just before exec a child takes signals, which a terminal or a session's others can send.
        if !self.walls.is_for_one_command || self.walls.has_terminal {
            clone::forget_signal_handlers();
        }
        if self.walls.is_for_one_command {
            self.prefork()?;
        }
        loop {
            let is_watching =
                self.has_children && !self.is_paused && self.supervisor_stat.is_some();
            let mut fds = [self.supervisor, self.child_changed.as_fd(), self.control]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut fds, is_watching.then_some(&pause::INTERVAL)))?;
            let [is_orphaned, child_changed, has_order] = fds.map(|fd| !fd.revents().is_empty());
            if is_orphaned {
                return Ok(());
            }
            if child_changed {
                let mut info = [0; size_of::<libc::signalfd_siginfo>()];
                rustix::io::read(&self.child_changed, &mut info)?;
                self.reap();
            }
            if has_order {
                let order = next_order(self.control, self.supervisor, self.room)?;
                self.obey(order)?;
            } else if is_watching && self.has_children {
                self.follow_stop();
            }
        }
    }

    /// Nothing is reaped meanwhile, so the supervisor never hears that the command was stopped.
    fn follow_stop(&self) {
        if let Some(stat) = self.supervisor_stat.as_ref().filter(|it| pause::is_stopped(it.as_fd()))
        {
            let _ = signals::kill(-1, libc::SIGSTOP);
            pause::wait_while_stopped(stat.as_fd(), self.supervisor);
            let _ = signals::kill(-1, libc::SIGCONT);
        }
    }

    /// Makes the one command's process now, so that the command does not pay for a fork. That
    /// process takes the next order, and init does nothing meanwhile.
    fn prefork(&mut self) -> Result<()> {
        let (mut taken, mut began, mut failure) = (None, Instant::now(), None);
        let forked = clone::vfork(self.stack, || {
            // If it is killed now, it may have read half of an order.
            taken = Some(Err(Errno::CHILD));
            // The page is faulted in now, and not once a caller is waiting.
            self.room[0] = 0;
            let order = next_order(self.control, self.supervisor, self.room);
            if let Ok((Order::Spawn(spawn), fds)) = taken.insert(order) {
                began = Instant::now();
                failure =
                    Some(command::exec(&self.walls, spawn, self.room, fds, self.terminal.as_ref()));
            }
        });
        match taken.transpose()? {
            Some((Order::Spawn(spawn), fds)) => {
                self.note_start(&spawn, fds, began, forked, failure)
            }
            Some(order) => self.obey(order),
            None => Ok(()),
        }
    }

    fn obey(&mut self, (order, fds): (Order, Descriptors)) -> Result<()> {
        let find = |id| self.running.iter().flatten().find(|it| it.id == id);
        let owns_everything = self.walls.is_for_one_command && self.has_pid_namespace;
        match order {
            Order::Spawn(spawn) => return self.spawn(&spawn, fds),
            Order::Signal { signal, reach: Reach::Everything, .. } if owns_everything => {
                let _ = signals::kill(-1, signal);
                self.is_paused = signal == libc::SIGSTOP;
            }
            Order::Signal { id, signal, reach } => {
                if let Some(command) = find(id) {
                    command.signal(signal, reach);
                }
            }
            Order::Resume { id, has_terminal } => {
                let command = find(id);
                if let Some(terminal) = &self.terminal {
                    let leader =
                        command.filter(|_| has_terminal).and_then(|it| Pid::from_raw(it.pid));
                    let _ = rustix::termios::tcsetpgrp(
                        terminal,
                        leader.unwrap_or_else(process::getpid),
                    );
                }
                if self.is_paused {
                    let _ = signals::kill(-1, libc::SIGCONT);
                } else if let Some(command) = command {
                    command.signal(libc::SIGCONT, Reach::Group);
                }
                self.is_paused = false;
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

    fn spawn(&mut self, spawn: &Spawn, fds: Descriptors) -> Result<()> {
        let (began, mut failure, terminal) = (Instant::now(), None, self.terminal.as_ref());
        let start = || failure = Some(command::exec(&self.walls, spawn, self.room, &fds, terminal));
        let has_place = self.running.iter().any(Option::is_none);
        let forked = if has_place { clone::vfork(self.stack, start) } else { Err(Errno::AGAIN) };
        self.note_start(spawn, fds, began, forked, failure)
    }

    /// There is a `failure` if the command's process returned instead of calling exec.
    fn note_start(
        &mut self,
        spawn: &Spawn,
        [events, ..]: Descriptors,
        began: Instant,
        forked: Result<i32>,
        failure: Option<Event>,
    ) -> Result<()> {
        let events = events.ok_or(Errno::PROTO)?;
        let event = match forked {
            Ok(pid) => failure.unwrap_or(Event::Started { pid }),
            Err(errno) => Event::Failed { at_exec: false, errno: errno.raw_os_error() },
        };
        tell(&events, event);
        let slot = self.running.iter_mut().find(|slot| slot.is_none());
        if let (Event::Started { pid }, Some(slot)) = (event, slot) {
            *slot = Some(Running { id: spawn.id, pid, began, events });
            self.has_children = true;
        }
        Ok(())
    }

    fn reap(&mut self) {
        let mut ended = None;
        loop {
            let child = match sys::wait(-1, libc::WNOHANG | libc::WUNTRACED | libc::__WALL) {
                Ok(Some(child)) => child,
                last => break self.has_children = !matches!(last, Err(Errno::CHILD)),
            };
            let is_its =
                |slot: &&mut Option<Running>| slot.as_ref().is_some_and(|it| it.pid == child.pid);
            let slot = self.running.iter_mut().find(is_its);
            if libc::WIFSTOPPED(child.status) {
                if let Some(Some(command)) = slot {
                    tell(&command.events, Event::Stopped { signal: libc::WSTOPSIG(child.status) });
                }
                continue;
            }
            self.reaped.add(&child.usage);
            let Some(command) = slot.and_then(Option::take) else { continue };
            let (status, wall_us) = (child.status, command.began.elapsed().as_micros() as u64);
            if self.walls.is_for_one_command {
                ended = Some((command.events, status, wall_us));
            } else {
                let others = Others::Unknown;
                tell(&command.events, Event::Ended { status, wall_us, usage: child.usage, others });
            }
        }
        // Every orphan becomes init's child, so with no child there is no process.
        let usage = self.reaped;
        if let Some((events, status, wall_us)) = ended {
            let others = if self.has_children { Others::Running } else { Others::None };
            tell(&events, Event::Ended { status, wall_us, usage, others });
            self.last_events = Some(events);
        } else if let Some(events) = self.last_events.as_ref().filter(|_| !self.has_children) {
            tell(events, Event::Emptied { usage });
        }
        // Without a PID namespace, the scratch directory goes with init, and is still to be measured.
        if self.last_events.is_some() && !self.has_children && self.has_pid_namespace {
            clone::exit(0);
        }
    }
}

impl Running {
    fn signal(&self, signal: i32, reach: Reach) {
        if reach != Reach::Command {
            let _ = signals::kill(-self.pid, signal);
        }
        // The command may have moved to another group.
        let is_leader = || {
            process::getpgid(Pid::from_raw(self.pid)).is_ok_and(|it| it.as_raw_pid() == self.pid)
        };
        if reach == Reach::Command || !is_leader() {
            let _ = signals::kill(self.pid, signal);
        }
    }
}

/// A supervisor that has stopped listening needs no answer.
fn tell(events: &OwnedFd, event: Event) {
    let _ = wire::send(events, &event, &[], &[]);
}
