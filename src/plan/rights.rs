//! Landlock rules. Landlock can only add rights below a directory, never take them away, so with
//! no mounts to do the taking away, a tree with a narrower rule in it is granted piece by piece.

use super::{CPath, c_path};
use crate::policy::{Access, MACHINE_FACTS, Policy, Rule};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Rights: u8 {
        const LIST = 1;
        const READ = 1 << 1;
        const EXECUTE = 1 << 2;
        const WRITE = 1 << 3;
        const IOCTL = 1 << 4;
        const CONNECT = 1 << 5;
    }
}

/// One Landlock rule, given by path. A path that has gone, or become a link, is left out.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant<'a> {
    #[serde(borrow)]
    pub path: CPath<'a>,
    pub rights: Rights,
}

impl Grant<'_> {
    pub fn new(path: impl AsRef<Path>, rights: Rights) -> Self {
        Self { path: c_path(path), rights }
    }
}

pub fn of(access: Access, policy: &Policy) -> Rights {
    let execute = if policy.exec.allow.is_none() { Rights::EXECUTE } else { Rights::empty() };
    match access {
        Access::Write | Access::Scratch => Rights::LIST | Rights::READ | Rights::WRITE | execute,
        Access::Read | Access::Protect => Rights::LIST | Rights::READ | execute,
        Access::Device => Rights::LIST | Rights::READ | Rights::WRITE | Rights::IOCTL,
        Access::Socket => Rights::CONNECT,
        Access::Empty | Access::Deny => Rights::empty(),
    }
}

fn programs(policy: &Policy) -> impl Iterator<Item = Grant<'static>> {
    policy.exec.allow.iter().flatten().map(|(path, _)| Grant::new(path, Rights::EXECUTE))
}

/// The rules for a root that holds only what is granted. The one on the root does not extend to
/// the same files reached through the host's mounts, as by an inherited descriptor.
pub fn behind_mounts(policy: &Policy) -> Vec<Grant<'static>> {
    let by_path = policy
        .files
        .rules
        .iter()
        .filter(|(_, it)| matches!(it.access, Access::Scratch | Access::Device));
    let by_path = by_path.map(|(path, rule)| Grant::new(path, of(rule.access, policy)));
    by_path.chain(programs(policy)).chain([Grant::new("/", of(Access::Read, policy))]).collect()
}

/// Lists a directory of the host.
pub type List<'a> = &'a dyn Fn(&Path) -> io::Result<Vec<PathBuf>>;

/// The rules that enforce `policy` with no mounts in front of them.
pub fn without_mounts(policy: &Policy, scratch: Option<&Path>, list: List) -> Vec<Grant<'static>> {
    let mut grants: Vec<Grant<'static>> =
        MACHINE_FACTS.iter().map(|it| Grant::new(it, Rights::READ)).collect();
    // With no file of the sandbox's own in its place, `localhost` is resolved from this one.
    grants.push(Grant::new("/etc/hosts", Rights::READ));
    grants.extend(programs(policy));
    grants.extend(scratch.map(|dir| Grant::new(dir, of(Access::Scratch, policy))));
    for (path, rule) in policy.files.rules.iter() {
        if rule.access.shows_host() && path.parent().is_some() {
            grant_around(policy, path, of(rule.access, policy), list, &mut grants);
        }
    }
    grants
}

/// The rights that `rule` leaves to a grant above it.
fn leaves(rule: &Rule, policy: &Policy) -> Rights {
    match rule.access {
        // A file's name is no secret: only its contents.
        Access::Deny if !rule.is_directory() => Rights::LIST,
        Access::Socket => of(Access::Read, policy),
        // What has no host directory behind it takes nothing away from one.
        Access::Scratch | Access::Empty if rule.node.is_none() => Rights::all(),
        Access::Scratch => Rights::empty(),
        access => of(access, policy),
    }
}

fn grant_around(
    policy: &Policy,
    dir: &Path,
    rights: Rights,
    list: List,
    grants: &mut Vec<Grant<'static>>,
) {
    let files = &policy.files;
    let mut throughout =
        files.below(dir).fold(rights, |left, (_, rule)| left & leaves(rule, policy));
    let fixed: BTreeSet<_> =
        files.fixed_links.iter().filter(|link| link.starts_with(dir)).collect();
    if !fixed.is_empty() {
        throughout -= Rights::WRITE;
    }
    if !throughout.is_empty() {
        grants.push(Grant::new(dir, throughout));
    }
    if throughout != rights {
        for child in list(dir).unwrap_or_default() {
            if files.rules.get(&child).is_none() && !fixed.contains(&child) {
                grant_around(policy, &child, rights - throughout, list, grants);
            }
        }
    }
}

/// A rule that hides something inside a writable grant. Files made beside it could never be read.
pub fn inexpressible(policy: &Policy) -> Option<(&PathBuf, &Rule)> {
    let mut inner = policy.files.with(Access::Write).flat_map(|root| policy.files.below(root));
    inner.find(|(_, rule)| {
        rule.node.is_some() && matches!(rule.access, Access::Deny | Access::Scratch)
    })
}
