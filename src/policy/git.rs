//! The working directory's git repository: where its parts are, and what a commit may write.
//!
//! git runs hooks and reads config from names that need not exist yet (`commondir`,
//! `config.worktree`, `rebase-merge/git-rebase-todo`), so what may be written is a list of names,
//! and everything else in a git directory stays read-only.

use super::Policy;
use super::files::Access;
use super::grants::Grants;
use crate::error::Result;
use crate::profile::{GitAccess, Origin, read_text};
use std::path::{Component, Path, PathBuf};

const MAX_SUBMODULES: usize = 1024;

/// Trees that hold only data.
const DATA_TREES: [&str; 5] = ["objects", "refs", "logs", "reftable", "rr-cache"];
const SHARED_FILES: [&str; 4] = ["packed-refs", "packed-refs.new", "shallow", "gc.pid"];
const WORKTREE_FILES: [&str; 12] = [
    "index",
    "HEAD",
    "ORIG_HEAD",
    "FETCH_HEAD",
    "MERGE_HEAD",
    "REVERT_HEAD",
    "CHERRY_PICK_HEAD",
    "REBASE_HEAD",
    "AUTO_MERGE",
    "MERGE_MODE",
    "MERGE_RR",
    "MERGE_AUTOSTASH",
];

/// How a name in a git directory may be written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GitWrite {
    /// As a regular file, or as a directory inside a tree of data.
    Data { directory: bool },
    /// Only by replacing it with a valid one: with a broken `HEAD`, git would look for a
    /// repository in the working tree instead.
    Head,
    /// Only by replacing it with one that adds no submodule: `git status` enters each submodule
    /// and obeys its config.
    Index,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GitDir {
    pub path: PathBuf,
    /// False for the main repository of a linked worktree, whose `HEAD` and index are not ours.
    pub has_worktree: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Git {
    pub access: GitAccess,
    pub dirs: Vec<GitDir>,
}

impl Git {
    /// Finds the repository of `cwd`, and adds the rules that it needs.
    pub(super) fn discover(access: GitAccess, cwd: &Path, grants: &mut Grants) -> Result<Self> {
        let mut git = Self { access, dirs: Vec::new() };
        let dot_git = cwd.join(".git");
        let Ok(meta) = dot_git.symlink_metadata() else { return Ok(git) };
        if access == GitAccess::None {
            return Ok(git);
        }
        if meta.is_dir() {
            git.dirs.push(GitDir { path: dot_git, has_worktree: true });
        } else if let Some(own) = pointed_at(&dot_git) {
            grants.add(&own, Access::Protect, Origin::implied("the git directory"), true)?;
            if !grants.is_untrusted(&own)
                && let Some(common) = vouching_repository(&own, cwd)
            {
                grants.add(&common, Access::Read, Origin::implied("the git directory"), true)?;
                git.dirs.push(GitDir { has_worktree: true, path: own.clone() });
                git.dirs.extend(
                    (common != own).then_some(GitDir { path: common, has_worktree: false }),
                );
            }
        }
        git.add_submodules(cwd, grants)?;
        // The innermost directory that holds a path is the one that it belongs to.
        git.dirs.sort_by(|a, b| b.path.cmp(&a.path));
        Ok(git)
    }

    fn add_submodules(&mut self, top: &Path, grants: &mut Grants) -> Result<()> {
        let mut trees = vec![top.to_owned()];
        for _ in 0..MAX_SUBMODULES {
            let Some(tree) = trees.pop() else { break };
            let list = tree.join(".gitmodules");
            let mut protect = |path: &Path| {
                grants.add(
                    path,
                    Access::Protect,
                    Origin::implied("a git submodule's pointer"),
                    false,
                )
            };
            let paths = setting(&list, "path");
            if !paths.is_empty() {
                protect(&list)?;
            }
            let stays_below = |path: &&PathBuf| {
                path.components().all(|part| matches!(part, Component::Normal(_)))
                    && !path.as_os_str().is_empty()
            };
            for submodule in paths.iter().filter(stays_below).map(|path| tree.join(path)) {
                let dot_git = submodule.join(".git");
                if dot_git.symlink_metadata().is_err() {
                    // Not checked out. A repository planted here would be entered by git.
                    protect(&submodule)?;
                    continue;
                }
                protect(&dot_git)?;
                let is_ours = |own: &PathBuf| {
                    self.dirs.iter().any(|dir| own.starts_with(dir.path.join("modules")))
                };
                let embedded =
                    dot_git.canonicalize().ok().filter(|it| *it == dot_git && it.is_dir());
                if let Some(path) = embedded.or_else(|| pointed_at(&dot_git).filter(is_ours)) {
                    self.dirs.push(GitDir { path, has_worktree: true });
                }
                trees.push(submodule);
            }
        }
        Ok(())
    }

    /// The git directory that the real path `path` is in.
    pub fn dir_of(&self, path: &Path) -> Option<&GitDir> {
        self.dirs.iter().find(|dir| path.starts_with(&dir.path))
    }

    /// How a commit may write the real path `path`, if at all.
    pub fn write(&self, path: &Path) -> Option<GitWrite> {
        let dir = self.dir_of(path)?;
        let name = path.strip_prefix(&dir.path).ok()?.to_str()?;
        if let Some((tree, rest)) = name.split_once('/') {
            // Alternates would point git at objects elsewhere on the host.
            let is_data = DATA_TREES.contains(&tree) && !rest.to_lowercase().contains("alternates")
                || tree == "refs"
                || tree == "logs";
            return is_data.then_some(GitWrite::Data { directory: true });
        }
        let base = name.strip_suffix(".lock").unwrap_or(name);
        let of_worktree = WORKTREE_FILES.contains(&base)
            || base.ends_with("MSG")
            || base.starts_with("index.stash.")
            || base.starts_with("next-index-");
        match name {
            "logs" | "rr-cache" => Some(GitWrite::Data { directory: true }),
            _ if SHARED_FILES.contains(&base) => Some(GitWrite::Data { directory: false }),
            _ if !dir.has_worktree => None,
            "HEAD" => Some(GitWrite::Head),
            "index" => Some(GitWrite::Index),
            _ => of_worktree.then_some(GitWrite::Data { directory: false }),
        }
    }
}

impl Policy {
    /// The repository's `info/exclude` with the denied paths added. git cannot read those, and
    /// `git add -A` would stop at the first.
    pub(crate) fn git_excludes(&self) -> Option<(PathBuf, Vec<u8>)> {
        let denied = self.files.below(&self.cwd).filter(|(_, rule)| rule.access == Access::Deny);
        let names: Vec<&str> =
            denied.filter_map(|(path, _)| path.strip_prefix(&self.cwd).ok()?.to_str()).collect();
        let file = self.git.dirs.last().filter(|_| !names.is_empty())?.path.join("info/exclude");
        let is_read_only = matches!(self.files.access(&file), Some(Access::Read | Access::Protect));
        let mut text = read_text(&file)
            .ok()
            .filter(|_| is_read_only && file.canonicalize().is_ok_and(|it| it == file))?;
        for name in names.into_iter().filter(|name| !name.contains('\n')) {
            text.push_str("\n/");
            text.extend(name.chars().flat_map(|c| [(c != '/').then_some('\\'), Some(c)]).flatten());
        }
        Some((file, (text + "\n").into()))
    }
}

/// The real path that the pointer file `file` names.
fn pointed_at(file: &Path) -> Option<PathBuf> {
    let text = read_text(file).ok()?;
    let text = text.strip_prefix("gitdir:").unwrap_or(&text).trim();
    file.parent()?.join(text).canonicalize().ok()
}

/// The repository that `own` belongs to, if `own` points back at `worktree`. A run can write the
/// pointer in the worktree, but not the one that comes back.
fn vouching_repository(own: &Path, worktree: &Path) -> Option<PathBuf> {
    let parent = own.parent()?;
    if parent.ends_with("worktrees") && pointed_at(&own.join("gitdir"))? == worktree.join(".git") {
        return Some(parent.parent()?.to_owned());
    }
    let back = setting(&own.join("config"), "worktree").pop()?;
    (own.join(back).canonicalize().ok()? == worktree).then(|| own.to_owned())
}

/// Every value of `key`, in any section, of the git config file `file`.
pub fn setting(file: &Path, key: &str) -> Vec<PathBuf> {
    let text = read_text(file).unwrap_or_default();
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    let values = pairs.filter(|(name, _)| name.trim().eq_ignore_ascii_case(key));
    values.map(|(_, value)| value.trim().trim_matches('"').into()).collect()
}
