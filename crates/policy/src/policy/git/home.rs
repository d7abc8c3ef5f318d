//! Where stockade keeps what is its own of a repository.

use crate::policy::digest;
use crate::policy::paths::Node;
use crate::policy::project::used_profiles::state_dir;
use serde::{Deserialize, Serialize};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The places that belong to one git directory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GitHome {
    #[serde(with = "crate::policy::project::stored::path")]
    pub git_dir: PathBuf,
    /// No run can read here, but for its own `private`.
    #[serde(with = "crate::policy::project::stored::path")]
    pub dir: PathBuf,
    /// Where links to private files lead. In a run it shows `private`, and on the host it has no file.
    #[serde(with = "crate::policy::project::stored::path")]
    pub view: PathBuf,
}

impl GitHome {
    /// Holds the `dir` of every repository.
    pub fn parent(state: &Path) -> PathBuf {
        state.join("git")
    }

    /// A repository that is moved keeps its places, and a new one at the same path gets others.
    pub fn of(git_dir: &Path) -> std::io::Result<Self> {
        Self::within(&state_dir(), git_dir)
    }

    pub(crate) fn within(state: &Path, git_dir: &Path) -> std::io::Result<Self> {
        let node = Node::from(&git_dir.metadata()?);
        let path = if node.birth == 0 { git_dir.as_os_str().as_bytes() } else { b"" };
        let key = [format!("{} {} ", node.inode, node.birth).as_bytes(), path].concat();
        let name = hex::encode(&digest::of_bytes(&key).0[..8]);
        let state = crate::policy::paths::Resolver::default().resolve(state)?.path;
        Ok(Self {
            git_dir: git_dir.into(),
            dir: Self::parent(&state).join(&name),
            view: state.join("git-view").join(name),
        })
    }

    pub fn private(&self) -> PathBuf {
        self.dir.join("private")
    }
}
