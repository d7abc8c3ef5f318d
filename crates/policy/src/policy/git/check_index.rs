//! Checking a new index. git believes the paths in one: `commit -a` reads each, `checkout .` writes
//! each, and `status` enters each submodule and obeys its config.

use super::config::Config;
use super::index::{self, Entry, Index};
use super::objection::{Objection, shown, unchecked};
use super::objects::Objects;
use super::{Guarded, common_dir, hash_len, read, working_tree};
use crate::policy::paths::Recorder;
use rustix::fs::{Mode, OFlags};
use sha2::Digest;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Those from which git takes no path that is not checked here. The untracked cache names
/// directories for git to list, and a split index has entries elsewhere. git finds `IEOT` only by
/// way of `EOIE`.
const EXTENSIONS: [&[u8]; 5] = [b"TREE", b"REUC", b"FSMN", b"sdir", b"IEOT"];

/// Whether `contents` may become an index of the git directory `dir`.
pub(super) fn check(
    dir: &Path,
    contents: &[u8],
    guarded: &[Guarded],
    objects: &dyn Fn() -> Objects,
) -> Result<(), Objection> {
    let hash_len = hash_len(&Recorder::default(), dir).map_err(unchecked)?;
    let new = Index::parse(contents, hash_len).ok_or("is malformed")?;
    if let Some((name, _)) = new.extensions.iter().find(|(name, _)| !EXTENSIONS.contains(name)) {
        return Err(format!("has the extension {}, which cannot be checked", shown(name)));
    }
    // git looks for this one from the end, and it can send git to entries other than those read here.
    for from_end in [32 + hash_len, 12 + 2 * hash_len] {
        let at = contents.len().checked_sub(from_end);
        if at.is_some_and(|at| contents[at..].starts_with(b"EOIE")) {
            return Err("is malformed".into());
        }
    }
    let tree = Tree::of(dir, guarded).map_err(unchecked)?;
    let [entries, resolved] = [new.entries, new.resolved].map(|it| tree.unusual(it));
    if entries.is_empty() && resolved.is_empty() {
        return Ok(());
    }
    with_standing_index(dir, |old| {
        let submodules = submodules_of(&old);
        let [old_entries, old_resolved] = [old.entries, old.resolved].map(|it| tree.unusual(it));
        let mut standing = HashSet::from_iter(tree.expanded(&old_entries, &entries, objects)?);
        let mut new = tree.expanded(&entries, &old_entries, objects)?;
        // An entry can become a resolved one unjudged, and not the reverse.
        for more in [old_resolved, Vec::new()] {
            for entry in new.iter().filter(|it| !standing.contains(it)) {
                tree.check_change(entry, &submodules, &standing)?;
            }
            standing.extend(more);
            new = resolved.clone();
        }
        Ok(())
    })
}

/// Whether `HEAD` may go from the commit `old` to `new` in the git directory `dir`.
pub(super) fn check_head(
    dir: &Path,
    old: Option<&[u8]>,
    new: &[u8],
    guarded: &[Guarded],
    objects: &Objects,
) -> Result<(), Objection> {
    let tree = Tree::of(dir, guarded).map_err(unchecked)?;
    let old = old.and_then(|id| objects.commit(id).ok()).map(|commit| commit.tree);
    let is_guarded = |path: &[u8]| tree.guards(path).next().is_some();
    let changes = objects.changes(old.as_deref(), &objects.commit(new)?.tree, b"", is_guarded)?;
    if changes.is_empty() {
        return Ok(());
    }
    with_standing_index(dir, |index| {
        let submodules = submodules_of(&index);
        let staged = tree.expanded(&tree.unusual(index.entries), &[], &|| objects.clone())?;
        let staged: HashSet<_> = staged.iter().map(|it| (&it.path, it.mode, &it.id)).collect();
        let mut unstaged =
            changes.iter().filter(|it| !staged.contains(&(&it.path, it.mode, &it.id)));
        unstaged.try_for_each(|entry| tree.check_change(entry, &submodules, &HashSet::new()))
    })
}

fn with_standing_index(
    dir: &Path,
    judge: impl FnOnce(Index) -> Result<(), Objection>,
) -> Result<(), Objection> {
    match read::open(&Recorder::default(), &dir.join("index")).map_err(unchecked)? {
        Some(file) => index::inspect(&Recorder::default(), dir, &file, judge).map_err(unchecked)?,
        None => judge(Index::default()),
    }
}

fn submodules_of(index: &Index) -> HashSet<Vec<u8>> {
    index
        .entries
        .iter()
        .filter(|entry| entry.is_submodule())
        .map(|entry| entry.path.to_vec())
        .collect()
}

/// Whether `path` stays in the working tree and out of every `.git`, under any of its spellings.
fn is_in_tree(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').all(|part| {
        if part.first().is_some_and(|byte| !b".gG".contains(byte)) {
            return true;
        }
        let is_dot_git = [&b".git"[..], b"git~1"].iter().any(|name| {
            part.split_at_checked(name.len()).is_some_and(|(start, rest)| {
                start.eq_ignore_ascii_case(name) && rest.iter().all(|byte| b". ".contains(byte))
            })
        });
        !matches!(part, b"" | b"." | b"..") && !is_dot_git
    })
}

/// A working tree, and what the run cannot change in it.
struct Tree {
    top: PathBuf,
    /// Relative to the top, and empty for all of it.
    guarded: Vec<Guarded>,
    heeds_modes: bool,
}

impl Tree {
    fn of(dir: &Path, guarded: &[Guarded]) -> crate::error::Result<Self> {
        let recorder = Recorder::default();
        let top = working_tree(&recorder, dir)?;
        let mut within = Vec::new();
        for guard in guarded {
            if let Ok(path) = guard.path.strip_prefix(&top) {
                within.push(Guarded { path: path.into(), ..*guard });
            } else if top.starts_with(&guard.path) {
                within.push(Guarded { path: PathBuf::new(), ..*guard });
            }
        }
        let config = Config::read(&recorder, &common_dir(&recorder, dir)?.join("config"))?;
        let heeds_modes = config.get("core.filemode") != Some("false".as_ref());
        Ok(Self { top, guarded: within, heeds_modes })
    }

    /// Those of `entries` that are not plain files and links which the run could write itself.
    fn unusual<'a>(&self, mut entries: Vec<Entry<'a>>) -> Vec<Entry<'a>> {
        entries.retain(|entry| {
            !(entry.is_file() || entry.is_link())
                || !is_in_tree(&entry.path)
                || self.guards(&entry.path).next().is_some()
        });
        entries
    }

    /// `entries`, with what is unusual in each directory of a sparse index in place of that. The
    /// directories that are among `others` too are left out.
    fn expanded<'a>(
        &self,
        entries: &[Entry<'a>],
        others: &[Entry],
        objects: &dyn Fn() -> Objects,
    ) -> Result<Vec<Entry<'a>>, Objection> {
        let others: HashSet<_> =
            others.iter().filter(|it| it.is_directory()).map(|it| (&*it.path, &*it.id)).collect();
        let mut expanded = Vec::new();
        let mut opened = None;
        for entry in entries {
            if !entry.is_directory() || !entry.path.ends_with(b"/") {
                expanded.push(entry.clone());
            } else if !others.contains(&(&*entry.path, &*entry.id)) {
                let inside = opened.get_or_insert_with(objects).changes(
                    None,
                    &entry.id,
                    &entry.path,
                    |_| true,
                )?;
                expanded.extend(self.unusual(inside));
            }
        }
        Ok(expanded)
    }

    /// The guarded paths that git would touch by writing `path`: those that are it, hold it, or are
    /// in a directory that it would replace.
    fn guards(&self, path: &[u8]) -> impl Iterator<Item = &Guarded> {
        self.guarded.iter().filter(move |guard| {
            let guard = guard.path.as_os_str().as_bytes();
            let (short, long) =
                if guard.len() < path.len() { (guard, path) } else { (path, guard) };
            let (start, rest) = long.split_at(short.len());
            short.is_empty()
                || matches!(rest, [] | [b'/', ..])
                    && start.eq_ignore_ascii_case(short)
                    && (start == short || self.is_same_file(start, short))
        })
    }

    /// Some filesystems ignore case.
    fn is_same_file(&self, one: &[u8], other: &[u8]) -> bool {
        let identity = |name| {
            let meta = self.top.join(OsStr::from_bytes(name)).symlink_metadata().ok()?;
            Some((meta.dev(), meta.ino()))
        };
        identity(one).is_some_and(|it| Some(it) == identity(other))
    }

    /// Judges an entry that is not ordinary, and that the standing index lacks.
    fn check_change(
        &self,
        entry: &Entry,
        submodules: &HashSet<Vec<u8>>,
        standing: &HashSet<Entry>,
    ) -> Result<(), Objection> {
        let name = shown(&entry.path);
        if entry.is_submodule() {
            let is_known = submodules.contains(&*entry.path);
            return if is_known { Ok(()) } else { Err(format!("adds a submodule, {name}")) };
        }
        if !entry.is_file() && !entry.is_link() {
            return Err(format!("has {name}, which is no file"));
        }
        if !is_in_tree(&entry.path) {
            return Err(format!("names {name}, which is outside the working tree"));
        }
        if self.guards(&entry.path).any(|guard| !guard.is_readable) {
            return Err(format!("names {name}, which is denied"));
        }
        // A sparse checkout only stops git from looking at a file.
        let is_same =
            |it: &Entry| (&it.path, it.mode, &it.id) == (&entry.path, entry.mode, &entry.id);
        if self.describes_file(entry) != Some(true)
            && !standing.iter().any(|it| entry.is_skipped() && is_same(it) && !it.is_conflicted())
        {
            return Err(format!("would change {name}, which is protected"));
        }
        Ok(())
    }

    /// Whether `entry` is what `git add` makes of the file that is there now.
    fn describes_file(&self, entry: &Entry) -> Option<bool> {
        let path = self.top.join(OsStr::from_bytes(&entry.path));
        let parent = path.parent()?;
        if parent.canonicalize().ok()? != parent {
            return None;
        }
        if entry.is_link() {
            return Some(is_blob(&entry.id, &path.read_link().ok()?.into_os_string().into_vec()));
        }
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(&path, flags, Mode::empty()).ok()?);
        let meta = file.metadata().ok().filter(|meta| meta.is_file())?;
        if self.heeds_modes && (meta.mode() ^ entry.mode) & 0o100 != 0 {
            return Some(false);
        }
        let contents = read::contents(&file, read::MAX_BYTES).ok()?;
        Some(is_blob(&entry.id, &contents) || is_blob(&entry.id, &without_crlf(&contents)))
    }
}

pub(super) fn is_blob(id: &[u8], contents: &[u8]) -> bool {
    let header = format!("blob {}\0", contents.len());
    if id.len() == 32 {
        sha2::Sha256::new().chain_update(header).chain_update(contents).finalize()[..] == *id
    } else {
        sha1::Sha1::new().chain_update(header).chain_update(contents).finalize()[..] == *id
    }
}

/// As git stores a text.
pub(super) fn without_crlf(contents: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(contents.len());
    for &byte in contents {
        if byte == b'\n' && text.last() == Some(&b'\r') {
            text.pop();
        }
        text.push(byte);
    }
    text
}
