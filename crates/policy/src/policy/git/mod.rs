//! The working directory's git repository: where its parts are, and what a commit may write.

mod check;
mod check_config;
mod check_index;
mod check_objects;
pub(super) mod committed;
mod config;
pub(super) mod disarm;
mod home;
mod index;
pub mod names;
mod obeyed;
mod objection;
mod objects;
pub(super) mod protect;
pub(crate) mod read;
mod reader;
pub mod refs;
pub mod reftable;
pub mod summary;
pub(super) mod user_config;

pub use check::Checker;
pub use disarm::harmless as harmless_config;
pub use home::GitHome;
pub use names::GitWrite;

use super::Policy;
use super::files::Access;
use super::grants::Grants;
use super::paths::{Kind, Recorder, parents};
use crate::error::{ErrorKind, Result};
use crate::profile::{GitAccess, Host, Origin};
use crate::text::quoted;
use config::Config;
use read::{entries, pointed_at, real_or_closed};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(super) const GIT_DIRECTORY: &str = "the git directory";
const CHECKOUT: &str = "the rest of the checkout";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GitDir {
    pub path: PathBuf,
    /// False for the main repository of a linked worktree, whose `HEAD` and index are not ours.
    pub has_worktree: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Git {
    pub access: GitAccess,
    /// The innermost come first.
    pub dirs: Vec<GitDir>,
    /// The top of the working directory's own working tree.
    pub top: Option<PathBuf>,
    /// The git directory that has its config.
    pub common: Option<PathBuf>,
    /// The real paths of what git obeys. In a tree that is read-only they get no rule of their own.
    pub obeyed: Vec<PathBuf>,
    /// The real paths of the config files, hooks and lists without which git would act differently.
    pub needed: Vec<PathBuf>,
    /// Commits can be signed through the caller's agents.
    pub signs: bool,
    /// One for each of `dirs`, if the run commits to the host's repository itself.
    pub homes: Vec<GitHome>,
    /// The `lfs` directories that git-lfs may write to, although the run cannot commit.
    pub lfs_caches: Vec<PathBuf>,
}

/// The host and port of each remote that is reached over HTTP, however its URL is rewritten.
pub(super) fn remote_hosts(git: &Git, recorder: &Recorder) -> Result<Vec<(Host, u16)>> {
    let mut hosts = Vec::new();
    for dir in git.dirs.iter().map(|dir| &dir.path).chain(&git.common) {
        let config = Config::read(recorder, &dir.join("config"))?;
        let urls = config.all("remote.url").chain(config.all("remote.pushurl"));
        let bases = config.0.iter().filter(|it| it.name.eq_ignore_ascii_case("url"));
        let urls = urls.map(|url| url.as_os_str().as_bytes());
        for url in urls.chain(bases.filter_map(|it| it.subsection.as_deref())) {
            hosts.extend(
                Host::of_url(&String::from_utf8_lossy(url)).filter(|it| !hosts.contains(it)),
            );
        }
    }
    Ok(hosts)
}

/// A path in a working tree that the run cannot change, and so must not have git change.
#[derive(Debug)]
pub struct Guarded {
    pub path: PathBuf,
    pub is_readable: bool,
}

impl Git {
    /// Finds the repository of the working directory, and grants what reading it needs. If it
    /// `sees_checkout`, that may be a repository above.
    pub(super) fn discover(
        access: GitAccess,
        sees_checkout: bool,
        grants: &mut Grants,
    ) -> Result<Self> {
        let (recorder, cwd) = (grants.recorder, grants.cwd);
        let mut git = Self { access, ..Self::default() };
        if access == GitAccess::None {
            return Ok(git);
        }
        let Some(top) = enclosing_trees(recorder, cwd).next() else { return Ok(git) };
        if top != cwd && !grants.is_granted(top) {
            if !sees_checkout || !is_checkout_of(top, grants) {
                return Ok(git);
            }
            grants.add(top, Access::Read, Origin::implied(CHECKOUT), true)?;
        }
        git.top = Some(top.into());
        let dot_git = top.join(".git");
        if dot_git.symlink_metadata().is_ok_and(|meta| meta.is_dir()) {
            git.add_dir(GitDir { path: dot_git.clone(), has_worktree: true });
            git.common = Some(dot_git);
        } else if let Some(own) = git_dir_at(recorder, &dot_git)?
            && !grants.is_untrusted(&own)
            && let Some(common) = vouching_repository(recorder, &own, top)?
        {
            open_repository(&common, cwd, grants)?;
            git.add_dir(GitDir { has_worktree: true, path: own });
            git.add_dir(GitDir { path: common.clone(), has_worktree: false });
            git.common = Some(common);
        }
        Ok(git)
    }

    /// Completes it, once all of `dirs` are known.
    pub(super) fn find_places(&mut self, grants: &mut Grants) -> Result<()> {
        for dir in &self.dirs {
            let lfs = dir.path.join("lfs");
            if self.access == GitAccess::Commit {
                let home = GitHome::within(&grants.caller.state, &dir.path);
                self.homes.push(read::naming(&dir.path, home)?);
            } else if grants.look_up(&lfs).is_some_and(|at| {
                at.path == lfs && at.node.is_some_and(|it| it.kind == Kind::Directory)
            }) {
                self.lfs_caches.push(lfs);
            }
        }
        Ok(())
    }

    fn add_dir(&mut self, dir: GitDir) {
        if let Err(at) = self.dirs.binary_search_by(|it| dir.path.cmp(&it.path)) {
            self.dirs.insert(at, dir);
        }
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
        let is_redacted = self.files.redacted.contains_key(path);
        let (at, _) = self.files.governing(if is_redacted { path.parent()? } else { path })?;
        self.git.write(path).filter(|_| dir.path.starts_with(at))
    }

    /// Whether git-lfs, which stores whatever it is asked to compare, may write the real path `path`.
    pub fn lfs_cache_write(&self, path: &Path) -> Option<GitWrite> {
        let is_cache = self.git.lfs_caches.iter().any(|dir| path.starts_with(dir));
        self.git_write(path).filter(|_| is_cache && self.files.is_writable(&self.cwd))
    }

    /// What the run must not have the host's git read or write for it in the working tree.
    pub fn git_guarded(&self) -> Vec<Guarded> {
        let files = &self.files;
        let top = self.git.top.as_ref().unwrap_or(&self.cwd);
        let trees = Vec::from_iter(files.writable_roots().chain([top]));
        let is_inside =
            |path: &Path| trees.iter().any(|tree| path.starts_with(tree) && path != *tree);
        let narrower = files.rules.iter().filter(|(_, rule)| rule.access != Access::Write);
        let absent = files.absent.iter().filter(|(_, rule)| !rule.origin.is_built_in());
        let mut guarded = Vec::new();
        for (path, rule) in narrower.chain(absent.map(|(path, rule)| (path, rule))) {
            guarded.push(Guarded { path: path.clone(), is_readable: rule.access.is_readable() });
        }
        for path in
            files.fixed_links.iter().chain(&self.git.obeyed).chain(&self.project.baseline.absent)
        {
            guarded.push(Guarded { path: path.clone(), is_readable: files.is_readable(path) });
        }
        guarded.retain(|guard| is_inside(&guard.path));
        // `core.worktree` can name any directory.
        for dir in self.git.dirs.iter().filter(|dir| dir.has_worktree) {
            if let Ok(path) = working_tree(&Recorder::default(), &dir.path)
                && !(path.starts_with(&self.cwd) && files.is_readable(&path))
                && !files.is_writable(&path)
            {
                guarded.push(Guarded { is_readable: path == *top, path });
            }
        }
        guarded
    }

    /// The repository's `info/exclude` with the hidden paths added. `git add -A` would stop at a
    /// denied file, and take a stand-in for the real one.
    pub fn git_excludes(&self) -> Option<(PathBuf, Vec<u8>)> {
        let top = self.git.top.as_ref()?;
        let is_hidden = |rule: &super::Rule| matches!(rule.access, Access::Deny | Access::Mask);
        let hidden = self.files.below(top).filter(|(_, rule)| is_hidden(rule));
        let names = hidden.filter_map(|(path, _)| path.strip_prefix(top).ok());
        let names = Vec::from_iter(names.filter(|name| !name.starts_with(".git")));
        let file = self.git.common.as_ref().filter(|_| !names.is_empty())?.join("info/exclude");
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

    /// The checkout that the run can read around its working directory, and not write.
    pub fn read_only_checkout(&self) -> Option<&Path> {
        let top = self.git.top.as_deref()?;
        self.files.rules.get(top)?.origin.is_implied_by(CHECKOUT).then_some(top)
    }

    /// The way from the working directory up to `dir`, which is above it.
    pub fn relative(&self, dir: &Path) -> PathBuf {
        self.cwd.strip_prefix(dir).map_or(dir.into(), |below| below.iter().map(|_| "..").collect())
    }

    /// What git must take for the user's config, if the real one is closed to the run. Where
    /// files are refused rather than absent, git would stop at it.
    pub fn git_config_instead(&self) -> Option<PathBuf> {
        let files = [".gitconfig", ".config/git/config"].map(|name| self.caller.home.join(name));
        let files = files.iter().filter_map(|file| file.canonicalize().ok());
        let (open, closed): (Vec<_>, Vec<_>) = files
            .partition(|it| self.files.is_readable(it) || self.files.redacted.contains_key(it));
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

/// `dir` and the directories above it that have a `.git`, the nearest first.
pub(super) fn enclosing_trees<'a>(
    recorder: &Recorder,
    dir: &'a Path,
) -> impl Iterator<Item = &'a Path> {
    let mut resolver = recorder.resolver();
    parents(dir).filter(move |dir| {
        resolver
            .resolve(&dir.join(".git"))
            .is_ok_and(|at| at.node.is_some() || !at.links.is_empty())
    })
}

/// Whether the working directory is a tracked part of the project at `top`.
fn is_checkout_of(top: &Path, grants: &Grants) -> bool {
    let (recorder, caller) = (grants.recorder, grants.caller);
    let owner = |dir: &Path| dir.metadata().ok().map(|meta| meta.uid());
    let (Ok(Some(dir)), Ok(inside)) =
        (git_dir_at(recorder, &top.join(".git")), grants.cwd.strip_prefix(top))
    else {
        return false;
    };
    caller.can_be_workspace(top)
        && !super::homes::could_be_lived_in(top, &mut recorder.resolver())
        // Anyone can make a repository in a directory such as /tmp.
        && owner(top) == owner(grants.cwd)
        && owner(&dir) == owner(grants.cwd)
        && committed::is_tracked(recorder, caller.cache, &dir, inside)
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
    Ok(if config.get("extensions.objectformat") == Some("sha256".as_ref()) { 32 } else { 20 })
}

/// The real path that `core.worktree` names in the git directory `dir`.
fn configured_tree(recorder: &Recorder, dir: &Path) -> Result<Option<PathBuf>> {
    for name in ["config.worktree", "config"] {
        if let Some(tree) = Config::read(recorder, &dir.join(name))?.get("core.worktree") {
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
