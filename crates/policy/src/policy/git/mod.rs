//! The working directory's git repository: where its parts are, and what a commit may write.

mod check;
mod check_index;
mod config;
mod index;
pub mod names;
mod objection;
mod read;

pub use check::check;
pub use names::GitWrite;
pub use read::MAX_BYTES;

use super::Policy;
use super::files::Access;
use super::grants::Grants;
use super::paths::Recorder;
use crate::error::{ErrorKind, Result};
use crate::profile::{GitAccess, Origin};
use crate::text::quoted;
use config::Config;
use read::{entries, pointed_at, real_or_closed};
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

const MAX_TREES: usize = 1024;
const MAX_INCLUDES: usize = 1024;
const SUBMODULE: &str = "a git submodule's pointer";
const GIT_DIRECTORY: &str = "the git directory";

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
    /// The real paths of what git obeys. In a tree that is read-only they get no rule of their own.
    pub obeyed: Vec<PathBuf>,
}

/// A path in a working tree that the run cannot change, and so must not have git change.
#[derive(Debug)]
pub struct Guarded {
    pub path: PathBuf,
    pub is_readable: bool,
}

impl Git {
    /// Finds the repository of `cwd`, and adds the rules that it needs.
    pub(super) fn discover(
        access: GitAccess,
        cwd: &Path,
        home: &Path,
        grants: &mut Grants,
    ) -> Result<Self> {
        let recorder = grants.recorder;
        let mut git = Self { access, ..Self::default() };
        let dot_git = cwd.join(".git");
        let Ok(meta) = recorder.reading(&dot_git).symlink_metadata() else { return Ok(git) };
        if access == GitAccess::None {
            return Ok(git);
        }
        let own =
            if meta.is_dir() { Some(dot_git.clone()) } else { git_dir_at(recorder, &dot_git)? };
        if meta.is_dir() {
            git.dirs.push(GitDir { path: dot_git, has_worktree: true });
        } else if let Some(own) = &own {
            grants.add(own, Access::Protect, Origin::implied(GIT_DIRECTORY), true)?;
            if !grants.is_untrusted(own)
                && let Some(common) = vouching_repository(recorder, own, cwd)?
            {
                open_repository(&common, cwd, grants)?;
                git.dirs.push(GitDir { has_worktree: true, path: own.clone() });
                if common != *own {
                    git.dirs.push(GitDir { path: common, has_worktree: false });
                }
            }
        }
        git.protect_trees(cwd, own, home, grants)?;
        // The innermost directory that holds a path is the one that it belongs to.
        git.dirs.sort_by(|a, b| b.path.cmp(&a.path));
        Ok(git)
    }

    /// Protects what git obeys in the working tree at `top`, whose git directory is `own`, and in
    /// those nested in it. The host's git obeys a directory even if the run is not given it.
    fn protect_trees(
        &mut self,
        top: &Path,
        own: Option<PathBuf>,
        home: &Path,
        grants: &mut Grants,
    ) -> Result<()> {
        let recorder = grants.recorder;
        let mut trees = vec![(top.to_owned(), own.clone())];
        // Linked worktrees are often kept inside the main one.
        if let Some(own) = &own {
            for linked in entries(recorder, &common_dir(recorder, own)?.join("worktrees"))? {
                let Some(pointer) = pointed_at(recorder, &linked.path().join("gitdir"))? else {
                    continue;
                };
                self.protect(grants, &pointer, "a git worktree's pointer")?;
                let tree = pointer.parent().filter(|&tree| tree != top && tree.starts_with(top));
                trees.extend(tree.map(|tree| (tree.to_owned(), Some(linked.path()))));
            }
        }
        for _ in 0..=MAX_TREES {
            let Some((tree, dir)) = trees.pop() else { return Ok(()) };
            let list = tree.join(".gitmodules");
            let mut paths: BTreeSet<_> =
                Config::read(recorder, &list)?.all("path").map(Path::to_owned).collect();
            if !paths.is_empty() {
                self.protect(grants, &list, SUBMODULE)?;
            }
            if let Some(dir) = &dir {
                for path in hooks_and_includes(recorder, dir, &tree, home)? {
                    self.protect(grants, &path, "git's hooks and config")?;
                }
                // It is the index that makes git enter a directory, listed or not.
                paths.extend(index::submodules(recorder, grants.caller.cache, dir)?);
            }
            for path in paths.iter().filter(|path| can_be_submodule(path)) {
                let submodule = tree.join(path);
                if recorder.reading(&submodule.join(".git")).symlink_metadata().is_ok() {
                    let dir = self.add_submodule(&submodule, grants)?;
                    trees.push((submodule, dir));
                } else {
                    // Not checked out. A repository planted here would be entered by git.
                    self.protect(grants, &submodule, SUBMODULE)?;
                }
            }
        }
        Err(ErrorKind::Policy.because(format!(
            "the repository has more than {MAX_TREES} submodules and worktrees to protect"
        )))
    }

    /// Protects the submodule that is checked out at `tree`, and returns its git directory.
    fn add_submodule(&mut self, tree: &Path, grants: &mut Grants) -> Result<Option<PathBuf>> {
        let recorder = grants.recorder;
        let dot_git = tree.join(".git");
        self.protect(grants, &dot_git, SUBMODULE)?;
        let Some(own) = git_dir_at(recorder, &dot_git)? else { return Ok(None) };
        self.protect(grants, &own, GIT_DIRECTORY)?;
        // A run could have pointed at a part of a git directory, where names mean something else.
        let is_absorbed = self.dirs.iter().any(|dir| own.starts_with(dir.path.join("modules")))
            && configured_tree(recorder, &own)?.is_some_and(|it| it == tree);
        if own == dot_git || is_absorbed {
            self.dirs.push(GitDir { path: own.clone(), has_worktree: true });
        }
        Ok(Some(own))
    }

    fn protect(&mut self, grants: &mut Grants, path: &Path, reason: &'static str) -> Result<()> {
        if self.access == GitAccess::Commit {
            self.obeyed.extend(real_or_closed(grants.recorder, path));
        }
        grants.add(path, Access::Protect, Origin::implied(reason), false)
    }

    /// The git directory that the real path `path` is in.
    pub fn dir_of(&self, path: &Path) -> Option<&GitDir> {
        self.dirs.iter().find(|dir| path.starts_with(&dir.path))
    }

    /// How a commit may write the real path `path`, if at all.
    pub fn write(&self, path: &Path) -> Option<GitWrite> {
        let dir = self.dir_of(path)?;
        GitWrite::of(path.strip_prefix(&dir.path).ok()?.to_str()?, dir.has_worktree)
    }
}

impl Policy {
    /// How git may write the real path `path`, if this policy allows commits.
    pub(crate) fn git_write(&self, path: &Path) -> Option<GitWrite> {
        let dir = self.git.dir_of(path)?;
        // A narrower rule inside the git directory still stands.
        let (at, _) = self.files.governing(path)?;
        self.git.write(path).filter(|_| dir.path.starts_with(at))
    }

    /// What the run must not have the host's git read or write for it in the working tree.
    pub fn git_guarded(&self) -> Vec<Guarded> {
        let files = &self.files;
        let narrower = files.below(&self.cwd).filter(|(_, rule)| rule.access != Access::Write);
        let absent = files.absent.iter().filter(|(_, rule)| !rule.origin.is_built_in());
        let mut guarded = Vec::new();
        for (path, rule) in narrower.chain(absent.map(|(path, rule)| (path, rule))) {
            guarded.push(Guarded { path: path.clone(), is_readable: rule.access.is_readable() });
        }
        for path in files.fixed_links.iter().chain(&self.git.obeyed) {
            guarded.push(Guarded { path: path.clone(), is_readable: files.is_readable(path) });
        }
        guarded.retain(|guard| guard.path.starts_with(&self.cwd) && guard.path != self.cwd);
        // `core.worktree` can name any directory.
        for dir in self.git.dirs.iter().filter(|dir| dir.has_worktree) {
            if let Ok(path) = working_tree(&Recorder::default(), &dir.path)
                && !(path.starts_with(&self.cwd) && files.is_readable(&path))
            {
                guarded.push(Guarded { path, is_readable: false });
            }
        }
        guarded
    }

    /// The repository's `info/exclude` with the denied paths added. git cannot read those, and
    /// `git add -A` would stop at the first.
    pub fn git_excludes(&self) -> Option<(PathBuf, Vec<u8>)> {
        let denied = self.files.below(&self.cwd).filter(|(_, rule)| rule.access == Access::Deny);
        let names: Vec<&Path> =
            denied.filter_map(|(path, _)| path.strip_prefix(&self.cwd).ok()).collect();
        let file = self.git.dirs.last().filter(|_| !names.is_empty())?.path.join("info/exclude");
        let is_read_only = matches!(self.files.access(&file), Some(Access::Read | Access::Protect));
        if !is_read_only || file.canonicalize().ok()? != file {
            return None;
        }
        // Without it git fails at a denied file, and says so.
        let mut text = read::text(&Recorder::default(), &file).ok()??;
        for name in names.iter().map(|name| name.as_os_str().as_bytes()) {
            if name.contains(&b'\n') {
                continue;
            }
            text.extend(b"\n/");
            for &byte in name {
                if byte != b'/' {
                    text.push(b'\\');
                }
                text.push(byte);
            }
        }
        text.push(b'\n');
        Some((file, text))
    }

    /// What git must take for the user's config, if the real one is closed to the run. Where
    /// files are refused rather than absent, git would stop at it.
    pub fn git_config_instead(&self) -> Option<PathBuf> {
        let files = [".gitconfig", ".config/git/config"].map(|name| self.caller.home.join(name));
        let files = files.iter().filter_map(|file| file.canonicalize().ok());
        let (open, closed): (Vec<_>, Vec<_>) = files.partition(|it| self.files.is_readable(it));
        (!closed.is_empty()).then(|| open.into_iter().next().unwrap_or("/dev/null".into()))
    }
}

/// Lets a run in `cwd` read the git directory `common`, which is elsewhere.
fn open_repository(common: &Path, cwd: &Path, grants: &mut Grants) -> Result<()> {
    grants.add(common, Access::Read, Origin::implied(GIT_DIRECTORY), true)?;
    // A run in a directory above could have forged both pointers, to have that directory pass for
    // a repository. So only what is git's is shown of it.
    for entry in entries(grants.recorder, common)? {
        if !names::is_gits(&entry) && !cwd.starts_with(entry.path()) {
            let origin = Origin::implied("no part of a git directory");
            grants.add(&entry.path(), Access::Deny, origin, true)?;
        }
    }
    Ok(())
}

fn can_be_submodule(path: &Path) -> bool {
    let is_name = |part| matches!(part, Component::Normal(name) if name != ".git");
    !path.as_os_str().is_empty() && path.components().all(is_name)
}

/// The real path of the git directory that `dot_git` is, links to or points at.
fn git_dir_at(recorder: &Recorder, dot_git: &Path) -> Result<Option<PathBuf>> {
    if recorder.reading(dot_git).is_dir() {
        Ok(real_or_closed(recorder, dot_git))
    } else {
        pointed_at(recorder, dot_git)
    }
}

/// The repository whose config and hooks the git directory `dir` shares.
fn common_dir(recorder: &Recorder, dir: &Path) -> Result<PathBuf> {
    Ok(pointed_at(recorder, &dir.join("commondir"))?.unwrap_or_else(|| dir.to_owned()))
}

/// The length of an object's id in the git directory `dir`.
fn hash_len(recorder: &Recorder, dir: &Path) -> Result<usize> {
    let config = Config::read(recorder, &common_dir(recorder, dir)?.join("config"))?;
    Ok(if config.get("extensions", "objectformat") == Some("sha256".as_ref()) { 32 } else { 20 })
}

/// The real path that `core.worktree` names in the git directory `dir`.
fn configured_tree(recorder: &Recorder, dir: &Path) -> Result<Option<PathBuf>> {
    for name in ["config.worktree", "config"] {
        if let Some(tree) = Config::read(recorder, &dir.join(name))?.get("core", "worktree") {
            return Ok(real_or_closed(recorder, &dir.join(tree)));
        }
    }
    Ok(None)
}

/// Where the paths in the index of the git directory `dir` start.
fn working_tree(recorder: &Recorder, dir: &Path) -> Result<PathBuf> {
    if let Some(tree) = configured_tree(recorder, dir)? {
        return Ok(tree);
    }
    let is_linked = dir.parent().is_some_and(|parent| parent.ends_with("worktrees"));
    let pointer = if is_linked { pointed_at(recorder, &dir.join("gitdir"))? } else { None };
    let dot_git = pointer.as_deref().unwrap_or(dir);
    match dot_git.parent() {
        Some(tree) if dot_git.ends_with(".git") => Ok(tree.to_owned()),
        _ => Err(ErrorKind::Policy.because(format!("{} has no working tree", quoted(dir)))),
    }
}

/// The hooks and config that the git directory `dir`, of the working tree `tree`, keeps elsewhere.
fn hooks_and_includes(
    recorder: &Recorder,
    dir: &Path,
    tree: &Path,
    home: &Path,
) -> Result<Vec<PathBuf>> {
    let common = common_dir(recorder, dir)?;
    let mut pending = vec![common.join("config"), dir.join("config.worktree")];
    let mut hooks = vec![common.join("hooks")];
    let mut named = Vec::new();
    let mut seen = BTreeSet::new();
    while let Some(file) = pending.pop() {
        let Some(real) = real_or_closed(recorder, &file) else { continue };
        named.push(file.clone());
        // An include starts beside the name that its file was given by, even if that is a link.
        let beside =
            file.parent().and_then(|dir| real_or_closed(recorder, dir)).unwrap_or_default();
        if !seen.insert((real, beside.clone())) {
            continue;
        }
        if seen.len() > MAX_INCLUDES {
            return Err(ErrorKind::Policy.because(format!(
                "the git config in {} includes more than {MAX_INCLUDES} files to protect",
                quoted(&common)
            )));
        }
        let config = Config::read(recorder, &file)?;
        for path in config.all("hookspath") {
            hooks.push(config::expand(recorder, path, tree, home)?);
        }
        for path in config.includes() {
            pending.push(config::expand(recorder, path, &beside, home)?);
        }
    }
    for dir in hooks {
        for entry in entries(recorder, &dir)? {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                named.push(entry.path());
            }
        }
        named.push(dir);
    }
    let is_elsewhere = |real: PathBuf| !real.starts_with(&common) && !tree.starts_with(&real);
    named.retain(|path| real_or_closed(recorder, path).is_some_and(is_elsewhere));
    Ok(named)
}

/// The repository that `own` belongs to, if `own` points back at `worktree`. A run can write the
/// pointer in the worktree, but not the one that comes back.
fn vouching_repository(
    recorder: &Recorder,
    own: &Path,
    worktree: &Path,
) -> Result<Option<PathBuf>> {
    if let Some(parent) = own.parent().filter(|parent| parent.ends_with("worktrees"))
        && pointed_at(recorder, &own.join("gitdir"))? == Some(worktree.join(".git"))
    {
        return Ok(parent.parent().map(Path::to_owned));
    }
    Ok(configured_tree(recorder, own)?.filter(|tree| tree == worktree).map(|_| own.to_owned()))
}
