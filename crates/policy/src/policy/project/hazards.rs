//! What a run has left that the host would act on by itself. This only finds it.

use super::listing::Found;
use super::tree::{Finding, Scope};
use crate::policy::git::user_config::alternates_of;
use crate::policy::git::{GitHome, disarm};
use crate::policy::names::{NAMES, name_of};
use crate::policy::paths::{Node, Recorder, Resolver, is_within};
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Added to the name of whatever is set aside.
pub const HELD: &str = ".stockade-held";

/// How the writable grants stood at a launch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub scopes: Vec<Scope>,
    /// These, and what the run can only read.
    pub readable: Vec<Scope>,
    /// The repositories that have links to private files while the run lasts.
    pub homes: Vec<GitHome>,
    /// The projects' roots.
    #[serde(with = "super::stored::paths")]
    pub roots: Vec<PathBuf>,
    /// What the run cannot change, or has been granted by its own path.
    #[serde(with = "super::stored::paths")]
    pub vouched: Vec<PathBuf>,
    /// Links that were there, each followed by its text.
    #[serde(with = "super::stored::paths")]
    pub links: Vec<PathBuf>,
    /// Protected paths that did not exist.
    #[serde(with = "super::stored::paths")]
    pub absent: Vec<PathBuf>,
    /// What the user's own git config runs from the top of any working tree.
    #[serde(with = "super::stored::paths")]
    pub obeyed_anywhere: Vec<PathBuf>,
    /// The identity of each git directory, which the host may move.
    pub repositories: Vec<(u64, u64, i64)>,
    /// In nanoseconds, by the filesystem's clock.
    pub began: i64,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    /// A directory must be opened to its owner before it can be judged.
    Unlock,
    /// A directory cannot be judged, so nobody may enter it.
    Lock,
    SetAside,
    /// Set it aside, and put this in its place.
    Replace(Vec<u8>),
}

pub type Hazard = (PathBuf, Remedy);

/// The paths at or below the entry `path` of a project's root that tools act on.
pub(super) fn autorun_paths(path: &Path) -> impl Iterator<Item = PathBuf> {
    NAMES.hold.below(name_of(path)).map(|rest| path.iter().chain(rest).collect())
}

impl Baseline {
    /// Whether the run could have put what is at the real path `path`.
    pub fn is_runs(&self, path: &Path) -> bool {
        let vouched = self.vouched.iter().filter(|it| is_within(path, it));
        let nearest = vouched.map(|it| it.as_os_str().len()).max();
        // A writable grant can lie inside a protected path.
        let is_nearer = |scope: &Scope| nearest.is_none_or(|it| it < scope.root.as_os_str().len());
        self.scopes.iter().any(|scope| scope.contains(path) && is_nearer(scope))
    }

    /// `survey` says what is in a scope now.
    pub fn hazards(
        &self,
        survey: &mut dyn FnMut(&Scope) -> io::Result<Vec<Finding>>,
    ) -> io::Result<Vec<Hazard>> {
        let mut findings = Vec::new();
        for scope in &self.scopes {
            findings.extend(survey(scope)?);
        }
        self.hazards_among(findings, survey)
    }

    /// The same for the roots alone, and for repositories that are at one. It leaves out what git
    /// needs while it is at work.
    pub fn hazards_at_roots(
        &self,
        survey: &mut dyn FnMut(&Scope) -> io::Result<Vec<Finding>>,
    ) -> io::Result<Vec<Hazard>> {
        let mut findings = Vec::new();
        for root in &self.roots {
            findings.extend(super::listing::shallow(root));
        }
        findings.retain(|(_, found)| *found != Found::Closed);
        let mut hazards = self.hazards_among(findings, survey)?;
        hazards.retain(|(path, _)| !disarm::is_in_use(path));
        Ok(hazards)
    }

    /// Whether a change at the real path `path` could give [`Self::hazards_at_roots`] another answer.
    pub fn is_near_roots(&self, path: &Path) -> bool {
        let is_notable = |root: &PathBuf| {
            let mut names = path.strip_prefix(root).into_iter().flatten().map(OsStr::as_bytes);
            match (names.next(), names.next()) {
                (Some(b".git"), Some(name)) => disarm::STEERING.contains(&name),
                (Some(name), _) => {
                    name.eq_ignore_ascii_case(b".git")
                        || disarm::STEERING.contains(&name) && names.next().is_none()
                        || NAMES.hold.below(name).next().is_some()
                }
                (None, _) => false,
            }
        };
        self.roots.iter().any(|root| is_within(path, root) && is_notable(root))
            || self.absent.iter().any(|absent| is_within(absent, path))
    }

    fn hazards_among(
        &self,
        mut findings: Vec<Finding>,
        survey: &mut dyn FnMut(&Scope) -> io::Result<Vec<Finding>>,
    ) -> io::Result<Vec<Hazard>> {
        let mut hazards = Vec::new();
        let mut acted_on = self.absent.clone();
        let mut repositories: Vec<PathBuf> = Vec::new();
        let mut pointers = Vec::new();
        findings.reverse();
        while let Some((path, found)) = findings.pop() {
            let parent = path.parent().unwrap_or(&path);
            match found {
                Found::Autorun if self.roots.iter().any(|it| it == parent) => {
                    acted_on.extend(autorun_paths(&path));
                }
                Found::Secret
                | Found::Mixed
                | Found::Autorun
                | Found::Fifo
                | Found::HardLink { .. } => {}
                _ if !self.is_runs(&path) => {}
                Found::Closed => hazards.push((path, Remedy::Unlock)),
                Found::TooDeep => hazards.push((path, Remedy::Lock)),
                Found::Irregular
                    if name_of(&path).windows(HELD.len()).any(|it| it == HELD.as_bytes()) => {}
                Found::Irregular => hazards.push((path, Remedy::SetAside)),
                Found::DotGit | Found::GitDirectory => {
                    let Ok(meta) = path.symlink_metadata() else { continue };
                    let node = Node::from(&meta);
                    if self.repositories.contains(&node.identity()) || repositories.contains(&path)
                    {
                        continue;
                    }
                    let is_dot_git = name_of(&path).eq_ignore_ascii_case(b".git");
                    if is_dot_git {
                        acted_on.extend(self.obeyed_anywhere.iter().map(|it| parent.join(it)));
                    }
                    if !meta.is_dir() {
                        pointers.push(path);
                    } else if !is_dot_git
                        && (self.roots.contains(&path) || (1..self.began).contains(&node.birth))
                    {
                        // The rest of it is the user's own, and is not to be taken for git's.
                        hazards.push((path.join("HEAD"), Remedy::SetAside));
                    } else {
                        if !repositories.iter().any(|outer| is_within(&path, outer)) {
                            findings.extend(survey(&Scope {
                                root: path.clone(),
                                is_suspect: true,
                                ..Scope::default()
                            })?);
                        }
                        acted_on.extend(self.obeyed_anywhere.iter().map(|it| path.join(it)));
                        repositories.push(path);
                    }
                }
            }
        }
        for dir in &repositories {
            self.disarm(dir, &mut hazards);
            pointers.extend(Some(dir.join("commondir")).filter(|it| it.symlink_metadata().is_ok()));
        }
        for pointer in pointers.into_iter().filter(|it| !self.leads_to_safety(it, &repositories)) {
            hazards.push((pointer, Remedy::SetAside));
        }
        let mut resolver = Resolver::default();
        for path in acted_on {
            hazards.extend(self.new_part_of(&path, &mut resolver).map(|it| (it, Remedy::SetAside)));
        }
        hazards.retain(|(path, _)| self.is_runs(path));
        hazards.sort();
        hazards.dedup_by(|a, b| a.0 == b.0);
        Ok(hazards)
    }

    fn disarm(&self, dir: &Path, hazards: &mut Vec<Hazard>) {
        hazards.extend(disarm::live_files(dir).into_iter().map(|it| (it, Remedy::SetAside)));
        // The next run would be shown what it borrows, and so would the host's git.
        let is_readable = |store: PathBuf| {
            store
                .canonicalize()
                .is_ok_and(|it| self.readable.iter().any(|scope| scope.contains(&it)))
        };
        if !alternates_of(&Recorder::default(), &dir.join("objects")).into_iter().all(is_readable) {
            hazards.push((dir.join("objects/info/alternates"), Remedy::SetAside));
        }
        for file in ["config", "config.worktree"].map(|name| dir.join(name)) {
            // A working tree elsewhere would have the host's git write there.
            let may_be_tree = |tree: &Path| {
                self.is_runs(tree)
                    && disarm::target_of(&tree.join(".git")).is_some_and(|it| it == dir)
            };
            if let Some(harmless) = disarm::harmless_config(&file, may_be_tree) {
                hazards.push((file, Remedy::Replace(harmless)));
            }
        }
    }

    /// Any other repository's config could name a hook by a path that starts where the pointer is.
    fn leads_to_safety(&self, pointer: &Path, disarmed: &[PathBuf]) -> bool {
        let tree = pointer.parent().unwrap_or(pointer);
        disarm::target_of(pointer).is_some_and(|dir| {
            disarmed.contains(&dir)
                || !self.is_runs(&dir) && disarm::has_claimed(&dir, tree, self.began)
        })
    }

    /// What the run has put at `path`, or the link that it has put on the way there.
    fn new_part_of(&self, path: &Path, resolver: &mut Resolver) -> Option<PathBuf> {
        let at = resolver.resolve(path).ok()?;
        let was_there =
            |link: &Path, text: &Path| self.links.chunks(2).any(|it| it == [link, text]);
        let mut links =
            at.links.iter().filter(|(link, text)| self.is_runs(link) && !was_there(link, text));
        match links.next() {
            Some((link, _)) => Some(link.clone()),
            None => {
                at.node.map(|_| at.path).filter(|it| self.is_runs(it) && !self.roots.contains(it))
            }
        }
    }
}
