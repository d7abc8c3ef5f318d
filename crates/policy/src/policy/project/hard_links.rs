//! Files in writable grants that have another name elsewhere, as those from a package store do. A
//! write to one would change the other.

use super::listing::Found;
use super::tree::{Finding, Scope, Tree};
use crate::error::{Context, ErrorKind, Result};
use crate::policy::cache::Cache;
use crate::policy::grants::Grants;
use crate::policy::paths::Kind;
use crate::policy::{Access, Files};
use crate::profile::Origin;
use crate::text::quoted;
use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Up to this much is copied, once. More than that is made read-only instead.
const MOST_COPIED_BYTES: u64 = 1 << 30;
/// Each costs a mount.
const MOST_PROTECTED: usize = 64;

#[derive(Default)]
pub struct Shared {
    /// The names of each file that is to be replaced by a copy of itself.
    pub to_copy: Vec<Vec<PathBuf>>,
    pub to_protect: BTreeSet<PathBuf>,
}

/// `findings` are those of the index, which is taken at its word only if it shows nothing to copy.
pub fn find(findings: &[Finding], scopes: &[Scope], files: &Files, cache: Cache) -> Shared {
    let shared = among(findings, files);
    if shared.to_copy.is_empty() {
        return shared;
    }
    let afresh = scopes.iter().filter(|it| it.is_writable).flat_map(|scope| {
        scope.forget();
        scope.survey(cache).unwrap_or_default()
    });
    among(&Vec::from_iter(afresh), files)
}

/// Hides each other name, in any of `scopes`, of a file that is denied or masked.
pub(super) fn hide_other_names(
    grants: &mut Grants,
    files: &mut Files,
    scopes: &[Scope],
) -> Result<()> {
    let mut hidden = HashMap::new();
    for (path, rule) in files.rules.iter().filter(|(path, _)| !files.redacted.contains_key(*path)) {
        if matches!(rule.access, Access::Deny | Access::Mask)
            && let Some(node) = rule.node.filter(|node| node.kind == Kind::File)
            && path.symlink_metadata().is_ok_and(|meta| meta.nlink() > 1)
        {
            hidden.insert((node.device, node.inode), rule.access);
        }
    }
    if hidden.is_empty() {
        return Ok(());
    }
    // The index does not see a file gain a name elsewhere, nor count links in what is read-only.
    let mut findings = Vec::new();
    for scope in scopes {
        let found = Tree::new(Scope { is_writable: true, ..scope.clone() }).survey();
        findings.extend(found.or_refuse(ErrorKind::Policy, quoted(&scope.root))?);
    }
    for (path, found) in &findings {
        if let Found::HardLink { device, inode, .. } = *found
            && let Some(&access) = hidden.get(&(device, inode))
            && files.is_readable(path)
        {
            grants.add(path, access, Origin::implied("another name for a hidden file"), false)?;
        }
    }
    grants.settle_restrictions(files);
    Ok(())
}

fn among(findings: &[Finding], files: &Files) -> Shared {
    let mut by_file = HashMap::<_, (u64, u64, Vec<&Path>), foldhash::fast::RandomState>::default();
    for (path, found) in findings {
        if let Found::HardLink { device, inode, links, size } = *found {
            by_file.entry((device, inode)).or_insert((links, size, Vec::new())).2.push(path);
        }
    }
    let is_all_writable = |path: &&Path| files.is_writable(path) && files.rules.get(path).is_none();
    let mut shared = Vec::new();
    for (links, size, mut names) in by_file.into_values() {
        names.retain(is_all_writable);
        if !names.is_empty() && (names.len() as u64) < links {
            shared.push((names, size));
        }
    }
    shared.sort();
    let is_too_much = shared.iter().map(|(_, size)| size).sum::<u64>() > MOST_COPIED_BYTES;
    let mut found = Shared::default();
    let own = rustix::process::geteuid();
    for (names, _) in shared {
        if is_too_much {
            found.to_protect.extend(names.into_iter().map(Path::to_owned));
            continue;
        }
        // The other name may have gone since.
        let Ok(meta) = names[0].symlink_metadata() else { continue };
        let is_own = meta.uid() == own.as_raw();
        let may = |path: &Path, access| rustix::fs::access(path, access).is_ok();
        let can_be_replaced = |name: &&Path| {
            name.parent().is_some_and(|dir| may(dir, rustix::fs::Access::WRITE_OK))
                && may(name, rustix::fs::Access::READ_OK)
        };
        let names = names.into_iter();
        if meta.nlink() <= names.len() as u64 {
            continue;
        } else if (is_own || own.is_root()) && names.clone().all(|it| can_be_replaced(&it)) {
            found.to_copy.push(names.map(Path::to_owned).collect());
        } else {
            let is_open = |name: &&Path| is_own || may(name, rustix::fs::Access::WRITE_OK);
            found.to_protect.extend(names.filter(is_open).map(Path::to_owned));
        }
    }
    found.to_protect = gathered(found.to_protect, files);
    found
}

/// The directories that hold `paths`, as deep as leaves few enough of them. No grant is among them.
fn gathered(mut paths: BTreeSet<PathBuf>, files: &Files) -> BTreeSet<PathBuf> {
    let mut depth = paths.iter().map(|path| path.iter().count()).max().unwrap_or(0);
    while paths.len() > MOST_PROTECTED && depth > 1 {
        depth -= 1;
        let lift = |path: PathBuf| match path.parent() {
            Some(dir) if path.iter().count() > depth && files.rules.get(dir).is_none() => {
                dir.to_owned()
            }
            _ => path,
        };
        paths = paths.into_iter().map(lift).collect();
    }
    paths
}
