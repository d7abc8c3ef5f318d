//! What a commit may write in a git directory.
//!
//! git runs hooks and reads config from names that need not exist yet (`commondir`,
//! `config.worktree`, `rebase-merge/git-rebase-todo`), so what may be written is a list of names,
//! and everything else stays read-only. A name is plain data only if git takes no path from it.

use std::fs::DirEntry;

const SHARED_DATA: [&str; 2] = ["shallow", "gc.pid"];
/// git writes these in place. It never writes through one that holds a symbolic ref.
const WORKTREE_DATA: [&str; 9] = [
    "FETCH_HEAD",
    "MERGE_HEAD",
    "MERGE_MODE",
    "AUTO_MERGE",
    "COMMIT_EDITMSG",
    "MERGE_MSG",
    "SQUASH_MSG",
    "TAG_EDITMSG",
    "NOTES_EDITMSG",
];
const WORKTREE_REFS: [&str; 4] = ["ORIG_HEAD", "REVERT_HEAD", "CHERRY_PICK_HEAD", "REBASE_HEAD"];
/// The next commit copies the files that `MERGE_RR` names to and from `rr-cache`, and applies the
/// stash in `MERGE_AUTOSTASH` to the working tree.
const ACTED_ON_BY_A_COMMIT: [&str; 2] = ["MERGE_RR", "MERGE_AUTOSTASH"];

/// How a name in a git directory may be written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GitWrite {
    /// As a regular file, or as a directory inside a tree of data.
    Data { directory: bool },
    /// Only by the run that made it. The host's git renames its own to a checked name.
    Lock,
    /// Only by renaming a lock to it, if the contents pass a check.
    Checked(Checked),
    /// It can only be removed.
    Removal,
}

/// The files whose contents can steer git.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checked {
    Head,
    /// One in `refs` can also be a directory.
    Ref {
        directory: bool,
    },
    PackedRefs,
    Index {
        temporary: bool,
    },
}

impl GitWrite {
    pub fn may_be_directory(self) -> bool {
        matches!(
            self,
            Self::Data { directory: true } | Self::Checked(Checked::Ref { directory: true })
        )
    }

    /// Without `HEAD` git would look for a repository in the working tree, and the index is what
    /// the next one is checked against.
    pub fn may_be_removed(self) -> bool {
        !matches!(self, Self::Checked(Checked::Head | Checked::Index { temporary: false }))
    }

    /// How `name`, relative to a git directory, may be written, if at all.
    pub(super) fn of(name: &str, has_worktree: bool) -> Option<Self> {
        match name.split_once('/') {
            Some(("objects", rest)) => in_objects(rest),
            Some(("refs", _)) if name.ends_with(".lock") => Some(Self::Lock),
            Some(("refs", _)) if is_replacement(name.as_bytes()) => Some(Self::Removal),
            Some(("refs", _)) => Some(Self::Checked(Checked::Ref { directory: true })),
            Some(("logs", rest)) => in_logs(rest),
            Some(_) => None,
            None if name == "logs" => Some(Self::Data { directory: true }),
            None if name == "packed-refs.new" => Some(Self::Lock),
            None => match name.strip_suffix(".lock") {
                Some(base) if has_worktree && base.starts_with("next-index-") => Some(Self::Lock),
                Some(base) => at_top(base, has_worktree).and(Some(Self::Lock)),
                None => at_top(name, has_worktree),
            },
        }
    }
}

fn at_top(name: &str, has_worktree: bool) -> Option<GitWrite> {
    let checked = match name {
        _ if SHARED_DATA.contains(&name) => return Some(GitWrite::Data { directory: false }),
        "packed-refs" => Checked::PackedRefs,
        _ if !has_worktree => return None,
        _ if WORKTREE_DATA.contains(&name) => return Some(GitWrite::Data { directory: false }),
        _ if ACTED_ON_BY_A_COMMIT.contains(&name) => return Some(GitWrite::Removal),
        _ if WORKTREE_REFS.contains(&name) => Checked::Ref { directory: false },
        "HEAD" => Checked::Head,
        "index" => Checked::Index { temporary: false },
        _ if name.starts_with("index.stash.") => Checked::Index { temporary: true },
        _ => return None,
    };
    Some(GitWrite::Checked(checked))
}

fn in_objects(name: &str) -> Option<GitWrite> {
    // Some filesystems take other characters for these, or ignore them.
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/".contains(&byte));
    let name = name.to_ascii_lowercase();
    // Alternates and a multi-pack index hold paths, of objects anywhere on the host.
    if !is_plain || name.contains("alternates") {
        None
    } else if name.contains("multi-pack-index") {
        Some(GitWrite::Removal)
    } else {
        Some(GitWrite::Data { directory: true })
    }
}

/// `git gc` takes the name of each log for a ref's, and makes that path in the git directory.
fn in_logs(name: &str) -> Option<GitWrite> {
    if name == "refs" || name.starts_with("refs/") {
        return Some(GitWrite::Data { directory: true });
    }
    let base = name.strip_suffix(".lock").unwrap_or(name);
    let is_ref = ["HEAD", "AUTO_MERGE"].contains(&base) || WORKTREE_REFS.contains(&base);
    is_ref.then_some(GitWrite::Data { directory: false })
}

/// Whether the ref `name` makes git show and check out one object in place of another.
pub(super) fn is_replacement(name: &[u8]) -> bool {
    let mut parts = name.split(|&byte| byte == b'/');
    parts.nth(1).is_some_and(|part| part.eq_ignore_ascii_case(b"replace"))
}

/// Whether `entry` of a git directory has a name and type that git gives to one.
pub(super) fn is_gits(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy().into_owned();
    let name = name.strip_suffix(".lock").unwrap_or(&name);
    let directories = [
        "objects",
        "refs",
        "logs",
        "reftable",
        "rr-cache",
        "worktrees",
        "modules",
        "hooks",
        "info",
        "branches",
        "lfs",
        "sequencer",
        "rebase-merge",
        "rebase-apply",
    ];
    let files = ["config", "config.worktree", "description", "gc.log", "packed-refs.new"];
    match entry.file_type() {
        Ok(kind) if kind.is_dir() => directories.contains(&name),
        // What a link leads to is not granted by its being here.
        Ok(kind) if kind.is_symlink() => true,
        _ => {
            at_top(name, true).is_some()
                || files.contains(&name)
                || name.ends_with("MSG")
                || name.starts_with("sharedindex.")
        }
    }
}
