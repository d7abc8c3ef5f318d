//! Landlock rules. Landlock can only add rights below a directory, never take them away, so with
//! no mounts to do the taking away, a tree with a narrower rule in it is granted piece by piece.

use super::host::{ABI_SCOPES, ABI_UNIX_PATHS, Host};
use crate::policy::paths::parents;
use crate::policy::{Access, MACHINE_FACTS, Policy, READ_ONLY_FIFO, Rule};
use crate::profile::Guarantee;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use stockade_jail::spec::{Landlock, PathRule, Rights};

/// `scratch` is the host directory that stands in for scratch paths without namespaces.
pub(crate) fn plan(policy: &Policy, host: &Host, scratch: Option<&Path>) -> Option<Landlock> {
    let abi = host.landlock;
    if abi == 0 {
        return None;
    }
    let keeps = |guarantee| !policy.waives(guarantee);
    Some(Landlock {
        abi,
        handles_unix_paths: abi >= ABI_UNIX_PATHS && keeps(Guarantee::Sockets),
        scopes_abstract_sockets: abi >= ABI_SCOPES && keeps(Guarantee::Sockets),
        scopes_signals: abi >= ABI_SCOPES && keeps(Guarantee::Processes),
        rules: if host.has_namespaces() {
            behind_mounts(policy)
        } else {
            without_mounts(policy, scratch)
        },
    })
}

pub(crate) fn rights_of(access: Access, policy: &Policy) -> Rights {
    let execute = if policy.exec.allow.is_none() { Rights::EXECUTE } else { Rights::empty() };
    match access {
        Access::Write | Access::Scratch => Rights::LIST | Rights::READ | Rights::WRITE | execute,
        Access::Read | Access::Protect => Rights::LIST | Rights::READ | execute,
        Access::Device => Rights::LIST | Rights::READ | Rights::WRITE | Rights::IOCTL,
        Access::Socket => Rights::CONNECT,
        Access::Empty | Access::Mask | Access::Deny => Rights::empty(),
    }
}

fn programs(policy: &Policy) -> impl Iterator<Item = PathRule<'static>> {
    policy.exec.allow.iter().flatten().map(|(path, _)| PathRule::new(path, Rights::EXECUTE))
}

/// The rules for a root that holds only what is granted. The one on the root does not extend to
/// the same files reached through the host's mounts, as by an inherited descriptor.
fn behind_mounts(policy: &Policy) -> Vec<PathRule<'static>> {
    let mut rules = Vec::new();
    for (path, rule) in policy.files.rules.iter() {
        if matches!(rule.access, Access::Scratch | Access::Device) {
            rules.push(PathRule::new(path, rights_of(rule.access, policy)));
        }
    }
    rules.extend(programs(policy));
    rules.push(PathRule::new("/", rights_of(Access::Read, policy)));
    rules
}

/// The rules that enforce `policy` with no mounts in front of them.
fn without_mounts(policy: &Policy, scratch: Option<&Path>) -> Vec<PathRule<'static>> {
    let mut rules: Vec<PathRule<'static>> =
        MACHINE_FACTS.iter().map(|it| PathRule::new(it, Rights::READ)).collect();
    // With no file of the sandbox's own in its place, `localhost` is resolved from this one.
    rules.push(PathRule::new("/etc/hosts", Rights::READ));
    rules.extend(programs(policy));
    rules.extend(scratch.map(|dir| PathRule::new(dir, rights_of(Access::Scratch, policy))));
    for (kept, access) in
        [(policy.written_home(), Access::Scratch), (policy.borrowed_home(), Access::Read)]
    {
        rules.extend(kept.map(|kept| PathRule::new(kept.files(), rights_of(access, policy))));
    }
    for (path, rule) in policy.files.rules.iter() {
        if rule.access.shows_host() && path.parent().is_some() {
            grant_around(policy, path, rights_of(rule.access, policy), &mut rules);
        }
    }
    rules
}

/// The rights that `rule` leaves to a grant above it.
fn leaves(path: &Path, rule: &Rule, policy: &Policy) -> Rights {
    match rule.access {
        // The supervisor hides these.
        Access::Mask | Access::Deny | Access::Scratch
            if rule.node.is_some() && is_in_writable(path, policy) =>
        {
            rights_of(Access::Read, policy)
        }
        // A file's name is no secret: only its contents.
        Access::Mask | Access::Deny if !rule.is_directory() => Rights::LIST,
        Access::Socket => rights_of(Access::Read, policy),
        // What has no host directory behind it takes nothing away from one.
        Access::Scratch | Access::Empty if rule.node.is_none() => Rights::all(),
        Access::Scratch => Rights::empty(),
        access => rights_of(access, policy),
    }
}

fn grant_around(policy: &Policy, dir: &Path, rights: Rights, rules: &mut Vec<PathRule<'static>>) {
    let files = &policy.files;
    let mut throughout =
        files.below(dir).fold(rights, |left, (path, rule)| left & leaves(path, rule, policy));
    let fixed: BTreeSet<_> =
        files.fixed_links.iter().filter(|link| link.starts_with(dir)).collect();
    if !fixed.is_empty() {
        throughout -= Rights::WRITE;
    }
    if !throughout.is_empty() {
        rules.push(PathRule::new(dir, throughout));
    }
    if throughout != rights {
        let entries = dir.read_dir().into_iter().flatten().flatten();
        for child in BTreeSet::from_iter(entries.map(|entry| entry.path())) {
            if files.rules.get(&child).is_none() && !fixed.contains(&child) {
                grant_around(policy, &child, rights - throughout, rules);
            }
        }
    }
}

fn is_in_writable(path: &Path, policy: &Policy) -> bool {
    parents(path).any(|dir| dir.parent().is_some() && policy.files.is_writable(dir))
}

/// The rules that hide something inside a writable grant. Landlock cannot do that, because files
/// made beside it could then never be read.
pub(crate) fn inexpressible(policy: &Policy) -> impl Iterator<Item = (&PathBuf, &Rule)> {
    policy.files.rules.iter().filter(|(path, rule)| {
        matches!(rule.access, Access::Mask | Access::Deny | Access::Scratch)
            && rule.node.is_some()
            // Landlock keeps writers from it.
            && !rule.origin.is_implied_by(READ_ONLY_FIFO)
            && path.parent().is_some_and(|dir| is_in_writable(dir, policy))
    })
}

/// Whether a directory is hidden in a readable one, which Landlock then cannot let be listed.
pub(crate) fn closes_a_listing(policy: &Policy) -> bool {
    policy.files.rules.iter().any(|(path, rule)| {
        matches!(rule.access, Access::Mask | Access::Deny | Access::Scratch)
            && rule.node.is_some()
            && rule.is_directory()
            && path.parent().is_some_and(|dir| policy.files.is_readable(dir))
    })
}

/// Whether the kernel could load a file at or below `top`. A script is safe: its interpreter opens it.
pub(crate) fn may_hold_a_program(top: &Path) -> bool {
    const MOST_SEARCHED: usize = 1000;
    let may_execute = |path: &Path| rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    let is_no_program = |path: &Path| {
        let mut magic = [0; 4];
        File::open(path).and_then(|mut it| it.read(&mut magic)).is_ok_and(|_| magic != *b"\x7fELF")
    };
    let mut pending = vec![top.to_owned()];
    for _ in 0..MOST_SEARCHED {
        let Some(path) = pending.pop() else { return false };
        match path.symlink_metadata() {
            _ if !may_execute(&path) => {}
            Ok(meta) if meta.is_dir() => {
                let Ok(entries) = path.read_dir() else { return true };
                pending.extend(entries.flatten().take(MOST_SEARCHED).map(|entry| entry.path()));
            }
            Ok(meta) if meta.is_file() && !is_no_program(&path) => return true,
            _ => {}
        }
    }
    true
}
