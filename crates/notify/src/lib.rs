//! Answers the calls that a Linux sandbox's seccomp filter sends to the supervisor.
//!
//! A process can change a call's memory and descriptors after they have been read. So a call is
//! let through only where the kernel's own walls decide it, or where all that was judged is in
//! registers. Otherwise the supervisor makes the call itself, from its own copy of the arguments, with
//! no capabilities.
//!
//! Start with `table`, which pairs each rule with its handler.
#![cfg(target_os = "linux")]

mod caller;
mod connect;
mod decode;
mod explain;
mod fifos;
mod git;
mod metadata;
mod name;
mod own_proc;
mod own_sockets;
mod processes;
mod reads;
mod shared_memory;
mod staged_renames;
mod stand_ins;
mod sys;
mod table;
mod terminals;
mod umask;
mod writes;

pub use table::rules;

use caller::Caller;
use decode::{Change, FileCall, is_reading, is_writing};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::SystemTime;
use stockade_gateway::Gateway;
use stockade_jail::Jail;
use stockade_jail::seccomp::{Action, Arch, Filter};
use stockade_policy::Policy;
use stockade_policy::journal::Journal;
use stockade_policy::plan::Setup;
use stockade_policy::plan::linux::{Intercept, OVERFLOW_GID, Plan};
use sys::{Listener, Response};
use table::Handler;

/// The sandbox whose calls are answered.
pub struct Context {
    pub policy: Arc<Policy>,
    pub setup: Arc<Setup>,
    pub plan: Arc<Plan>,
    pub jail: Arc<Jail>,
    pub journal: Arc<Journal>,
    pub gateway: Arc<Gateway>,
}

struct Notifier {
    policy: Arc<Policy>,
    setup: Arc<Setup>,
    plan: Arc<Plan>,
    jail: Arc<Jail>,
    journal: Arc<Journal>,
    gateway: Arc<Gateway>,
    listener: Arc<Listener>,
    /// The sandbox's own, if it sends refused calls here too.
    filter: Option<Filter>,
    sockets: connect::Sockets,
    git: git::GitFiles,
    began: SystemTime,
    stand_ins: stand_ins::StandIns,
    terminals: terminals::Terminals,
    shared_memory: shared_memory::SharedMemory,
    /// The run has a directory in `/proc` open, so a relative path can lead there.
    has_listed_proc: Cell<bool>,
}

/// Answers the calls that arrive on `listener`, on this thread, until the sandbox is empty. Should
/// it stop sooner, the kernel fails each of them.
pub fn serve(context: Context, listener: OwnedFd) {
    if stockade_jail::sys::drop_capabilities().is_err() {
        return;
    }
    let listener = Arc::new(Listener::new(listener));
    let handlers = table::handlers(context.plan.intercept);
    let mut notifier = Notifier::new(context, listener.clone());
    while has_call(&listener) {
        let Ok(call) = listener.receive() else { continue };
        let caller = Caller { call, listener: &listener, last_string: None.into() };
        match notifier.handle(&caller, handlers.get(&call.number).copied()) {
            Ok(Some(response)) => listener.respond(&call, response),
            Ok(None) => {}
            Err(errno) => listener.respond(&call, Response::Return(Err(errno))),
        }
    }
}

fn has_call(listener: &Listener) -> bool {
    let mut fds = [PollFd::new(listener, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, None)).is_ok()
        && fds[0].revents().contains(PollFlags::IN)
}

impl Notifier {
    fn new(context: Context, listener: Arc<Listener>) -> Self {
        let Context { mut policy, setup, plan, jail, journal, gateway } = context;
        if plan.intercept.intersects(Intercept::EXPLAIN | Intercept::READS)
            && !jail.has_namespaces()
        {
            policy = policy.without_mounts().into();
        }
        let stand_ins = stand_ins::StandIns::new(&policy, &plan);
        let seccomp = &plan.spec.seccomp;
        let filter = seccomp.notifies_refusals.then(|| Filter::for_sandbox(Arch::NATIVE, seccomp));
        Self {
            policy,
            setup,
            plan,
            jail,
            journal,
            gateway,
            listener,
            filter,
            sockets: connect::Sockets::default(),
            git: git::GitFiles::default(),
            began: SystemTime::now(),
            stand_ins,
            terminals: terminals::Terminals::default(),
            shared_memory: shared_memory::SharedMemory::default(),
            has_listed_proc: Cell::new(false),
        }
    }

    /// Whether the supervisor does any of `these`.
    fn intercepts(&self, these: Intercept) -> bool {
        self.plan.intercept.intersects(these)
    }

    /// Gives nothing if the response will be sent later.
    fn handle(&mut self, caller: &Caller, handler: Option<Handler>) -> Result<Option<Response>> {
        let arguments = caller.call.arguments;
        if caller.call.is_foreign {
            self.journal.warn("a 32-bit program was started, and its system calls cannot be allowed; only 64-bit programs run".into());
            return Err(Errno::NOSYS);
        }
        if let Some(filter) = &self.filter
            && let Action::Fail(errno) = filter.decide(caller.call.number, &arguments)
        {
            self.note_refused_call(filter, caller);
            return Err(Errno::from_raw_os_error(errno));
        }
        let response = match handler.ok_or(Errno::NOSYS)? {
            Handler::Connect => return self.connect(caller),
            Handler::MakeSocket => self.make_socket(caller)?,
            Handler::RememberSocket => self.remember_socket(caller),
            Handler::Attach => self.judge_attach(caller)?,
            Handler::GetSegment => self.shared_memory.get(arguments)?,
            Handler::AttachSegment => self.shared_memory.attach(arguments)?,
            Handler::ControlSegment => self.shared_memory.control(arguments)?,
            Handler::MapFile => self.keep_loader_from_running(caller)?,
            Handler::Process(target) => {
                self.judge_process(target(arguments.map(|it| it as i32)))?
            }
            Handler::File(decode) => return self.handle_file_call(caller, decode(arguments)),
        };
        Ok(Some(response))
    }

    fn handle_file_call(&self, caller: &Caller, call: FileCall) -> Result<Option<Response>> {
        if self.intercepts(Intercept::EXPLAIN) {
            self.note_refused_paths(caller, &call);
        }
        if let FileCall::Open { at, flags, .. } = call
            && self.intercepts(Intercept::OWN_FILES)
            && !flags.contains(OFlags::PATH)
            && let Some(response) = self
                .open_in_proc(caller, at, flags)
                .or_else(|| self.open_terminal(caller, at, flags))
        {
            return response.map(Some);
        }
        if let Some(response) = self.handle_for_git(caller, call)? {
            return Ok(Some(response));
        }
        if let FileCall::Rename { from, to, flags } = call
            && self.intercepts(Intercept::RENAMES)
            && let Some(renamed) = self.rename_in_layer(caller, from, to, flags)
        {
            return Ok(Some(Response::Return(renamed)));
        }
        let response = match call {
            FileCall::Change { at, change: Change::Owner(user, OVERFLOW_GID) }
                if self.intercepts(Intercept::GROUPS) =>
            {
                Response::Return(self.give_unnamed_group(caller, at, user))
            }
            FileCall::Change { at, change }
                if self.intercepts(Intercept::METADATA) || self.guards(change) =>
            {
                Response::Return(self.change(caller, at, change))
            }
            FileCall::Open { at, flags, mode }
                if is_reading(flags) && self.intercepts(Intercept::READS) =>
            {
                return self.open_to_read(caller, at, flags, mode);
            }
            FileCall::Open { at, flags, .. } if is_reading(flags) && !is_writing(flags) => {
                self.open_if_masked(caller, at, flags)?
            }
            FileCall::Stat { at, to, mask } => self.describe_if_masked(caller, at, to, mask)?,
            call if self.intercepts(Intercept::WRITES) => {
                return self.journal.on_behalf(|| self.write(caller, call));
            }
            // It was only being watched.
            _ => Response::Continue,
        };
        Ok(Some(response))
    }
}
