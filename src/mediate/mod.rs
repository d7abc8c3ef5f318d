//! Answering the calls that a Linux sandbox's filter sends to the supervisor.
//!
//! A process can change a call's memory and descriptors after they have been read. So a call is
//! let through only where the kernel's own walls decide it. Where the decision is ours, the
//! supervisor makes the call itself, from its own copy of the arguments, with no capabilities.

mod caller;
mod connect;
mod decode;
mod explain;
mod git_files;
mod metadata;
mod own_sockets;
mod processes;
mod writes;

use crate::journal::Journal;
use crate::linux::{self, Enclosure};
use crate::net::Gateway;
use crate::plan::Setup;
use crate::plan::filter::{Action, Arch};
use crate::plan::traps::Traps;
use crate::policy::Policy;
use crate::sys::notify::{Answer, Listener};
use caller::Caller;
use decode::FileCall;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub struct Mediator {
    policy: Arc<Policy>,
    setup: Arc<Setup>,
    enclosure: Arc<Enclosure>,
    journal: Arc<Journal>,
    gateway: Arc<Gateway>,
    listener: Arc<Listener>,
    traps: Traps,
    sockets: connect::Sockets,
    git_locks: git_files::GitLocks,
}

impl Mediator {
    pub fn new(
        policy: Arc<Policy>,
        setup: Arc<Setup>,
        enclosure: Arc<Enclosure>,
        journal: Arc<Journal>,
        gateway: Arc<Gateway>,
        listener: OwnedFd,
    ) -> Self {
        let is_watching_bare = setup.explain && !enclosure.host().has_namespaces();
        let policy = if is_watching_bare { policy.without_mounts().into() } else { policy };
        let (traps, listener) = (enclosure.plan().traps, Arc::new(Listener::new(listener)));
        Self {
            policy,
            setup,
            enclosure,
            journal,
            gateway,
            listener,
            traps,
            sockets: connect::Sockets::default(),
            git_locks: git_files::GitLocks::default(),
        }
    }

    /// Answers calls on this thread until the sandbox is empty. Should it stop sooner, the kernel
    /// fails every trapped call.
    pub fn serve(mut self) {
        let listener = self.listener.clone();
        if linux::drop_capabilities().is_err() {
            return;
        }
        loop {
            let mut fds = [PollFd::new(&*listener, PollFlags::IN)];
            if rustix::io::retry_on_intr(|| poll(&mut fds, None)).is_err()
                || !fds[0].revents().contains(PollFlags::IN)
            {
                return;
            }
            let Ok(call) = listener.receive() else { continue };
            let answer = self.answer(&Caller { call, listener: &listener });
            if let Some(answer) = answer.unwrap_or_else(|errno| Some(Answer::Return(Err(errno)))) {
                listener.answer(&call, answer);
            }
        }
    }

    /// Nothing, if the answer will be given later.
    fn answer(&mut self, caller: &Caller) -> rustix::io::Result<Option<Answer>> {
        let (number, arguments) = (caller.call.number, &caller.call.arguments);
        let name = Arch::NATIVE.name(number).unwrap_or_default();
        if let Action::Fail(errno) = self.enclosure.plan().filter.decide(number, arguments) {
            self.note_refused_call(name, number);
            return Err(Errno::from_raw_os_error(errno));
        }
        let Some(call) = FileCall::decode(name, arguments) else {
            return match name {
                "connect" => self.connect(caller),
                "socket" | "bind" | "listen" => self.prepare_socket(name, caller).map(Some),
                "mmap" => self.keep_loader_from_running(caller).map(Some),
                _ => self.judge_target_process(name, arguments).map(Some),
            };
        };
        if self.traps.explain {
            self.note_refused_paths(caller, &call);
        }
        if self.traps.renames {
            self.note_staged_rename(caller, &call);
        }
        Ok(Some(match call {
            FileCall::Change { at, change } if self.traps.metadata => {
                Answer::Return(self.change(caller, at, change))
            }
            call if self.traps.writes => self.write(caller, call)?,
            _ => Answer::Proceed,
        }))
    }
}
