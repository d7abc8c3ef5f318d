//! What a command may do with a file. Enforcement, `why`, `--explain` and stages all ask here.

use super::Policy;
use super::files::Access;
use super::git::GitWrite;
use super::paths::Resolved;
use crate::Operation;
use crate::profile::Guarantee;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Why a path may be written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteAccess {
    /// It is in a writable grant.
    Granted,
    /// It is in a read-only git directory, and is written in this way by a commit.
    Commit(GitWrite),
}

/// What every run has its own of.
pub const TMP_DIRECTORIES: [&str; 2] = ["/tmp", "/var/tmp"];

impl Policy {
    /// Whether the command may do `operation` to what is at `at`, reaching it by the way there.
    pub fn allows(&self, operation: Operation, at: &Resolved) -> bool {
        self.first_hidden_step(at).is_none()
            && self.rules_allow(operation, at)
            && (operation != Operation::Exec || self.exec.lists(&at.path))
    }

    /// How the host's file at the real path `path` may be written, if at all.
    pub fn write_access(&self, path: &Path) -> Option<WriteAccess> {
        match self.files.access(path)? {
            Access::Write => Some(WriteAccess::Granted),
            access
                if (access.is_readable() || self.files.redacted.contains_key(path))
                    && self.commits() =>
            {
                self.git_write(path).map(WriteAccess::Commit)
            }
            _ => None,
        }
    }

    /// Splits `path`, as a command wrote it, if it is in what a sandbox with no mounts has of `/tmp`.
    /// A name there that leads to a grant stays the host's.
    pub fn in_private_tmp<'a>(&self, path: &'a Path) -> Option<(&'static Path, &'a OsStr)> {
        let text = path.as_os_str().as_bytes();
        let (top, rest) = TMP_DIRECTORIES.into_iter().find_map(|top| {
            let rest = text.strip_prefix(top.as_bytes())?;
            rest.first().is_none_or(|&byte| byte == b'/').then_some((Path::new(top), rest))
        })?;
        let files = &self.files;
        files.rules.get(top).filter(|rule| rule.access == Access::Scratch)?;
        let names = path.strip_prefix(top).ok()?;
        let mut depth = 0usize;
        for name in names {
            depth = if name == ".." { depth.checked_sub(1)? } else { depth + 1 };
        }
        let is_hosts = names.iter().next().map(|name| top.join(name)).is_some_and(|first| {
            files.rules.get(&first).is_some()
                || files.below(&first).next().is_some()
                || files.links.keys().any(|link| link.starts_with(&first))
        });
        (!is_hosts).then_some((top, OsStr::from_bytes(rest)))
    }

    /// Whether the unix socket with this device and inode has been granted.
    pub fn allows_socket(&self, device: u64, inode: u64) -> bool {
        let sockets = self.files.rules.values().filter(|rule| rule.access == Access::Socket);
        let mut nodes = sockets.filter_map(|rule| rule.node);
        self.waives(Guarantee::Sockets) || nodes.any(|it| (it.device, it.inode) == (device, inode))
    }

    /// The first link or directory on the way to `at` that the sandbox does not have.
    pub(super) fn first_hidden_step<'a>(&self, at: &'a Resolved) -> Option<&'a Path> {
        if !self.has_mounts {
            return None;
        }
        let files = &self.files;
        for (link, _) in &at.links {
            if !files.links.contains_key(link) && !files.is_readable(link) {
                return Some(link);
            }
        }
        let leads_to_grant = |dir: &Path| {
            let mut rules = files.rules.get(dir).into_iter().chain(files.below(dir).map(|it| it.1));
            rules.any(|rule| rule.access != Access::Deny)
                || files.links.keys().any(|link| link.starts_with(dir))
        };
        let mut detours = at.detours.iter().map(|dir| dir.as_path());
        detours.find(|dir| !files.is_readable(dir) && !leads_to_grant(dir))
    }

    /// Whether the filesystem rules allow `operation` on what is at `at`.
    pub(super) fn rules_allow(&self, operation: Operation, at: &Resolved) -> bool {
        let Some((root, rule)) = self.files.governing(&at.path) else { return false };
        match (rule.access, operation) {
            // Scratch hides what the host has there.
            (Access::Scratch, _) => {
                let is_hidden = |dir: &Path| {
                    dir != root && self.files.below(dir).next().is_none() && dir.exists()
                };
                (self.has_mounts || self.in_private_tmp(&at.path).is_some())
                    && (root == at.path
                        || at.node.is_none() && !at.path.parent().is_some_and(is_hidden))
            }
            (Access::Socket, _) => operation == Operation::Connect,
            (access, Operation::Connect) => access.is_readable() && self.waives(Guarantee::Sockets),
            (Access::Device, _) => operation != Operation::Exec,
            (_, Operation::Write) => self
                .write_access(&at.path)
                .is_some_and(|write| write != WriteAccess::Commit(GitWrite::Removal)),
            (access, _) => access.is_readable(),
        }
    }
}
