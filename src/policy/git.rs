//! The working directory's git repository: where its parts are, and what a commit may write.
//!
//! git runs hooks and reads config from names that need not exist yet (`commondir`,
//! `config.worktree`, `rebase-merge/git-rebase-todo`), so what may be written is a list of names,
//! and everything else in a git directory stays read-only.

use super::files::Access;
use super::grants::Grants;
use super::witness::reading;
use super::{Policy, git_index};
use crate::error::{ErrorKind, Result};
use crate::profile::{GitAccess, Origin, read_text};
use std::collections::BTreeSet;
use std::fs::DirEntry;
use std::path::{Component, Path, PathBuf};

const MAX_TREES: usize = 1024;
const MAX_INCLUDES: usize = 64;
const SUBMODULE: &str = "a git submodule's pointer";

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
        let Ok(meta) = reading(&dot_git).symlink_metadata() else { return Ok(git) };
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
                // A run in a directory above could have forged both pointers, to have that
                // directory pass for a repository. So only what is git's is shown of it.
                for entry in
                    entries(&common).filter(|it| !is_gits(it) && !cwd.starts_with(it.path()))
                {
                    grants.add(
                        &entry.path(),
                        Access::Deny,
                        Origin::implied("no part of a git directory"),
                        true,
                    )?;
                }
                git.dirs.push(GitDir { has_worktree: true, path: own.clone() });
                git.dirs.extend(
                    (common != own).then_some(GitDir { path: common, has_worktree: false }),
                );
            }
        }
        git.protect_trees(cwd, grants)?;
        // The innermost directory that holds a path is the one that it belongs to.
        git.dirs.sort_by(|a, b| b.path.cmp(&a.path));
        Ok(git)
    }

    /// Protects what git obeys in the working tree at `top`, and in those nested in it.
    fn protect_trees(&mut self, top: &Path, grants: &mut Grants) -> Result<()> {
        let mut trees = vec![(top.to_owned(), self.dirs.first().map(|dir| dir.path.clone()))];
        // Linked worktrees are often kept inside the main one.
        for linked in self.dirs.last().iter().flat_map(|dir| entries(&dir.path.join("worktrees"))) {
            let Some(pointer) = pointed_at(&linked.path().join("gitdir")) else { continue };
            protect(grants, &pointer, "a git worktree's pointer")?;
            let tree = pointer.parent().filter(|&tree| tree != top && tree.starts_with(top));
            trees.extend(tree.map(|tree| (tree.to_owned(), Some(linked.path()))));
        }
        for _ in 0..=MAX_TREES {
            let Some((tree, dir)) = trees.pop() else { return Ok(()) };
            for path in dir.iter().flat_map(|dir| hooks_and_includes(dir, &tree)) {
                protect(grants, &path, "git's hooks and config")?;
            }
            let list = tree.join(".gitmodules");
            let mut paths = BTreeSet::from_iter(setting(&list, "path"));
            if !paths.is_empty() {
                protect(grants, &list, SUBMODULE)?;
            }
            // It is the index that makes git enter a directory, listed or not.
            paths.extend(dir.iter().flat_map(|dir| git_index::submodules(dir)));
            let stays_below = |path: &&PathBuf| {
                path.components().all(|part| matches!(part, Component::Normal(_)))
                    && !path.as_os_str().is_empty()
            };
            for submodule in paths.iter().filter(stays_below).map(|path| tree.join(path)) {
                let dot_git = submodule.join(".git");
                if reading(&dot_git).symlink_metadata().is_err() {
                    // Not checked out. A repository planted here would be entered by git.
                    protect(grants, &submodule, SUBMODULE)?;
                    continue;
                }
                protect(grants, &dot_git, SUBMODULE)?;
                let own = pointed_at(&dot_git);
                if let Some(own) = &own {
                    protect(grants, own, "the git directory")?;
                }
                let is_ours = |own: &PathBuf| {
                    self.dirs.iter().any(|dir| own.starts_with(dir.path.join("modules")))
                };
                let embedded =
                    dot_git.canonicalize().ok().filter(|it| *it == dot_git && it.is_dir());
                let dir = embedded.or(own.filter(is_ours));
                self.dirs.extend(dir.clone().map(|path| GitDir { path, has_worktree: true }));
                trees.push((submodule, dir));
            }
        }
        Err(ErrorKind::Policy.because(format!(
            "the repository has more than {MAX_TREES} submodules and worktrees to protect"
        )))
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

    /// What git must take for the user's config, if the real one is closed to the run. Where
    /// files are refused rather than absent, git would stop at it.
    pub(crate) fn git_config_instead(&self) -> Option<PathBuf> {
        let files = [".gitconfig", ".config/git/config"].map(|name| self.caller.home.join(name));
        let files = files.iter().filter_map(|file| file.canonicalize().ok());
        let (open, closed): (Vec<_>, Vec<_>) = files.partition(|it| self.files.is_readable(it));
        (!closed.is_empty()).then(|| open.into_iter().next().unwrap_or("/dev/null".into()))
    }
}

fn protect(grants: &mut Grants, path: &Path, reason: &'static str) -> Result<()> {
    grants.add(path, Access::Protect, Origin::implied(reason), false)
}

fn entries(dir: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    reading(dir).read_dir().into_iter().flatten().flatten()
}

/// Whether `entry` of a git directory has a name and type that git gives to one.
fn is_gits(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy().into_owned();
    let name = name.strip_suffix(".lock").unwrap_or(&name);
    let directories = [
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
    let files = ["config", "config.worktree", "description", "gc.log"];
    match entry.file_type() {
        Ok(kind) if kind.is_dir() => DATA_TREES.contains(&name) || directories.contains(&name),
        // What a link leads to is not granted by its being here.
        Ok(kind) if kind.is_symlink() => true,
        _ => {
            [&SHARED_FILES[..], &WORKTREE_FILES, &files].concat().contains(&name)
                || name.ends_with("MSG")
                || name.starts_with("sharedindex.")
        }
    }
}

/// The repository whose config and hooks the git directory `dir` shares.
pub fn common_dir(dir: &Path) -> PathBuf {
    pointed_at(&dir.join("commondir")).unwrap_or_else(|| dir.to_owned())
}

/// The hooks and config that the git directory `dir`, of the working tree `tree`, keeps elsewhere.
fn hooks_and_includes(dir: &Path, tree: &Path) -> Vec<PathBuf> {
    let common = common_dir(dir);
    let mut configs = vec![common.join("config"), dir.join("config.worktree")];
    let mut hooks = vec![common.join("hooks")];
    for next in 0..MAX_INCLUDES {
        let Some(config) = configs.get(next).cloned() else { break };
        let text = read_text(reading(&config)).unwrap_or_default();
        hooks.extend(values(&text, "hooksPath").map(|path| tree.join(path)));
        configs.extend(values(&text, "path").map(|path| config.with_file_name("").join(path)));
    }
    let is_link = |entry: &DirEntry| entry.file_type().is_ok_and(|kind| kind.is_symlink());
    let links: Vec<_> = hooks.iter().flat_map(|dir| entries(dir)).filter(is_link).collect();
    let named = configs.into_iter().chain(hooks).chain(links.iter().map(DirEntry::path));
    let is_elsewhere = |real: PathBuf| !real.starts_with(&common) && !tree.starts_with(&real);
    named.filter(|path| real_or_closed(path).is_some_and(is_elsewhere)).collect()
}

/// The real path that the pointer file `file` names.
fn pointed_at(file: &Path) -> Option<PathBuf> {
    let text = read_text(reading(file)).ok()?;
    let text = text.strip_prefix("gitdir:").unwrap_or(&text).trim();
    real_or_closed(&file.parent()?.join(text))
}

/// A path behind a closed directory is kept as it is, for protecting it to fail: a run could have
/// closed that directory in order to open it again later.
fn real_or_closed(path: &Path) -> Option<PathBuf> {
    let is_closed = |error: std::io::Error| error.kind() == std::io::ErrorKind::PermissionDenied;
    reading(path)
        .canonicalize()
        .map_or_else(|error| is_closed(error).then(|| path.to_owned()), Some)
}

/// The repository that `own` belongs to, if `own` points back at `worktree`. A run can write the
/// pointer in the worktree, but not the one that comes back.
fn vouching_repository(own: &Path, worktree: &Path) -> Option<PathBuf> {
    let parent = own.parent()?;
    if parent.ends_with("worktrees") && pointed_at(&own.join("gitdir"))? == worktree.join(".git") {
        return Some(parent.parent()?.to_owned());
    }
    let back = setting(&own.join("config"), "worktree").pop()?;
    (reading(&own.join(back)).canonicalize().ok()? == worktree).then(|| own.to_owned())
}

/// Every value of `key`, in any section, of the git config file `file`.
pub fn setting(file: &Path, key: &str) -> Vec<PathBuf> {
    values(&read_text(reading(file)).unwrap_or_default(), key).collect()
}

fn values(config: &str, key: &str) -> impl Iterator<Item = PathBuf> {
    let pairs = config.lines().filter_map(|line| line.split_once('='));
    let values = pairs.filter(move |(name, _)| name.trim().eq_ignore_ascii_case(key));
    values.map(|(_, value)| value.trim().trim_matches('"').into())
}
