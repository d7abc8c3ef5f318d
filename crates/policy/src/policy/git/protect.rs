//! Protecting the repositories that exist: their directories, their pointers, and all that they obey.

use super::config::Config;
use super::obeyed::Named;
use super::read::{entries, pointed_at, real_or_closed};
use super::{GIT_DIRECTORY, Git, GitDir, common_dir, configured_tree, git_dir_at, index};
use crate::error::{ErrorKind, Result};
use crate::policy::Access;
use crate::policy::grants::Grants;
use crate::profile::{GitAccess, Origin};
use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

const MAX_TREES: usize = 1024;
const SUBMODULE: &str = "a git submodule's pointer";
pub(crate) const OBEYED: &str = "git's hooks and config";

pub(crate) struct Protector<'a, 'b> {
    git: &'a mut Git,
    grants: &'a mut Grants<'b>,
    pub global: Named,
    /// The working trees that have been dealt with.
    pub trees: BTreeSet<PathBuf>,
}

impl<'a, 'b> Protector<'a, 'b> {
    pub fn new(git: &'a mut Git, grants: &'a mut Grants<'b>) -> Result<Self> {
        let global = Named::globally(grants.recorder, grants.caller)?;
        let mut protector = Self { git, grants, global: global.clone(), trees: BTreeSet::new() };
        for path in
            global.paths.iter().chain(&global.hook_directories).filter(|it| it.is_absolute())
        {
            protector.protect(path, OBEYED)?;
        }
        Ok(protector)
    }

    /// Protects the repository whose `.git` is in `top`, and those that it has in it.
    pub fn add_working_tree(&mut self, top: &Path, takes_commits: bool) -> Result<()> {
        if self.trees.contains(top) {
            return Ok(());
        }
        let recorder = self.grants.recorder;
        let dot_git = top.join(".git");
        self.protect(&dot_git, GIT_DIRECTORY)?;
        let own = git_dir_at(recorder, &dot_git)?;
        if own.as_ref() == Some(&dot_git) && takes_commits {
            self.git.add_dir(GitDir { path: dot_git, has_worktree: true });
        }
        let mut trees = vec![(top.to_owned(), own.clone())];
        // Linked worktrees are often kept inside the main one.
        if let Some(own) = &own {
            self.protect(own, GIT_DIRECTORY)?;
            for linked in entries(recorder, &common_dir(recorder, own)?.join("worktrees"))? {
                let Some(pointer) = pointed_at(recorder, &linked.path().join("gitdir"))? else {
                    continue;
                };
                self.protect(&pointer, "a git worktree's pointer")?;
                let tree = pointer.parent().filter(|&tree| tree != top && tree.starts_with(top));
                trees.extend(tree.map(|tree| (tree.to_owned(), Some(linked.path()))));
            }
        }
        for _ in 0..=MAX_TREES {
            let Some((tree, dir)) = trees.pop() else { return Ok(()) };
            self.add_one_tree(&tree, dir.as_deref(), &mut trees)?;
            self.trees.insert(tree);
        }
        Err(ErrorKind::Policy.because(format!(
            "the repository has more than {MAX_TREES} submodules and worktrees to protect"
        )))
    }

    /// Protects a git directory that no `.git` need lead to. Its hooks run in it.
    pub fn add_git_directory(&mut self, dir: &Path) -> Result<()> {
        self.protect(dir, GIT_DIRECTORY)?;
        let tree = configured_tree(self.grants.recorder, dir)?;
        self.add_obeyed(dir, tree.as_deref().unwrap_or(dir))
    }

    /// For a repository that cannot be understood, which leaves no telling what it obeys.
    pub fn add_whole(&mut self, top: &Path) -> Result<()> {
        self.protect(top, "a git repository that cannot be read")
    }

    /// `dir` is the git directory of `tree`. The host's git obeys it even if the run is not given it.
    fn add_one_tree(
        &mut self,
        tree: &Path,
        dir: Option<&Path>,
        nested: &mut Vec<(PathBuf, Option<PathBuf>)>,
    ) -> Result<()> {
        let recorder = self.grants.recorder;
        let list = tree.join(".gitmodules");
        let mut paths = BTreeSet::from_iter(
            Config::read(recorder, &list)?.all("submodule.path").map(Path::to_owned),
        );
        if !paths.is_empty() {
            self.protect(&list, SUBMODULE)?;
        }
        if let Some(dir) = dir {
            self.add_obeyed(dir, tree)?;
            // It is the index that makes git enter a directory, listed or not.
            paths.extend(index::submodules(recorder, self.grants.caller.cache, dir)?);
        }
        for submodule in paths.iter().filter(|path| can_be_submodule(path)).map(|it| tree.join(it))
        {
            if recorder.reading(&submodule.join(".git")).symlink_metadata().is_ok() {
                let dir = self.add_submodule(&submodule)?;
                nested.push((submodule, dir));
            } else if recorder.reading(&submodule).symlink_metadata().is_ok() {
                // Not checked out. A repository planted here would be entered by git.
                self.protect(&submodule, SUBMODULE)?;
            }
        }
        Ok(())
    }

    fn add_obeyed(&mut self, dir: &Path, tree: &Path) -> Result<()> {
        let recorder = self.grants.recorder;
        let common = common_dir(recorder, dir)?;
        if common != dir {
            self.protect(&common, GIT_DIRECTORY)?;
        }
        let mut named = self.global.clone();
        named.paths.retain(|path| path.is_relative());
        named.hook_directories.insert(common.join("hooks"));
        let files = vec![common.join("config"), dir.join("config.worktree")];
        named.add_files(recorder, files, &self.grants.caller.home)?;
        for path in named.in_tree(recorder, tree)? {
            // What does not exist yet must not be made.
            let real = self.grants.look_up(&path).map(|at| at.path);
            let is_elsewhere =
                real.is_none_or(|real| !real.starts_with(&common) && !tree.starts_with(&real));
            if is_elsewhere {
                self.protect(&path, OBEYED)?;
            }
        }
        Ok(())
    }

    /// Protects the submodule that is checked out at `tree`, and returns its git directory.
    fn add_submodule(&mut self, tree: &Path) -> Result<Option<PathBuf>> {
        let recorder = self.grants.recorder;
        let dot_git = tree.join(".git");
        self.protect(&dot_git, SUBMODULE)?;
        let Some(own) = git_dir_at(recorder, &dot_git)? else { return Ok(None) };
        self.protect(&own, GIT_DIRECTORY)?;
        // A run could have pointed at a part of a git directory, where names mean something else.
        let is_absorbed = self.git.dirs.iter().any(|dir| own.starts_with(dir.path.join("modules")))
            && configured_tree(recorder, &own)?.is_some_and(|it| it == tree);
        if own == dot_git && self.grants.is_untrusted(tree) || is_absorbed {
            self.git.add_dir(GitDir { path: own.clone(), has_worktree: true });
        }
        Ok(Some(own))
    }

    fn protect(&mut self, path: &Path, reason: &'static str) -> Result<()> {
        if self.git.access == GitAccess::Commit && reason != GIT_DIRECTORY {
            self.git.obeyed.extend(real_or_closed(self.grants.recorder, path));
        }
        self.grants.add(path, Access::Protect, Origin::implied(reason), false)
    }
}

fn can_be_submodule(path: &Path) -> bool {
    let is_name = |part| matches!(part, Component::Normal(name) if name != ".git");
    !path.as_os_str().is_empty() && path.components().all(is_name)
}
