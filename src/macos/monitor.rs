//! One command's parent. It leads the command's session, starts it through sandbox-exec, and says
//! what became of it. It stays outside the walls, and never allocates.
#![expect(unsafe_code)]

use super::mark::Mark;
use crate::sys::darwin::{self, Happened, Launcher, Queue};
use rustix::io::{Errno, Result};
use rustix::process::{self, Pid, Resource, Rlimit};
use rustix::stdio;
use serde::{Deserialize, Serialize};
use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use stockade_jail::sys;
use stockade_jail::{Event, Others, Reach, channel};

/// How sandbox-exec exits when the profile compiled and the program could not be executed.
const EX_OSERR: i32 = 71;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Order {
    Signal { signal: i32, reach: Reach },
    Resume { has_terminal: bool },
}

pub struct Monitor<'a> {
    pub launcher: Launcher,
    pub cwd: CString,
    pub rlimits: Vec<(Resource, Rlimit)>,
    pub streams: [OwnedFd; 3],
    pub terminal: Option<BorrowedFd<'a>>,
    /// The command starts as the terminal's foreground job.
    pub has_terminal: bool,
    /// Orders arrive here. The command is killed when it is closed.
    pub control: OwnedFd,
    pub events: OwnedFd,
    /// Present if all that bears it is this command's.
    pub mark: Option<&'a Mark>,
}

fn failed(at_exec: bool, errno: Errno) -> Event {
    Event::Failed { at_exec, errno: errno.raw_os_error() }
}

impl Monitor<'_> {
    pub fn main(&self, buffer: &mut [i32]) {
        let queue = match self.attach() {
            Ok(queue) => queue,
            Err(errno) => return self.tell(failed(false, errno)),
        };
        let pid = match self.launcher.start_suspended() {
            Ok(pid) => pid,
            Err(errno) => return self.tell(failed(errno == Errno::TOOBIG, errno)),
        };
        match self.release(pid, &queue) {
            Ok(Happened::Exec) => self.tell(Event::Started { pid }),
            Ok(_) => {
                let status = sys::wait(pid, 0).ok().flatten().map_or(0, |child| child.status);
                let at_exec = libc::WEXITSTATUS(status) == EX_OSERR;
                return self
                    .tell(failed(at_exec, if at_exec { Errno::PERM } else { Errno::INVAL }));
            }
            Err(errno) => {
                self.end(pid, buffer);
                return self.tell(failed(false, errno));
            }
        }
        if self.serve(pid, &queue, buffer).is_err() {
            self.end(pid, buffer);
        }
    }

    fn tell(&self, event: Event) {
        let _ = channel::send(&self.events, &event, &[], &[]);
    }

    /// Takes on all that the command is to inherit.
    fn attach(&self) -> Result<Queue> {
        process::setsid()?;
        if let Some(terminal) = self.terminal {
            process::ioctl_tiocsctty(terminal)?;
        }
        stdio::dup2_stdin(&self.streams[0])?;
        stdio::dup2_stdout(&self.streams[1])?;
        stdio::dup2_stderr(&self.streams[2])?;
        let [control, events, terminal] = self.own_descriptors();
        // SAFETY: this process only ever exits, and uses no other descriptor again.
        unsafe { darwin::close_all_but(&mut [0, 1, 2, control, events, terminal])? };
        process::chdir(&*self.cwd)?;
        let queue = Queue::new()?;
        for &(resource, limit) in &self.rlimits {
            process::setrlimit(resource, limit)?;
        }
        Ok(queue)
    }

    /// All of these are closed on exec.
    fn own_descriptors(&self) -> [i32; 3] {
        let terminal = self.terminal.map_or(-1, |fd| fd.as_raw_fd());
        [self.control.as_raw_fd(), self.events.as_raw_fd(), terminal]
    }

    /// Lets sandbox-exec run. It calls exec only once the profile is in force, so its own failure
    /// is never taken for the command's.
    fn release(&self, pid: i32, queue: &Queue) -> Result<Happened> {
        // A stream that was still open here would not end when the command closed it.
        let [control, events, terminal] = self.own_descriptors();
        // SAFETY: this process only ever exits, and uses no other descriptor again.
        unsafe {
            darwin::close_all_but(&mut [control, events, terminal, queue.as_fd().as_raw_fd()])?
        };
        queue.watch_start(pid)?;
        self.set_foreground(pid, self.has_terminal)?;
        stockade_jail::sys::kill(pid, libc::SIGCONT)?;
        queue.wait()
    }

    fn set_foreground(&self, pid: i32, has_terminal: bool) -> Result<()> {
        let leader = Pid::from_raw(pid).filter(|_| has_terminal).unwrap_or_else(process::getpid);
        self.terminal.map_or(Ok(()), |terminal| rustix::termios::tcsetpgrp(terminal, leader))
    }

    /// Returns when the command has ended. Fails when the supervisor has gone.
    fn serve(&self, pid: i32, queue: &Queue, buffer: &mut [i32]) -> Result<()> {
        let began = std::time::Instant::now();
        queue.watch_signal(libc::SIGCHLD)?;
        queue.watch_input(self.control.as_fd())?;
        loop {
            while let Some(child) = sys::wait(pid, libc::WNOHANG | libc::WUNTRACED)? {
                let sys::Waited { status, usage, .. } = child;
                if !libc::WIFSTOPPED(status) {
                    let wall_us = began.elapsed().as_micros() as u64;
                    self.tell(Event::Ended { status, wall_us, usage, others: Others::Unknown });
                    return Ok(());
                }
                self.tell(Event::Stopped { signal: libc::WSTOPSIG(status) });
            }
            if queue.wait()? != Happened::Input {
                continue;
            }
            match channel::receive(&self.control)?.0 {
                Order::Signal { signal, reach } => self.signal(pid, signal, reach, buffer),
                Order::Resume { has_terminal } => {
                    let _ = self.set_foreground(pid, has_terminal);
                    self.signal(pid, libc::SIGCONT, Reach::Group, buffer);
                }
            }
        }
    }

    fn signal(&self, pid: i32, signal: i32, reach: Reach, buffer: &mut [i32]) {
        if reach == Reach::Command {
            let _ = stockade_jail::sys::kill(pid, signal);
            return;
        }
        let _ = stockade_jail::sys::kill(-pid, signal);
        let has_left_group = |&member: &i32| {
            process::getpgid(Pid::from_raw(member)).is_ok_and(|group| group.as_raw_pid() != pid)
        };
        let mark = self.mark.filter(|_| reach == Reach::Everything);
        let others = mark.map(|mark| mark.bearers(buffer)).into_iter().flatten();
        for member in others.filter(|&other| other != pid).chain([pid]).filter(has_left_group) {
            let _ = stockade_jail::sys::kill(member, signal);
        }
    }

    fn end(&self, pid: i32, buffer: &mut [i32]) {
        self.signal(pid, libc::SIGKILL, Reach::Everything, buffer);
        let _ = sys::wait(pid, 0);
    }
}
