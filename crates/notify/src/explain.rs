//! Noting what the walls are about to refuse. This only observes: it changes no answer.

use super::Notifier;
use super::caller::Caller;
use super::decode::{FileCall, Place, is_writing};
use super::own_sockets::tcp_listeners;
use rustix::fs::OFlags;
use std::path::{Path, PathBuf};
use stockade_jail::procfs;
use stockade_jail::seccomp::{Arch, Filter};
use stockade_policy::paths::{Kind, Resolved, Resolver};
use stockade_policy::plan::home::OWN_TMP;
use stockade_policy::plan::linux::Intercept;
use stockade_policy::profile::Host;
use stockade_policy::{Access, Denial, Flag, Operation, Verdict, is_often_probed};

/// Calls that runtimes try, and do without.
const OPTIONAL_CALLS: [&str; 7] = [
    "clone3",
    "io_uring_setup",
    "openat2",
    "pidfd_open",
    "memfd_create",
    "listxattrat",
    "getxattrat",
];

/// What a call needs of one path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Sight,
    Existing(Operation),
    /// It is written if it is there, and made if not.
    Any,
    New,
}

impl Notifier {
    pub(super) fn note_refused_call(&self, filter: &Filter, caller: &Caller) {
        let number = caller.call.number;
        let name = Arch::NATIVE.name(number).unwrap_or_default();
        let target = if name.is_empty() { number.to_string() } else { name.to_owned() };
        let denied_by = self.policy.syscalls.deny.iter().find(|(denied, _)| denied == name);
        let hint = match name {
            "ptrace" => Some(Flag::Profile.with("debug")),
            "clone" | "unshare" if is_a_browser(caller) => Some(Flag::Profile.with("browser")),
            "" => None,
            _ => filter.is_unlisted(number).then(|| Flag::AllowSyscall.with(name)),
        };
        let verdict = match denied_by {
            Some((_, origin)) => Verdict::denied(target, origin, None),
            None => Verdict::denied(target, "default", hint),
        };
        let probe = denied_by.is_none() && (name.is_empty() || OPTIONAL_CALLS.contains(&name));
        self.journal.deny(Denial::new(Operation::Syscall, verdict).as_probe(probe));
    }

    pub(super) fn note_refused_paths(&self, caller: &Caller, call: &FileCall) {
        let written = Need::Existing(Operation::Write);
        let note = |place, need| self.note_if_refused(caller, place, need);
        match *call {
            FileCall::Look(at) | FileCall::Access(at, _) | FileCall::Stat { at, .. } => {
                note(at, Need::Sight)
            }
            FileCall::ReadAttributes { .. } => {}
            FileCall::Exec(at) => note(at, Need::Existing(Operation::Exec)),
            FileCall::Open { at, flags, .. } if flags.contains(OFlags::PATH) => {
                note(at, Need::Sight)
            }
            FileCall::Open { at, flags, .. } if flags.contains(OFlags::CREATE) => {
                note(at, Need::Any)
            }
            FileCall::Open { at, flags, .. } if is_writing(flags) => note(at, written),
            FileCall::Open { at, .. } => note(at, Need::Existing(Operation::Read)),
            FileCall::MakeDirectory { at, .. }
            | FileCall::MakeNode { at, .. }
            | FileCall::MakeLink { at, .. } => note(at, Need::New),
            FileCall::Remove { at, .. }
            | FileCall::Truncate { at, .. }
            | FileCall::Change { at, .. } => note(at, written),
            FileCall::Rename { from, to, .. } | FileCall::HardLink { from, to } => {
                note(to, Need::Any);
                note(from, written);
            }
        }
    }

    fn note_if_refused(&self, caller: &Caller, place: Place, need: Need) {
        let policy = &self.policy;
        let Ok(mut path) = caller.absolute(place) else { return };
        let resolve = |path: &Path| {
            let mut resolver = Resolver::default();
            if place.follow { resolver.resolve(path) } else { resolver.resolve_name(path) }
        };
        let Ok(mut at) = resolve(&path) else { return };
        // What its own home or `/tmp` lacks, the command was looking for in the host's.
        let needed =
            if matches!(need, Need::Any | Need::New) { at.path.parent() } else { Some(&*at.path) };
        if let Some(real) = self.stands_for(&at.path)
            && needed.is_some_and(|it| it.symlink_metadata().is_err())
        {
            let Ok(resolved) = resolve(&real) else { return };
            (path, at) = (real, resolved);
        }
        let operation = match need {
            Need::Sight => Operation::Read,
            Need::Existing(operation) => operation,
            Need::Any | Need::New => Operation::Write,
        };
        // A stand-in is noted when it is opened.
        let is_masked =
            operation == Operation::Read && policy.files.access(&at.path) == Some(Access::Mask);
        if is_masked || self.private_at(&at.path).is_some() || policy.allows(operation, &at) {
            return;
        }
        // What would fail on the host too is no denial.
        let could_be_made = at.path.parent().is_some_and(Path::is_dir);
        let would_succeed = match need {
            Need::Sight | Need::Existing(_) => at.node.is_some(),
            Need::Any => could_be_made,
            Need::New => could_be_made && at.node.is_none(),
        };
        if !would_succeed || self.has_its_own(caller, &at, need) {
            return;
        }
        let verdict = policy.judge(operation, &path, &at);
        if verdict.allowed {
            return;
        }
        let is_listing = operation == Operation::Read
            && at.node.is_some_and(|node| node.kind == Kind::Directory);
        let only_looks =
            need == Need::Sight || is_listing && policy.files.below(&at.path).next().is_some();
        let only_looks = only_looks || path.ends_with("index.lock") && only_refreshes_index(caller);
        self.note_denial(operation, verdict, &path, only_looks);
    }

    /// The host's path that `path` takes the place of, in a sandbox with no mounts.
    fn stands_for(&self, path: &Path) -> Option<PathBuf> {
        let moved = |own: &Path, hosts: &Path| Some(hosts.join(path.strip_prefix(own).ok()?));
        let in_home = self.plan.moved_home().and_then(|own| moved(own, &self.policy.caller.home));
        in_home.or_else(|| moved(&self.plan.scratch_directory()?.join(OWN_TMP), "/tmp".as_ref()))
    }

    /// Whether the call finds something of the sandbox's own in place of the host's file.
    fn has_its_own(&self, caller: &Caller, at: &Resolved, need: Need) -> bool {
        let in_scratch = self.policy.files.access(&at.path) == Some(Access::Scratch);
        if !self.jail.has_namespaces() {
            let is_private = self.plan.is_own(&at.path);
            return need == Need::Sight
                || is_private
                || in_scratch && at.path.starts_with("/dev/shm");
        }
        let is_made = matches!(need, Need::Any | Need::New);
        let needed = at.path.parent().filter(|_| is_made).unwrap_or(&at.path);
        (in_scratch || need == Need::Sight)
            && caller.open_path(libc::AT_FDCWD, needed, false).is_ok()
    }

    pub(super) fn note_refused_socket(&self, path: &Path) {
        let Ok(at) = Resolver::default().resolve(path) else { return };
        if at.node.is_some_and(|node| node.kind == Kind::Socket) {
            let verdict = self.policy.judge(Operation::Connect, path, &at);
            self.note_denial(Operation::Connect, verdict, path, false);
        }
    }

    /// Nothing refuses the sandbox's own loopback, but a server on the host's was probably meant.
    pub(super) fn note_hosts_port(&self, caller: &Caller, host: &Host, port: u16) {
        if self.intercepts(Intercept::EXPLAIN)
            && tcp_listeners(&caller.proc("net"), port).is_empty()
            && !tcp_listeners("/proc/net", port).is_empty()
            && !self.policy.network.publish.iter().any(|it| it.0.get() == port)
        {
            let verdict = self.policy.judge_connection(host, port);
            self.journal.deny(Denial::new(Operation::Connect, verdict));
        }
    }

    fn note_denial(&self, operation: Operation, verdict: Verdict, path: &Path, only_looks: bool) {
        let is_argument = self.setup.arguments.iter().any(|it| self.policy.cwd.join(it) == path);
        let probe = !is_argument && (only_looks || is_often_probed(operation, &verdict.target));
        self.journal.deny(Denial::new(operation, verdict).as_probe(probe));
    }
}

/// One that makes a namespace is starting its own sandbox.
fn is_a_browser(caller: &Caller) -> bool {
    let name = procfs::read(caller.call.thread, "comm").ok().flatten().unwrap_or_default();
    ["chrom", "firefox", "msedge", "electron"].iter().any(|it| name.starts_with(it))
}

/// `git status` tries to lock the index and does without; `git commit` cannot.
fn only_refreshes_index(caller: &Caller) -> bool {
    let words = procfs::read(caller.call.thread, "cmdline").ok().flatten().unwrap_or_default();
    words.split('\0').any(|word| ["status", "diff", "describe"].contains(&word))
}
