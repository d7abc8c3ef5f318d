//! Answers the calls that a Linux sandbox's seccomp filter sends to the supervisor.
//!
//! A process can change a call's memory and descriptors after they have been read. So a call is
//! let through only where the kernel's own walls decide it, or where all that was judged is in
//! registers. Otherwise the supervisor makes the call itself, from its own copy of the arguments, with
//! no capabilities.
//!
//! Start with `table`, which pairs each rule with its handler.
#![cfg(target_os = "linux")]

mod aliases;
mod caller;
mod connect;
mod decode;
mod explain;
mod fifos;
mod git;
mod hidden_programs;
mod metadata;
mod name;
mod own_proc;
mod own_sockets;
mod processes;
mod reads;
mod restate;
mod shared_memory;
mod staged_renames;
mod stand_ins;
mod sys;
mod table;
mod terminals;
mod tmp;
mod umask;
mod workers;
mod writes;

pub use table::rules;

use caller::Caller;
use decode::{Change, FileCall, is_listing, is_reading, is_writing};
use restate::Argument;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;
use stockade_gateway::Gateway;
use stockade_jail::Jail;
use stockade_jail::seccomp::{Action, Arch, Filter};
use stockade_jail::sys::errno;
use stockade_policy::Policy;
use stockade_policy::journal::Journal;
use stockade_policy::plan::Setup;
use stockade_policy::plan::linux::{Intercept, OVERFLOW_GID, Plan};
use sys::{Call, Listener, Response};
use table::Handler;

/// Calls that may be waiting, each on a thread of the supervisor's.
const MAX_WAITING: usize = 512;
/// While calls come singly, only one in this many is followed by a check for a second.
const CALLS_PER_CHECK: u32 = 8;

/// The sandbox whose calls are answered.
#[derive(Clone)]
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
    shared_memory: shared_memory::SharedMemory,
    shared: Arc<Shared>,
    /// The path, device and inode of the last file that was opened for writing or allowed a change.
    last_changed: RefCell<(PathBuf, u64, u64)>,
    umasks: umask::Umasks,
}

/// What calls on files need to know of earlier ones, whichever thread answered those.
struct Shared {
    aliases: OnceLock<aliases::Aliases>,
    stand_ins: stand_ins::StandIns,
    terminals: terminals::Terminals,
    traced: restate::Traced,
    /// The run has a directory in `/proc` open, so a relative path can lead there.
    has_listed_proc: AtomicBool,
    /// The first exec has been made. That one is init's, of a program that the policy has judged.
    has_launched: AtomicBool,
}

/// Answers the calls that arrive on `listener` until the sandbox is empty. Should it stop sooner,
/// the kernel fails each of them.
pub fn serve(mut context: Context, listener: OwnedFd) {
    if stockade_jail::sys::drop_capabilities().is_err() {
        return;
    }
    let intercept = context.plan.intercept;
    if intercept.intersects(Intercept::EXPLAIN | Intercept::READS) && !context.jail.has_namespaces()
    {
        context.policy = context.policy.without_mounts().into();
    }
    let listener = Arc::new(Listener::new(listener));
    let handlers = table::handlers(intercept);
    let shared = Arc::new(Shared {
        aliases: OnceLock::new(),
        stand_ins: stand_ins::StandIns::new(&context.policy, &context.plan),
        terminals: terminals::Terminals::default(),
        traced: restate::Traced::default(),
        has_listed_proc: false.into(),
        has_launched: false.into(),
    });
    let new_notifier = || Notifier::new(context.clone(), listener.clone(), shared.clone());
    // git's writes are judged by those before them.
    let may_overlap =
        !intercept.intersects(Intercept::COMMITS | Intercept::RENAMES) && !context.policy.commits();
    let mut notifier = new_notifier();
    std::thread::scope(|scope| {
        let mut workers = workers::Workers::new(scope);
        let mut has_next = false;
        let mut since_overlap = 0u32;
        while has_next || has_call(&listener, None) {
            let received = listener.receive();
            let handler = received.ok().and_then(|call| handlers.get(&call.number));
            has_next = may_overlap
                && matches!(handler, Some(Handler::File(_)))
                && (since_overlap < CALLS_PER_CHECK
                    || since_overlap.is_multiple_of(CALLS_PER_CHECK))
                && has_call(&listener, Some(&Timespec::default()));
            since_overlap = if has_next { 0 } else { since_overlap.wrapping_add(1) };
            let Ok(call) = received else { continue };
            let work = || {
                |calls: Receiver<Call>| {
                    let mut notifier = new_notifier();
                    for call in calls {
                        notifier.answer(call, handlers.get(&call.number).copied());
                    }
                }
            };
            if !(has_next && workers.offer(call, work)) {
                notifier.answer(call, handler.copied());
                has_next = false;
            }
        }
    });
}

/// Runs `wait` while other calls are answered. It must hold a copy of `listener`, by which it is counted.
fn in_background(listener: &Arc<Listener>, wait: impl FnOnce() + Send + 'static) -> Result<()> {
    if Arc::strong_count(listener) > MAX_WAITING {
        return Err(Errno::AGAIN);
    }
    std::thread::Builder::new().stack_size(64 << 10).spawn(wait).map(drop).map_err(errno)
}

fn has_call(listener: &Listener, timeout: Option<&Timespec>) -> bool {
    let mut fds = [PollFd::new(listener, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout)).is_ok()
        && fds[0].revents().contains(PollFlags::IN)
}

impl Notifier {
    fn new(context: Context, listener: Arc<Listener>, shared: Arc<Shared>) -> Self {
        let Context { policy, setup, plan, jail, journal, gateway } = context;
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
            shared_memory: shared_memory::SharedMemory::default(),
            shared,
            last_changed: RefCell::default(),
            umasks: umask::Umasks::default(),
        }
    }

    fn answer(&mut self, call: Call, handler: Option<Handler>) {
        let listener = self.listener.clone();
        let has_own_root = self.jail.has_namespaces();
        let caller = Caller { call, listener: &listener, has_own_root, last_string: None.into() };
        match self.handle(&caller, handler) {
            Ok(Some(response)) => listener.respond(&call, response),
            Ok(None) => {}
            Err(errno) => listener.respond(&call, Response::Return(Err(errno))),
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
            Handler::Bind => return self.bind(caller),
            Handler::MakePair => {
                // It keeps the bounds of messages too, and cannot be given another address.
                let kind = arguments[1] ^ (libc::SOCK_DGRAM ^ libc::SOCK_SEQPACKET) as u64;
                return self
                    .restate(caller, vec![(1, Argument::Number(kind))], false)
                    .map(|()| None);
            }
            Handler::Send(form) => self.send(caller, form)?,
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
        let changes = match self.intercepts(Intercept::TMP) {
            true => self.changes_for_tmp(caller, call),
            false => Vec::new(),
        };
        let needs_judge = matches!(call, FileCall::Exec(_))
            && self.intercepts(Intercept::HIDDEN_PROGRAMS)
            && !self.shared.traced.has(caller.call.thread)
            && self.shared.has_launched.swap(true, Relaxed);
        if needs_judge || !changes.is_empty() {
            return self
                .restate(caller, changes, self.opens_fifo_in_tmp(caller, call))
                .map(|()| None);
        }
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
                if is_reading(flags) && self.intercepts(Intercept::READS)
                    || is_listing(flags) && self.intercepts(Intercept::LISTINGS) =>
            {
                return self.open_to_read(caller, at, flags, mode);
            }
            FileCall::Open { at, flags, .. } if is_reading(flags) && !is_writing(flags) => {
                self.open_if_masked(caller, at, flags)?
            }
            FileCall::ReadAttributes { at, name, to, size } => {
                self.read_attributes(caller, at, name, to, size)?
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
