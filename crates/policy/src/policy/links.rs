//! Whether a run could have planted a link or a file, to turn a later run or stockade itself
//! towards files that it could not reach.

use super::caller::Caller;
use super::path_map::PathMap;
use super::paths::{Kind, Recorder, Resolved, Resolver, is_within, parents};
use crate::error::{Context, ErrorKind, Result};
use crate::text::quoted;
use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The links in these trees are the system's.
const SYSTEM_TREES: [&str; 5] = ["/dev", "/proc", "/sys", "/usr", "/etc"];
/// So are those directly in these directories, such as `/var/run`.
const SYSTEM_DIRECTORIES: [&str; 6] = ["/var", "/run", "/mnt", "/media", "/opt", "/srv"];

/// How far afield a planted link is looked for. No record says where earlier runs worked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Suspicion {
    /// In this run's workspace and writable grants. For built-in rules, since toolchains are
    /// often checkouts full of links.
    ThisRun,
    /// Also in any git checkout. For what the user grants.
    Checkouts,
    /// Any link of the caller's in a directory that could have been a workspace. For what
    /// stockade writes itself, with no wall around it.
    Anywhere,
}

/// The trees that runs are known to write.
pub(crate) struct WritableTrees<'a> {
    caller: &'a Caller,
    trees: PathMap<()>,
    recorder: Recorder,
}

impl<'a> WritableTrees<'a> {
    pub(crate) fn new(caller: &'a Caller, recorder: &Recorder) -> Self {
        let mut known = Self { caller, trees: PathMap::default(), recorder: recorder.clone() };
        known.add_workspace(&caller.cwd);
        known
    }

    /// Adds `dir`, unless no run would have been given it by default.
    pub(crate) fn add_workspace(&mut self, dir: &Path) {
        if dir.is_absolute() && self.caller.can_be_workspace(dir) {
            self.add(dir);
        }
    }

    pub(crate) fn add(&mut self, dir: &Path) {
        self.trees.insert(dir.to_owned(), ());
    }

    pub(crate) fn contains(&self, path: &Path) -> bool {
        self.trees.nearest(path).is_some()
    }

    /// The first link on the way to `at` that a run could have made.
    pub(crate) fn planted_link<'b>(
        &self,
        at: &'b Resolved,
        suspicion: Suspicion,
    ) -> Option<&'b Path> {
        let mut links = at.links.iter().map(|(link, _)| link.as_path());
        links.find(|link| self.contains(link) || self.is_suspect(link, suspicion))
    }

    fn is_suspect(&self, link: &Path, suspicion: Suspicion) -> bool {
        let mut workspaces = parents(link)
            .skip(1)
            .take_while(|dir| self.caller.can_be_workspace(dir) && !is_systems(dir));
        let is_in_reach = match suspicion {
            Suspicion::ThisRun => false,
            Suspicion::Checkouts => workspaces.any(|dir| is_checkout(dir, &self.recorder)),
            Suspicion::Anywhere => workspaces.next().is_some(),
        };
        let own = rustix::process::geteuid().as_raw();
        is_in_reach
            && link.symlink_metadata().is_ok_and(|meta| meta.uid() == own)
            && !self.is_vouched_for(link)
    }

    /// Whether the caller's own environment leads through `link`.
    fn is_vouched_for(&self, link: &Path) -> bool {
        for name in ["PWD", "HOME", "TMPDIR"] {
            if let Some(dir) = self.caller.env.get(OsStr::new(name)).map(Path::new)
                && dir.is_absolute()
                && let Ok(at) = self.recorder.resolver().resolve(dir)
                && at.links.iter().any(|(place, _)| place == link)
            {
                return true;
            }
        }
        false
    }
}

fn is_systems(dir: &Path) -> bool {
    SYSTEM_TREES.iter().any(|tree| is_within(dir, tree.as_ref()))
        || SYSTEM_DIRECTORIES.iter().any(|it| dir.as_os_str() == *it)
}

fn is_checkout(dir: &Path, recorder: &Recorder) -> bool {
    recorder.resolver().resolve(&dir.join(".git")).is_ok_and(|at| at.node.is_some())
}

/// Why `at`, which is reached through `link`, is refused, and what to do about it.
pub(crate) fn explain(link: &Path, at: &Resolved) -> String {
    format!(
        "is reached through a link that a run could have made ({}); if you mean {}, give that path",
        quoted(link),
        quoted(&at.path)
    )
}

/// The real path of something that stockade is to write, unless a run could have redirected it.
pub fn real_path_to_write(path: &Path) -> io::Result<PathBuf> {
    let caller = Caller::current(None).map_err(io::Error::other)?;
    let at = Resolver::default().resolve(&caller.cwd.join(path))?;
    match WritableTrees::new(&caller, &Recorder::default()).planted_link(&at, Suspicion::Anywhere) {
        Some(link) => Err(io::Error::other(format!("it {}", explain(link, &at)))),
        None => Ok(at.path),
    }
}

/// The real path of the directory `wanted`, or of the current one, unless a run could have chosen it.
pub(super) fn working_directory(
    caller: &Caller,
    wanted: Option<&Path>,
    recorder: &Recorder,
) -> Result<PathBuf> {
    let path = caller.absolute(wanted.unwrap_or(Path::new(".")), &caller.cwd);
    if !path.is_absolute() {
        return Err(ErrorKind::Policy.because("the current directory has been deleted"));
    }
    let cannot = format!("cannot work in {}", quoted(wanted.unwrap_or(&caller.cwd)));
    let found = recorder.resolver().resolve(&path).or_refuse(ErrorKind::Policy, &cannot)?;
    let planted = WritableTrees::new(caller, recorder).planted_link(&found, Suspicion::Checkouts);
    let cause = match (planted, found.node) {
        (Some(link), Some(_)) => format!("it {}", explain(link, &found)),
        (None, Some(node)) if node.kind == Kind::Directory => return Ok(found.path),
        _ => "there is no such directory".into(),
    };
    Err(ErrorKind::Policy.because(format!("{cannot}: {cause}")))
}

/// The name by which the caller knows the real directory `cwd`, and the links in it.
pub(super) fn entered_as(
    caller: &Caller,
    wanted: Option<&Path>,
    cwd: &Path,
    recorder: &Recorder,
) -> Option<Resolved> {
    let shells = caller.env.get(OsStr::new("PWD")).map_or(&*caller.cwd, Path::new);
    let name: PathBuf =
        caller.absolute(wanted.unwrap_or(Path::new("")), shells).components().collect();
    if name == cwd || !name.is_absolute() {
        return None;
    }
    let at = recorder.resolver().resolve(&name).ok()?;
    (at.path == cwd && !name.iter().any(|it| it == "..")).then_some(Resolved { path: name, ..at })
}

/// The directories above the real path `path` in which an earlier run may have rewritten it: the
/// current directory and any checkout. The nearest comes first.
pub fn workspaces_above(path: &Path, caller: &Caller) -> Vec<PathBuf> {
    let above = parents(path).skip(1).take_while(|dir| caller.can_be_workspace(dir));
    let is_workspace = |dir: &&Path| *dir == caller.cwd || is_checkout(dir, &Recorder::default());
    above.filter(is_workspace).map(Path::to_owned).collect()
}
