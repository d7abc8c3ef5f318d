//! What a run may write in a git directory, and where that lands.
//!
//! The host's git sees only what is plain data or has passed a check. Whatever else git writes can
//! hold commands and paths, as the steps of a rebase do, and is private to the project's runs.
//! What git obeys without being asked stays read-only.

use std::fs::DirEntry;

const SHARED_DATA: [&str; 3] = ["shallow", "gc.pid", "gc.log"];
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
const CHECKED: [&str; 5] = ["HEAD", "index", "packed-refs", "config", "config.worktree"];
/// Each holds the state of one unfinished command.
pub const STATE_DIRECTORIES: [&str; 4] =
    ["rebase-merge", "rebase-apply", "sequencer", "NOTES_MERGE_WORKTREE"];
/// Two numbers. `git am` takes its directory for a stray one unless these are regular files.
pub const COUNTERS: [&str; 2] = ["rebase-apply/next", "rebase-apply/last"];
const RESOLUTIONS: &str = "rr-cache";
const DIRECTORIES: [&str; 11] = [
    "objects",
    "refs",
    "logs",
    "reftable",
    "worktrees",
    "modules",
    "hooks",
    "info",
    "branches",
    "remotes",
    "lfs",
];
/// Even a link that leads nowhere would stop the host's git, or change what it does.
const FIXED_FILES: [&str; 4] = ["commondir", "gitdir", "locked", "description"];

/// How a name in a git directory may be written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GitWrite {
    /// As a regular file, or as a directory inside a tree of data.
    Data { directory: bool },
    /// Only by the run that made it. The host's git renames its own to a checked name.
    Lock,
    /// Only by renaming or linking another file to it, if the contents pass a check.
    Checked(Checked),
    /// It can only be removed.
    Removal,
    /// A file's contents are kept where the host's git does not find them.
    Private { directory: bool },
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
    Table,
    TableList,
    Index,
    Config,
    Object(Object),
}

/// The files that are named after their contents.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Object {
    Loose,
    Pack,
    PackIndex,
    Lfs,
}

impl Checked {
    /// Whether changing it can change a ref.
    pub fn holds_refs(self) -> bool {
        matches!(
            self,
            Self::Head | Self::Ref { .. } | Self::PackedRefs | Self::Table | Self::TableList
        )
    }
}

impl GitWrite {
    pub fn may_be_directory(self) -> bool {
        matches!(
            self,
            Self::Data { directory: true }
                | Self::Private { directory: true }
                | Self::Checked(Checked::Ref { directory: true })
        )
    }

    /// Without `HEAD` git would look for a repository in the working tree, and the index and the
    /// config are what the next ones are checked against.
    pub fn may_be_removed(self) -> bool {
        !matches!(
            self,
            Self::Checked(Checked::Head | Checked::Index | Checked::Config | Checked::TableList)
        )
    }

    /// How `name`, relative to a git directory, may be written, if at all.
    pub(super) fn of(name: &str, has_worktree: bool) -> Option<Self> {
        let data = Some(Self::Data { directory: true });
        let (top, rest) =
            name.split_once('/').map_or((name, None), |(top, rest)| (top, Some(rest)));
        match (top, rest) {
            ("logs" | "lfs" | "info", None) => data,
            ("objects", Some(rest)) => in_objects(rest),
            ("refs", Some(_)) if name.ends_with(".lock") => Some(Self::Lock),
            ("refs", Some(_)) if is_replacement(name.as_bytes()) => Some(Self::Removal),
            ("refs", Some(_)) => Some(Self::Checked(Checked::Ref { directory: true })),
            ("reftable", Some(rest)) => in_reftable(rest),
            ("logs", Some(rest)) => in_logs(rest),
            ("lfs", Some(rest)) => in_lfs(rest),
            ("info", Some("exclude" | "sparse-checkout")) => Some(Self::Data { directory: false }),
            ("info", Some("sparse-checkout.lock")) => Some(Self::Lock),
            // `gc` expires the logs of every worktree.
            ("worktrees", Some(rest)) => match rest.split_once('/')?.1 {
                "HEAD.lock" => Some(Self::Lock),
                "logs/HEAD" | "logs/HEAD.lock" => Some(Self::Data { directory: false }),
                _ => None,
            },
            _ if COUNTERS.contains(&name) && has_worktree => Some(Self::Data { directory: false }),
            (RESOLUTIONS, _) => Some(Self::Private { directory: true }),
            _ if STATE_DIRECTORIES.contains(&top) && has_worktree => {
                Some(Self::Private { directory: true })
            }
            (_, Some(_)) => None,
            _ if name.ends_with(".lock") || name == "packed-refs.new" => Some(Self::Lock),
            _ => at_top(name, has_worktree),
        }
    }
}

/// Whether a file of the host's at the private `name` is git's state, which a run may take over.
pub fn is_state(name: &str) -> bool {
    name.contains('/') || name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_')
}

/// Some filesystems take other characters for these, or ignore them.
fn is_plain(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/".contains(&byte))
        && !name.ends_with('.')
}

fn is_known(name: &str) -> bool {
    let lists = [
        &SHARED_DATA[..],
        &WORKTREE_DATA,
        &WORKTREE_REFS,
        &CHECKED,
        &STATE_DIRECTORIES,
        &DIRECTORIES,
        &FIXED_FILES,
    ];
    lists.concat().iter().chain([&RESOLUTIONS]).any(|known| known.eq_ignore_ascii_case(name))
}

fn at_top(name: &str, has_worktree: bool) -> Option<GitWrite> {
    let checked = match name {
        _ if SHARED_DATA.contains(&name) => return Some(GitWrite::Data { directory: false }),
        "packed-refs" => Checked::PackedRefs,
        "config" => Checked::Config,
        _ if name.starts_with("shallow_") && is_plain(name) => {
            return Some(GitWrite::Private { directory: false });
        }
        _ if !has_worktree => return None,
        _ if WORKTREE_DATA.contains(&name) => return Some(GitWrite::Data { directory: false }),
        _ if WORKTREE_REFS.contains(&name) => Checked::Ref { directory: false },
        "HEAD" => Checked::Head,
        "index" => Checked::Index,
        "config.worktree" => Checked::Config,
        _ if is_known(name) || !is_plain(name) || name.to_ascii_lowercase().ends_with(".lock") => {
            return None;
        }
        _ => return Some(GitWrite::Private { directory: false }),
    };
    Some(GitWrite::Checked(checked))
}

fn is_hex(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn in_objects(name: &str) -> Option<GitWrite> {
    let lower = name.to_ascii_lowercase();
    let object = match lower.split_once('/') {
        // Alternates and a multi-pack index hold paths, of objects anywhere on the host.
        _ if !is_plain(name) || lower.contains("alternates") => return None,
        // A commit-graph can say that a commit has another tree.
        _ if lower.contains("multi-pack-index") || lower.contains("commit-graph") => {
            return Some(GitWrite::Removal);
        }
        Some(("pack", file)) if file.ends_with(".pack") => Object::Pack,
        Some(("pack", file)) if file.ends_with(".idx") => Object::PackIndex,
        Some((fan, file)) if fan.len() == 2 && [38, 62].contains(&file.len()) && is_hex(file) => {
            Object::Loose
        }
        _ => return Some(GitWrite::Data { directory: true }),
    };
    Some(GitWrite::Checked(Checked::Object(object)))
}

fn in_lfs(name: &str) -> Option<GitWrite> {
    let file = name.rsplit('/').next()?;
    if name.to_ascii_lowercase().starts_with("objects/") && file.len() == 64 && is_hex(file) {
        return Some(GitWrite::Checked(Checked::Object(Object::Lfs)));
    }
    (is_plain(name) || name.starts_with("cache/")).then_some(GitWrite::Data { directory: true })
}

/// Whether `tables.list` may have `name`.
pub(super) fn is_table(name: &str) -> bool {
    is_plain(name) && !name.contains('/') && name.to_ascii_lowercase().ends_with(".ref")
}

fn in_reftable(name: &str) -> Option<GitWrite> {
    match name {
        "tables.list" => Some(GitWrite::Checked(Checked::TableList)),
        _ if !is_plain(name) || name.contains('/') || name.eq_ignore_ascii_case("tables.list") => {
            None
        }
        _ if name.to_ascii_lowercase().ends_with(".lock") => Some(GitWrite::Lock),
        _ if is_table(name) => Some(GitWrite::Checked(Checked::Table)),
        _ => Some(GitWrite::Data { directory: false }),
    }
}

/// `git gc` takes the name of each log for a ref's, and makes that path in the git directory.
fn in_logs(name: &str) -> Option<GitWrite> {
    if name == "refs" || name.starts_with("refs/") {
        return Some(GitWrite::Data { directory: true });
    }
    let base = name.strip_suffix(".lock").unwrap_or(name);
    is_root_ref(base).then_some(GitWrite::Data { directory: false })
}

/// Whether `name` is a ref outside `refs` that git does nothing with unasked.
pub(super) fn is_root_ref(name: &str) -> bool {
    ["HEAD", "AUTO_MERGE"].contains(&name)
        || WORKTREE_REFS.contains(&name)
        || name.starts_with("BISECT_") && is_state(name) && !name.contains('/')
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
    match entry.file_type() {
        Ok(kind) if kind.is_dir() => {
            DIRECTORIES.contains(&name) || STATE_DIRECTORIES.contains(&name) || name == RESOLUTIONS
        }
        // What a link leads to is not granted by its being here.
        Ok(kind) if kind.is_symlink() => true,
        _ => {
            [&SHARED_DATA[..], &WORKTREE_DATA, &WORKTREE_REFS, &CHECKED, &FIXED_FILES]
                .concat()
                .contains(&name)
                || ["MERGE_", "BISECT_", "sharedindex.", "packed-refs."]
                    .iter()
                    .any(|it| name.starts_with(it))
                || name.ends_with("MSG")
        }
    }
}
