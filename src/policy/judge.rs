//! Answering "may the command do this?", with the rule that says so and the flag that would help.

use super::Policy;
use super::files::Access;
use super::git::GitWrite;
use super::paths::{Kind, Resolved, Resolver};
use crate::profile::{GitAccess, Guarantee, Host};
use crate::text::quoted;
use glob::Pattern;
use serde::{Deserialize, Serialize};
use std::fmt::Display;
use std::path::Path;
use std::sync::LazyLock;

/// Something that a command tries to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Read,
    Write,
    Exec,
    Connect,
    Syscall,
}

impl Operation {
    pub fn name(self) -> &'static str {
        ["read", "write", "exec", "connect", "syscall"][self as usize]
    }
}

/// A policy's answer to one question.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Verdict {
    pub allowed: bool,
    /// The real path, or the host and port.
    pub target: String,
    /// The rule that decided, or `default`.
    pub rule: String,
    /// The smallest flag that would allow it, quoted for a shell. Never given for a denied path.
    pub hint: Option<String>,
}

impl Verdict {
    pub(crate) fn allowed(target: String, rule: impl Display) -> Self {
        Self { allowed: true, target, rule: rule.to_string(), hint: None }
    }

    pub(crate) fn denied(target: String, rule: impl Display, hint: Option<String>) -> Self {
        Self { allowed: false, target, rule: rule.to_string(), hint }
    }
}

/// Files that every sandbox has of its own.
pub const GENERATED_FILES: [&str; 3] = ["/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"];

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
    let is_cache = path.contains("/__pycache__") || path.ends_with("_history");
    is_cache
        || (operation != Operation::Write || path.starts_with("/dev/"))
            && FILES.iter().any(|it| it.matches(path))
}

/// What `/proc` says of the machine rather than of its processes. Without mounts, it is all of
/// `/proc` that can be read.
pub const MACHINE_FACTS: [&str; 6] = [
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
    pub(crate) fn without_mounts(&self) -> Self {
        Self { has_mounts: false, ..self.clone() }
    }

    /// Whether the command may connect to `port` of `host`.
    pub fn judge_connection(&self, host: &Host, port: u16) -> Verdict {
        if self.waives(Guarantee::Network) {
            return Verdict::allowed(format!("{host}:{port}"), "the network guarantee is waived");
        }
        self.network.judge(host, port)
    }

    /// Whether the command may do `operation` to `path`, which is read as a profile's would be.
    pub fn judge_path(&self, operation: Operation, path: &Path) -> std::io::Result<Verdict> {
        let path = self.caller.absolute(path, &self.cwd);
        Ok(self.judge(operation, &path, &Resolver::default().resolve(&path)?))
    }

    /// Judges the absolute `path`, which leads to `at` on the host.
    pub(crate) fn judge(&self, operation: Operation, path: &Path, at: &Resolved) -> Verdict {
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
            || target.starts_with("/proc/self/fd/");
        let is_own = is_own_device || decisive.starts_with("/proc") || is_generated;
        if self.has_mounts && is_own || !self.has_mounts && is_given {
            let allowed = is_own_device || operation == Operation::Read;
            return Verdict { allowed, target, rule: "the sandbox's own".into(), hint: None };
        }
        let rule = self.files.governing(decisive).map(|(_, rule)| rule);
        let named = rule.map_or("default".to_owned(), |rule| rule.origin.to_string());
        if hidden.is_some() || !self.permits(operation, at) {
            let asked = if hidden.is_some() { path } else { &at.path };
            return Verdict::denied(target, named, self.hint(operation, asked, at));
        }
        match self.exec.allow.as_ref().filter(|_| operation == Operation::Exec) {
            Some(allow) => match allow.get(&at.path).filter(|it| !it.is_loader) {
                Some(entry) => Verdict::allowed(target, &entry.origin),
                None => Verdict::denied(
                    target,
                    "exec.allow",
                    Some(format!("--allow-exec {}", quoted(&at.path))),
                ),
            },
            None if operation == Operation::Write
                && !self.files.is_writable(&at.path)
                && self.commit_may_write(&at.path) =>
            {
                Verdict::allowed(target, "git.access commit")
            }
            None => Verdict::allowed(target, named),
        }
    }

    /// The first link or directory on the way to `at` that the sandbox does not have.
    pub(crate) fn first_hidden_step<'a>(&self, at: &'a Resolved) -> Option<&'a Path> {
        let files = Some(&self.files).filter(|_| self.has_mounts)?;
        let links = at.links.iter().map(|(link, _)| link.as_path());
        let mut links =
            links.filter(|link| !files.links.contains_key(*link) && !files.is_readable(link));
        let leads_to_grant = |dir: &Path| {
            files
                .rules
                .get(dir)
                .into_iter()
                .chain(files.below(dir).map(|it| it.1))
                .any(|it| it.access != Access::Deny)
                || files.links.keys().any(|link| link.starts_with(dir))
        };
        let mut detours = at.detours.iter().map(|dir| dir.as_path());
        links.next().or_else(|| detours.find(|dir| !files.is_readable(dir) && !leads_to_grant(dir)))
    }

    /// Whether the filesystem rules allow `operation` on what is at `at`.
    pub(crate) fn permits(&self, operation: Operation, at: &Resolved) -> bool {
        let Some((root, rule)) = self.files.governing(&at.path) else { return false };
        match (rule.access, operation) {
            // Scratch hides what the host has there.
            (Access::Scratch, _) => {
                let is_hidden = |dir: &Path| {
                    dir != root && self.files.below(dir).next().is_none() && dir.exists()
                };
                self.has_mounts
                    && (root == at.path
                        || at.node.is_none() && !at.path.parent().is_some_and(is_hidden))
            }
            (Access::Socket, _) => operation == Operation::Connect,
            (access, Operation::Connect) => access.is_readable() && self.waives(Guarantee::Sockets),
            (Access::Device, _) => operation != Operation::Exec,
            (Access::Write, _) => true,
            (access, Operation::Write) => access.is_readable() && self.commit_may_write(&at.path),
            (access, _) => access.is_readable(),
        }
    }

    /// Whether `path` is one of the names in a git directory that this policy lets git write.
    pub(crate) fn commit_may_write(&self, path: &Path) -> bool {
        self.git.access == GitAccess::Commit && self.is_git_data(path)
    }

    fn is_git_data(&self, path: &Path) -> bool {
        self.git_write(path).is_some_and(|write| write != GitWrite::Removal)
    }

    fn hint(&self, operation: Operation, asked: &Path, at: &Resolved) -> Option<String> {
        if operation == Operation::Write && self.is_git_data(&at.path) {
            return Some("-p git".into());
        }
        let is_restricted =
            matches!(self.files.access(&at.path), Some(Access::Deny | Access::Protect));
        if is_restricted || self.files.is_credential(&at.path) || at.path.starts_with("/proc") {
            return None;
        }
        let (flag, path) = match (operation, at.node.map(|node| node.kind)) {
            (Operation::Connect, _) => ("--socket-path", asked),
            (_, Some(Kind::Device)) => ("--device", asked),
            (Operation::Write, None) => ("--write", asked.ancestors().find(|dir| dir.exists())?),
            (Operation::Write, _) => ("--write", asked),
            _ => ("--read", asked),
        };
        let is_narrow = self.caller.can_be_workspace(&path.canonicalize().ok()?);
        is_narrow.then(|| format!("{flag} {}", quoted(path)))
    }
}
