//! `stage.json`: what a stage covers, and the changes in it. docs/staging.md describes the format.

use super::tree::{self, State};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use stockade_policy::git::{Git, GitDir};
use stockade_policy::profile::{Digest, GitAccess};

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
        if is_real { Ok(Self(path)) } else { Err("a path is not absolute") }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub format: String,
    pub version: u32,
    /// When a run began whose changes have not been listed yet, in nanoseconds since 1970.
    pub running_since: Option<i64>,
    pub layers: Vec<StagedTree>,
}

/// The changes to one writable grant. Its files are in `layers/INDEX/upper`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StagedTree {
    pub root: StoredPath,
    /// Never written by `apply`.
    pub protected: BTreeSet<StoredPath>,
    /// Not written either, by whoever has the stage open now.
    #[serde(skip)]
    pub withheld: BTreeSet<StoredPath>,
    /// Git directories, of which only what a commit writes is applied, and whether each has a worktree.
    pub git: Vec<(StoredPath, bool)>,
    /// What each of those had staged in its index when the layer's own was made.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub indexes: BTreeMap<StoredPath, Digest>,
    /// Every path that the layer covers. Parents come before their children.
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
    /// The layer hides all that the real tree has below this.
    pub is_opaque: bool,
    /// An apply began on this and may not have finished.
    pub is_applying: bool,
}

impl Entry {
    /// False for a path that is in the layer only as a copy, such as the directory of a new file.
    pub fn is_change(&self) -> bool {
        self.before != self.after || self.is_applying
    }
}

impl StagedTree {
    pub fn new(root: &Path) -> Self {
        Self {
            root: StoredPath(root.into()),
            protected: BTreeSet::new(),
            withheld: BTreeSet::new(),
            git: Vec::new(),
            indexes: BTreeMap::new(),
            entries: Vec::new(),
        }
    }

    pub fn git(&self) -> Git {
        let dirs = self.git.iter().map(|(path, has_worktree)| GitDir {
            path: path.0.clone(),
            has_worktree: *has_worktree,
        });
        Git { access: GitAccess::Commit, dirs: dirs.collect(), ..Git::default() }
    }
}

impl Manifest {
    pub fn read(path: &Path) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: String,
            version: u32,
        }
        let mut bytes = Vec::new();
        if tree::lstat(path)?.is_some_and(|meta| meta.is_file()) {
            tree::open(path)?.take(1 << 30).read_to_end(&mut bytes)?;
        }
        let header = serde_json::from_slice::<Header>(&bytes).ok();
        let cause = match header.filter(|header| header.format == FORMAT) {
            Some(Header { version: VERSION, .. }) => return Ok(serde_json::from_slice(&bytes)?),
            Some(Header { version, .. }) => format!(
                "it is in format {version}, and this stockade reads format {VERSION}; use a newer one"
            ),
            None => "it is not a stage, and only an empty directory can become one".into(),
        };
        Err(io::Error::other(cause))
    }

    pub fn changes(&self) -> impl Iterator<Item = &Path> {
        let entries = self.layers.iter().flat_map(|layer| &layer.entries);
        entries.filter(|entry| entry.is_change()).map(|entry| &*entry.path.0)
    }
}
