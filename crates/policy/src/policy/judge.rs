//! Answering "may the command do this?", with the rule that says so and the flag that would help.

use super::Policy;
use super::access::WriteAccess;
use super::files::Access;
use super::git::GitWrite;
use super::installed::search_path::installation_of;
use super::installed::{PLACES, is_in};
use super::paths::{Kind, Resolved, Resolver};
use crate::profile::{Guarantee, Host};
use crate::text::quoted;
use crate::verdict::{Flag, Operation, Suggestion, Verdict};
use glob::Pattern;
use std::path::Path;
use std::sync::LazyLock;

/// Files that every sandbox has of its own.
pub(crate) const GENERATED_FILES: [&str; 3] =
    ["/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"];

/// Files that libraries and shells read unasked, and do without.
const OPTIONAL_FILES: [&str; 23] = [
    "/sys/*",
    "/proc/*",
    "/run/systemd/*",
    "*/nscd/socket",
    "/dev/log",
    "/dev/tty",
    "/etc/ld.so.*",
    "/etc/host.conf",
    "/etc/gai.conf",
    "/etc/gnutls/*",
    "/etc/locale.*",
    "/etc/timezone",
    "/etc/*_version",
    "/etc/*-release",
    "/etc/machine-id",
    "/etc/python*",
    "/etc/perl*",
    "/etc/terminfo*",
    "/etc/profile*",
    "/etc/selinux/*",
    "*/.*rc",
    "*/.*profile",
    "*/.gitconfig",
];

/// Whether programs that work well without it are known to try `operation` on `path`.
pub fn is_often_probed(operation: Operation, path: &str) -> bool {
    static FILES: LazyLock<Vec<Pattern>> =
        LazyLock::new(|| OPTIONAL_FILES.iter().filter_map(|it| Pattern::new(it).ok()).collect());
    let is_cache = ["/__pycache__", "/.cache/", "/var/cache/"].iter().any(|it| path.contains(it))
        || path.ends_with("_history");
    is_cache
        || (operation != Operation::Write || path.starts_with("/dev/"))
            && FILES.iter().any(|it| it.matches(path))
}

/// What `/proc` says of the machine rather than of its processes. Without mounts, Landlock
/// grants these, and the supervisor opens the run's own part.
pub(crate) const MACHINE_FACTS: [&str; 6] = [
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/proc/stat",
    "/proc/loadavg",
    "/proc/uptime",
    "/proc/version",
];

impl Policy {
    /// This policy as it is enforced without namespaces, where every name of the host's can be
    /// looked up and the sandbox has no paths of its own.
    pub fn without_mounts(&self) -> Self {
        Self { has_mounts: false, ..self.clone() }
    }

    /// Whether the command may connect to `port` of `host`.
    pub fn judge_connection(&self, host: &Host, port: u16) -> Verdict {
        if self.waives(Guarantee::Network) {
            return Verdict::allowed(format!("{host}:{port}"), "the network guarantee is waived");
        }
        let verdict = self.network.judge(host, port);
        if verdict.allowed || verdict.hint.is_none() || host.is_loopback() {
            return verdict;
        }
        // A tool that cannot read its settings turns to its public index, which must not be suggested.
        let hidden = self.hidden_settings();
        match hidden.first().filter(|_| !hidden.iter().any(|it| it.1.contains(&host.to_string()))) {
            Some((file, _)) => Verdict::denied(
                verdict.target,
                format_args!(
                    "default; {} is hidden, so this may not be the index that you use",
                    quoted(file)
                ),
                None,
            ),
            None => verdict,
        }
    }

    /// Whether the command may do `operation` to `path`, which is read as a profile's would be.
    pub fn judge_path(&self, operation: Operation, path: &Path) -> std::io::Result<Verdict> {
        let path = self.caller.absolute(path, &self.cwd);
        Ok(self.judge(operation, &path, &Resolver::default().resolve(&path)?))
    }

    /// Judges the absolute `path`, which leads to `at` on the host.
    pub fn judge(&self, operation: Operation, path: &Path, at: &Resolved) -> Verdict {
        let target = at.path.to_string_lossy().into_owned();
        let hidden = self.first_hidden_step(at);
        let decisive = hidden.unwrap_or(&at.path);
        let is_generated = !self.waives(Guarantee::Network)
            && GENERATED_FILES.iter().any(|it| decisive == Path::new(it));
        let is_own_device =
            ["/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/pts", "/dev/ptmx"]
                .iter()
                .any(|it| decisive.starts_with(it));
        let is_given = MACHINE_FACTS.contains(&&*target)
            || target == "/etc/hosts"
            || target.starts_with("/proc/self/");
        let is_own = is_own_device || decisive.starts_with("/proc") || is_generated;
        if self.has_mounts && is_own || !self.has_mounts && is_given {
            let allowed = is_own_device || operation == Operation::Read;
            return Verdict { allowed, ..Verdict::denied(target, "the sandbox's own", None) };
        }
        let rule = self.files.governing(decisive).map(|(_, rule)| rule);
        let named = rule.map_or("default".to_owned(), |rule| rule.origin.to_string());
        if hidden.is_none()
            && operation == Operation::Read
            && rule.is_some_and(|it| it.access == Access::Mask)
        {
            let allowed = self.files.redacted.contains_key(&at.path);
            let hint = (!allowed).then(|| self.unmask_flag(&at.path));
            return Verdict { allowed, hint, ..Verdict::denied(target, named, None) };
        }
        if hidden.is_some() || !self.rules_allow(operation, at) {
            let asked =
                if hidden.is_some() || self.is_in_an_installation(path) { path } else { &at.path };
            return Verdict::denied(target, named, self.suggest(operation, asked, at));
        }
        if !self.allows(operation, at) {
            return Verdict::denied(target, "exec.allow", [Flag::AllowExec.with(&at.path)]);
        }
        let listed = self.exec.allow.as_ref().and_then(|allow| allow.get(&at.path));
        match (operation, listed, self.write_access(&at.path)) {
            (Operation::Exec, Some(listed), _) => Verdict::allowed(target, &listed.origin),
            (Operation::Write, _, Some(WriteAccess::Commit(_))) => {
                Verdict::allowed(target, "git.access commit")
            }
            _ => Verdict::allowed(target, named),
        }
    }

    /// A virtual environment's python is a link, and without the rest it is the system's.
    fn is_in_an_installation(&self, program: &Path) -> bool {
        program.parent().is_some_and(|dir| dir.ends_with("bin") && !self.files.is_readable(dir))
            && installation_of(&self.caller, &self.cwd, program) != program
    }

    fn is_git_data(&self, path: &Path) -> bool {
        self.git_write(path).is_some_and(|write| write != GitWrite::Removal)
    }

    fn suggest(&self, operation: Operation, asked: &Path, at: &Resolved) -> Option<Suggestion> {
        if operation == Operation::Write && self.is_git_data(&at.path) {
            return Some(Flag::Profile.with("git"));
        }
        let is_restricted = self.files.access(&at.path).is_some_and(Access::restricts);
        if is_restricted || self.files.is_credential(&at.path) || at.path.starts_with("/proc") {
            return None;
        }
        let (caller, cwd) = (&self.caller, &self.cwd);
        let is_tools =
            [&PLACES.stores, &PLACES.extensible].iter().any(|it| is_in(it, caller, &at.path));
        if operation == Operation::Write && is_tools && self.home.is_private {
            // Writing the host's would let a run plant code there.
            return self.home.kept.is_none().then(|| Flag::Home.with("project"));
        }
        let (flag, path) = match (operation, at.node.map(|node| node.kind)) {
            (Operation::Connect, _) => (Flag::SocketPath, asked),
            (_, Some(Kind::Device)) => (Flag::Device, asked),
            (Operation::Write, None) => (Flag::Write, asked.ancestors().find(|dir| dir.exists())?),
            (Operation::Write, _) => (Flag::Write, asked),
            _ if operation == Operation::Exec || self.is_in_an_installation(asked) => {
                (Flag::Read, installation_of(caller, cwd, asked))
            }
            // One file of a repository is of no use.
            _ => {
                let git_dir = asked.ancestors().find(|dir| dir.ends_with(".git"));
                (Flag::Read, git_dir.and_then(Path::parent).unwrap_or(asked))
            }
        };
        let is_narrow = self.caller.can_be_workspace(&path.canonicalize().ok()?);
        is_narrow.then(|| flag.with(path))
    }
}
