//! A sandbox's init. Once it is behind the walls it starts commands, which inherit them, reaps
//! whatever is orphaned, and exits when the supervisor goes.

mod exec;
pub(crate) mod mounts;
mod setup;

use crate::channel::{self, Descriptors};
use crate::error::{During, Failure, Phase};
use crate::event::{Event, Others, Reach};
use crate::fork_config::ForkConfig;
use crate::inbox::{Received, next_request, receive_config};
use crate::pause;
use crate::protocol::{ExecRequest, InitConfig, MAX_BODY, Ready, Request};
use crate::sys::{self, Rusage, Waited, clone, kill};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{self, Errno};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};
use rustix::process::{self, Pid};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::time::Instant;

const MAX_COMMANDS: usize = 256;
const STACK: usize = 256 << 10;
/// To kill(2): every process of the PID namespace but init.
const EVERYONE: i32 = -1;

struct Running {
    id: u64,
    pid: i32,
    began: Instant,
    events: OwnedFd,
}

struct Init<'a> {
    config: InitConfig<'static>,
    has_pid_namespace: bool,
    control: BorrowedFd<'a>,
    supervisor: BorrowedFd<'a>,
    /// The supervisor's `stat` file, if it is init's job to stop the sandbox when that stops.
    supervisor_stat: Option<OwnedFd>,
    /// The mount namespace. Opening it later could wait for a supervisor that is waiting for init.
    mounts: Option<OwnedFd>,
    sigchld: OwnedFd,
    terminal: Option<OwnedFd>,
    /// For a new command's process.
    stack: &'static mut [u8],
    /// For the body of its request, and the pointers into that.
    buffer: &'static mut [u8],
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
///
/// # Safety
/// It closes every other descriptor, so this must be a new process, which exits when this returns.
#[expect(unsafe_code)]
pub unsafe fn main(config: &ForkConfig, control: BorrowedFd, supervisor: BorrowedFd) {
    // SAFETY: the caller's promise.
    let closed =
        unsafe { clone::close_all_but(&mut [control.as_raw_fd(), supervisor.as_raw_fd()]) };
    match closed.during(Phase::Process).and_then(|()| Init::start(config, control, supervisor)) {
        Ok(mut init) => {
            let _ = init.serve();
            // The kernel would do this too, but only after init had let go of its program, which
            // can be opened for writing once nothing runs it.
            if init.has_pid_namespace && kill(EVERYONE, libc::SIGKILL).is_ok() {
                while let Ok(Some(_)) = sys::wait(-1, libc::__WALL) {}
            }
        }
        Err(failure) => {
            let _ = channel::send(control, &Ready::Err(failure), &[], &[]);
        }
    }
}

/// Leaves the caller's session, and so its terminal. Returns a signalfd for SIGCHLD.
fn detach(any_fd: BorrowedFd) -> io::Result<OwnedFd> {
    process::setsid()?;
    rustix::thread::set_name(c"stockade-init")?;
    // Nothing may be given a standard stream's number: the command's streams replace those.
    while io::fcntl_dupfd_cloexec(any_fd, 0)?.into_raw_fd() < 2 {}
    clone::stop_ignoring_signals();
    clone::signal_descriptor(libc::SIGCHLD)
}

impl<'a> Init<'a> {
    fn start(
        forked: &ForkConfig,
        control: BorrowedFd<'a>,
        supervisor: BorrowedFd<'a>,
    ) -> Result<Self, Failure> {
        let sigchld = detach(supervisor).during(Phase::Process)?;
        let memory = clone::pages(STACK + 2 * MAX_BODY).during(Phase::Process)?;
        let (stack, buffer) = memory.split_at_mut(STACK);
        let mut fds = setup::enter_namespaces(forked)?;
        let mounts = forked.has_namespaces.then(|| setup::open_if_there(c"/proc/self/ns/mnt"));
        let Received { config, ruleset, supervisor_stat } =
            receive_config(control, supervisor).during(Phase::Process)?;
        let terminal =
            setup::confine_self(&config, forked.has_namespaces, ruleset.as_ref(), &mut fds)?;
        // Init's copies are closed on return, so no command can reach the seccomp listener.
        let fds = fds.into_descriptors();
        let borrowed = fds.each_ref().map(|fd| fd.as_ref().map(AsFd::as_fd));
        channel::send(control, &Ready::Ok(()), &borrowed, &[]).during(Phase::Process)?;
        Ok(Self {
            config,
            has_pid_namespace: forked.has_namespaces,
            control,
            supervisor,
            supervisor_stat: supervisor_stat.filter(|_| forked.has_namespaces),
            mounts: mounts.flatten(),
            sigchld,
            terminal,
            stack,
            buffer,
            running: [const { None }; MAX_COMMANDS],
            has_children: false,
            is_paused: false,
            last_events: None,
            reaped: Rusage::default(),
        })
    }

    fn serve(&mut self) -> io::Result<()> {
        // Just before exec a child takes signals, which a terminal or a session's others can send.
        if !self.config.is_for_one_command || self.config.has_terminal {
            clone::forget_signal_handlers();
        }
        if self.config.is_for_one_command {
            self.prefork_command()?;
        }
        loop {
            let is_watching =
                self.has_children && !self.is_paused && self.supervisor_stat.is_some();
            let mut fds = [self.supervisor, self.sigchld.as_fd(), self.control]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            io::retry_on_intr(|| poll(&mut fds, is_watching.then_some(&pause::INTERVAL)))?;
            let [is_orphaned, child_changed, has_request] = fds.map(|fd| !fd.revents().is_empty());
            if is_orphaned {
                return Ok(());
            }
            if child_changed {
                io::read(&self.sigchld, &mut [0; size_of::<libc::signalfd_siginfo>()])?;
                self.reap();
            }
            if has_request {
                let (request, fds) = next_request(self.control, self.supervisor, self.buffer)?;
                self.handle(request, fds)?;
            } else if is_watching && self.has_children {
                self.follow_stop();
            }
        }
    }

    /// Nothing is reaped meanwhile, so the supervisor never hears that the command was stopped.
    fn follow_stop(&self) {
        if let Some(stat) = &self.supervisor_stat
            && pause::is_stopped(stat.as_fd())
            // A supervisor that stops itself sends a request first, and that must be handled first.
            && poll(&mut [PollFd::from_borrowed_fd(self.control, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
        {
            let _ = kill(EVERYONE, libc::SIGSTOP);
            pause::wait_while_stopped(stat.as_fd(), self.supervisor);
            let _ = kill(EVERYONE, libc::SIGCONT);
        }
    }

    /// Makes the one command's process now, so that the command does not pay for a fork. That
    /// process takes the next request, and init does nothing meanwhile.
    #[expect(unsafe_code)]
    fn prefork_command(&mut self) -> io::Result<()> {
        let mut taken = None;
        let mut began = Instant::now();
        let mut failure = None;
        let child = || {
            // If it is killed now, it may have read half of a request.
            taken = Some(Err(Errno::CHILD));
            // The page is faulted in now, and not once a caller is waiting.
            self.buffer[0] = 0;
            let next = next_request(self.control, self.supervisor, self.buffer);
            if let Ok((Request::Exec(request), fds)) = taken.insert(next) {
                began = Instant::now();
                let terminal = self.terminal.as_ref();
                // SAFETY: the child exits when this closure returns.
                failure =
                    Some(unsafe { exec::exec(&self.config, request, self.buffer, fds, terminal) });
            }
        };
        // SAFETY: the child does not allocate or lock, and needs far less stack than it has.
        let forked = unsafe { clone::vfork(self.stack, child) };
        match taken.transpose()? {
            Some((Request::Exec(request), fds)) => {
                self.note_start(&request, fds, began, forked, failure)
            }
            Some((request, fds)) => self.handle(request, fds),
            None => Ok(()),
        }
    }

    fn handle(&mut self, request: Request, fds: Descriptors) -> io::Result<()> {
        match request {
            Request::Exec(request) => return self.spawn(&request, fds),
            Request::Signal { id, signal, reach } => self.signal(id, signal, reach),
            Request::Resume { id, has_terminal } => self.resume(id, has_terminal),
            Request::Socket { family, kind, protocol } => {
                let made = rustix::net::socket_with(
                    AddressFamily::from_raw(family),
                    SocketType::from_raw(kind),
                    SocketFlags::CLOEXEC,
                    NonZeroU32::new(protocol).map(Protocol::from_raw),
                );
                if let Some(reply) = &fds[0] {
                    let _ = channel::send(reply, &(), &[made.as_ref().ok().map(AsFd::as_fd)], &[]);
                }
            }
            Request::Status => {
                let mounts = self.mounts.as_ref().map(AsFd::as_fd);
                if let Some(reply) = &fds[0] {
                    let _ = channel::send(reply, &self.reaped, &[mounts], &[]);
                }
            }
        }
        Ok(())
    }

    fn command(&self, id: u64) -> Option<&Running> {
        self.running.iter().flatten().find(|command| command.id == id)
    }

    fn signal(&mut self, id: u64, signal: i32, reach: Reach) {
        if reach == Reach::Everything && self.config.is_for_one_command && self.has_pid_namespace {
            let _ = kill(EVERYONE, signal);
            self.is_paused = signal == libc::SIGSTOP;
        } else if let Some(command) = self.command(id) {
            command.signal(signal, reach);
        }
    }

    fn resume(&mut self, id: u64, has_terminal: bool) {
        let command = self.command(id);
        if let Some(terminal) = &self.terminal {
            let leader = command.filter(|_| has_terminal).and_then(|it| Pid::from_raw(it.pid));
            let _ = rustix::termios::tcsetpgrp(terminal, leader.unwrap_or_else(process::getpid));
        }
        if self.is_paused {
            let _ = kill(EVERYONE, libc::SIGCONT);
        } else if let Some(command) = command {
            command.signal(libc::SIGCONT, Reach::Group);
        }
        self.is_paused = false;
    }

    #[expect(unsafe_code)]
    fn spawn(&mut self, request: &ExecRequest, fds: Descriptors) -> io::Result<()> {
        let began = Instant::now();
        if self.running.iter().all(Option::is_some) {
            return self.note_start(request, fds, began, Err(Errno::AGAIN), None);
        }
        let terminal = self.terminal.as_ref();
        let mut failure = None;
        // SAFETY: as in `prefork_command`.
        let forked = unsafe {
            clone::vfork(self.stack, || {
                failure = Some(exec::exec(&self.config, request, self.buffer, &fds, terminal));
            })
        };
        self.note_start(request, fds, began, forked, failure)
    }

    /// There is a `failure` if the command's process returned instead of calling exec.
    fn note_start(
        &mut self,
        request: &ExecRequest,
        [events, ..]: Descriptors,
        began: Instant,
        forked: io::Result<i32>,
        failure: Option<Event>,
    ) -> io::Result<()> {
        let events = events.ok_or(Errno::PROTO)?;
        let event = match forked {
            Ok(pid) => failure.unwrap_or(Event::Started { pid }),
            Err(errno) => Event::Failed { at_exec: false, errno: errno.raw_os_error() },
        };
        tell(&events, event);
        let slot = self.running.iter_mut().find(|slot| slot.is_none());
        if let (Event::Started { pid }, Some(slot)) = (event, slot) {
            *slot = Some(Running { id: request.id, pid, began, events });
            self.has_children = true;
        }
        Ok(())
    }

    /// The next child that has stopped or ended.
    fn changed_child(&mut self) -> Option<Waited> {
        let changed = sys::wait(-1, libc::WNOHANG | libc::WUNTRACED | libc::__WALL);
        // Every orphan becomes init's child, so with no child there is no process.
        self.has_children = !matches!(changed, Err(Errno::CHILD));
        changed.ok().flatten()
    }

    fn reap(&mut self) {
        let mut ended = None;
        while let Some(Waited { pid, status, usage }) = self.changed_child() {
            let is_its =
                |slot: &&mut Option<Running>| slot.as_ref().is_some_and(|it| it.pid == pid);
            let slot = self.running.iter_mut().find(is_its);
            if libc::WIFSTOPPED(status) {
                if let Some(Some(command)) = slot {
                    tell(&command.events, Event::Stopped { signal: libc::WSTOPSIG(status) });
                }
                continue;
            }
            self.reaped.add(&usage);
            let Some(command) = slot.and_then(Option::take) else { continue };
            let wall_us = command.began.elapsed().as_micros() as u64;
            if self.config.is_for_one_command {
                ended = Some((command.events, status, wall_us));
            } else {
                let others = Others::Unknown;
                tell(&command.events, Event::Ended { status, wall_us, usage, others });
            }
        }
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
            let _ = kill(-self.pid, signal);
        }
        // The command may have moved to another group.
        let is_leader = || {
            process::getpgid(Pid::from_raw(self.pid)).is_ok_and(|it| it.as_raw_pid() == self.pid)
        };
        if reach == Reach::Command || !is_leader() {
            let _ = kill(self.pid, signal);
        }
    }
}

/// A supervisor that has stopped listening needs no answer.
fn tell(events: &OwnedFd, event: Event) {
    let _ = channel::send(events, &event, &[], &[]);
}
