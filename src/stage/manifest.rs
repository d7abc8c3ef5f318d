//! `stage.json`: what a stage covers, and the changes in it. docs/staging.md describes the format.

use crate::policy::git::{Git, GitDir, GitWrite};
use crate::profile::{Digest, GitAccess};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

pub const FORMAT: &str = "stockade-stage";
pub const VERSION: u32 = 1;

/// An absolute path with no `..`, stored percent-encoded because a name can be any bytes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct StoredPath(pub PathBuf);

impl From<StoredPath> for String {
    fn from(path: StoredPath) -> Self {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        percent_encode(path.0.as_os_str().as_bytes(), ESCAPED).to_string()
    }
}

impl TryFrom<String> for StoredPath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let path = PathBuf::from(OsString::from_vec(percent_decode_str(&text).collect()));
        let is_real =
            path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        is_real.then_some(Self(path)).ok_or("a path is not absolute")
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub format: String,
    pub version: u32,
    /// When a run began whose changes have not been listed yet, in nanoseconds since 1970.
    pub running_since: Option<i64>,
    pub layers: Vec<Layer>,
}

/// The changes to one writable grant. Its files are in `layers/INDEX/upper`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layer {
    pub root: StoredPath,
    /// Never written by `apply`.
    pub protected: BTreeSet<StoredPath>,
    /// Git directories, of which only what a commit writes is applied, and whether each has a worktree.
    pub git: Vec<(StoredPath, bool)>,
    /// Parents come before their children.
    pub entries: Vec<Entry>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub path: StoredPath,
    /// What the real tree had when the change was made.
    pub before: Option<State>,
    pub after: Option<State>,
    /// The real file was changed while the run had its own copy.
    pub is_stale: bool,
}

/// What is at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum State {
    File {
        mode: u32,
        digest: Digest,
    },
    Directory {
        mode: u32,
    },
    /// The digest is of its text.
    Link {
        digest: Digest,
    },
    /// A socket, FIFO or device of the real tree's. None is ever brought from a stage.
    Special,
}

impl State {
    pub fn is_directory(state: Option<Self>) -> bool {
        matches!(state, Some(Self::Directory { .. }))
    }
}

impl Layer {
    pub fn git(&self) -> Git {
        let dirs = self.git.iter().map(|(path, has_worktree)| GitDir {
            path: path.0.clone(),
            has_worktree: *has_worktree,
        });
        Git { access: GitAccess::Commit, dirs: dirs.collect() }
    }

    /// Whether `entry` is one that `apply` may make.
    pub fn permits(&self, entry: &Entry) -> bool {
        let (path, git): (&Path, _) = (&entry.path.0, self.git());
        let is_kept = State::is_directory(entry.before) && State::is_directory(entry.after);
        let mut fixed = self.protected.iter().chain(self.git.iter().map(|(dir, _)| dir));
        let is_git_data = || match (git.write(path), entry.after) {
            (Some(GitWrite::Data { .. }), None) | (Some(_), Some(State::File { .. })) => true,
            (write, after) => {
                write == Some(GitWrite::Data { directory: true }) && State::is_directory(after)
            }
        };
        path.starts_with(&self.root.0)
            && (is_kept || path != self.root.0 && !fixed.any(|fixed| fixed.0.starts_with(path)))
            && !self.protected.iter().any(|protected| path.starts_with(&protected.0))
            && (git.dir_of(path).is_none() || is_git_data())
    }
}
