//! A run's own home: fresh, or kept between runs apart from the host's.

use super::Policy;
use super::caller::Caller;
use super::digest;
use super::files::{Access, Files, Rule};
use super::installed::{self, Moved, PLACES};
use super::paths::{Recorder, Resolver, is_within};
use crate::error::{Context, ErrorKind, Result};
use crate::profile::{HomeName, Layer, Origin};
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Debug, Clone, Default)]
pub struct Home {
    /// What the profiles ask for, if anything.
    pub wanted: Option<(HomeName, Origin)>,
    /// The run has one of its own. It has none if the host's is granted.
    pub is_private: bool,
    pub kept: Option<KeptHome>,
    /// The directories and files that it starts with, by their paths in the run.
    pub directories: Vec<PathBuf>,
    pub seeds: Vec<(PathBuf, Vec<u8>)>,
}

/// Where a kept home is stored.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeptHome {
    pub dir: PathBuf,
    /// Whose it is, unless it has a name.
    pub project: Option<PathBuf>,
}

impl KeptHome {
    /// Holds the `dir` of each.
    pub fn parent(state: &Path) -> PathBuf {
        state.join("homes")
    }

    /// The home called `name`, for a run in the project at `root`.
    pub fn of(name: &HomeName, state: &Path, root: &Path) -> std::io::Result<Option<Self>> {
        let (name, project) = match name {
            HomeName::Fresh => return Ok(None),
            HomeName::Named(name) => (name.clone(), None),
            HomeName::Project => {
                let digest = digest::of_bytes(root.as_os_str().as_bytes());
                (format!("project-{}", hex::encode(&digest.0[..6])), Some(root.to_owned()))
            }
        };
        let parent = Self::parent(&Resolver::default().resolve(state)?.path);
        Ok(Some(Self { dir: parent.join(name), project }))
    }

    /// What a run sees as its home. The rest of `dir` is out of its reach.
    pub fn files(&self) -> PathBuf {
        self.dir.join("home")
    }

    /// Lists what stockade has put in the home for mounts and links, each path followed by a NUL.
    pub fn ledger(&self) -> PathBuf {
        self.dir.join("placeholders")
    }

    pub fn placeholders(&self) -> HashSet<PathBuf> {
        let list = std::fs::read(self.ledger()).unwrap_or_default();
        let paths = list.split(|&byte| byte == 0).filter(|path| !path.is_empty());
        paths.map(|path| OsStr::from_bytes(path).into()).collect()
    }
}

/// Whether what is at a path in the ledger is still stockade's. A directory is if it is empty.
pub fn looks_like_placeholder(meta: &Metadata) -> bool {
    meta.is_symlink() || meta.is_file() && meta.mode() & 0o222 == 0
}

/// What runs have put in a kept home. It takes the place of the host's tool of the same name.
pub(crate) struct KeptContents {
    files: PathBuf,
    placeholders: HashSet<PathBuf>,
    /// The run can fill stores of its own.
    pub can_download: bool,
}

impl KeptContents {
    pub(crate) fn of(kept: &KeptHome, can_download: bool, recorder: &Recorder) -> Self {
        recorder.give_up();
        Self { files: kept.files(), placeholders: kept.placeholders(), can_download }
    }

    /// `inside` starts at the home.
    pub(crate) fn has(&self, inside: &Path) -> bool {
        let path = self.files.join(inside);
        match path.symlink_metadata() {
            Ok(meta) if meta.is_dir() => path.read_dir().is_ok_and(|mut it| it.next().is_some()),
            Ok(meta) => !(self.placeholders.contains(inside) && looks_like_placeholder(&meta)),
            Err(_) => false,
        }
    }
}

impl Home {
    /// `root` is the project's.
    pub(super) fn resolve(layers: &[Arc<Layer>], caller: &Caller, root: &Path) -> Result<Self> {
        let wanted = layers.iter().rev().find_map(|layer| {
            let name = layer.profile.filesystem.home.clone()?;
            let origin = layer.origin("filesystem.home", 0, name.to_string());
            Some((name, origin))
        });
        let Some((name, origin)) = &wanted else { return Ok(Self::default()) };
        let kept = KeptHome::of(name, &caller.state, root).or_refuse(ErrorKind::Policy, origin)?;
        Ok(Self { wanted, kept, ..Self::default() })
    }

    /// Once the rules are settled.
    pub(super) fn settle(&mut self, caller: &Caller, files: &Files) -> Result<()> {
        let rule = files.governing(&caller.home);
        self.is_private =
            rule.is_some_and(|(at, it)| at == caller.home && it.access == Access::Scratch);
        match (&self.wanted, &self.kept) {
            (Some((_, origin)), Some(_)) if !self.is_private => {
                let other = rule.map_or("HOME".into(), |(_, rule)| rule.origin.to_string());
                Err(ErrorKind::Policy.because(format!(
                    "{origin} cannot be the run's home, because of {other}; grant less of your home, or pass --home fresh"
                )))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn add_seed(&mut self, files: &Files, path: PathBuf, contents: Vec<u8>) {
        if self.is_private && files.access(&path) == Some(Access::Scratch) {
            self.seeds.retain(|(known, _)| *known != path);
            self.seeds.push((path, contents));
        }
    }
}

/// Links the usual place of each thing that is shown in a moved directory to where it is.
pub(super) fn link_moved_places(caller: &Caller, moved: &[Moved], files: &mut Files) {
    let mut links = Vec::new();
    for place in moved {
        let Ok(now) = place.now.canonicalize() else { continue };
        let usual = caller.absolute(place.usual, Path::new(""));
        let is_shown = |(path, rule): &(&PathBuf, &Rule)| {
            rule.origin.is_built_in()
                && (rule.access == Access::Read || files.redacted.contains_key(*path))
                && !path.parent().is_some_and(|dir| files.is_readable(dir))
        };
        let shown = files.below(&now).filter(is_shown).map(|(path, _)| path);
        for path in shown.chain(files.links.keys().filter(|link| is_within(link, &now))) {
            let link = usual.join(path.strip_prefix(&now).unwrap_or(path));
            if files.access(&link) == Some(Access::Scratch) && files.below(&link).next().is_none() {
                links.push((link, path.clone()));
            }
        }
    }
    files.links.extend(links);
}

/// What is moved up out of a workspace must not vanish, so the directories above it are read-only.
/// A scratch path itself stays writable, and so do those directories of the home that all share.
pub(super) fn close_above(caller: &Caller, workspace: &Path, files: &mut Files) {
    let Some((scratch, rule)) = workspace.parent().and_then(|dir| files.governing(dir)) else {
        return;
    };
    let scratch = &scratch.to_owned();
    let is_scratch = rule.access == Access::Scratch;
    let between = workspace.ancestors().skip(1).take_while(|dir| dir != scratch);
    let top = between.filter(|dir| !installed::is_shared(caller, dir)).last();
    if let Some(top) = top.filter(|_| is_scratch) {
        let origin = Origin::implied("it is above a grant");
        files.rules.insert(top.to_owned(), Rule { access: Access::Empty, origin, node: None });
    }
    if is_scratch {
        close_above(caller, scratch, files);
    }
}

/// So are those above what the user has granted in the home, but for the hidden ones of programs.
pub(super) fn close_above_grants(caller: &Caller, files: &mut Files) {
    let is_users = |rule: &Rule| rule.access.shows_host() && !rule.origin.is_built_in();
    let granted = files.below(&caller.home).filter(|(_, rule)| is_users(rule));
    let is_visible = |path: &&PathBuf| {
        path.strip_prefix(&caller.home).is_ok_and(|it| !it.as_os_str().as_bytes().starts_with(b"."))
    };
    for path in Vec::from_iter(granted.map(|(path, _)| path).filter(is_visible).cloned()) {
        close_above(caller, &path, files);
    }
}

impl Policy {
    /// The kept home, if the run's writes to its home go there.
    pub fn written_home(&self) -> Option<&KeptHome> {
        self.home
            .kept
            .as_ref()
            .filter(|_| !self.is_ephemeral && !self.is_staged && !self.discards_writes)
    }

    /// The kept home, if the run is to start from it and leave it as it is.
    pub fn borrowed_home(&self) -> Option<&KeptHome> {
        self.home
            .kept
            .as_ref()
            .filter(|kept| self.written_home().is_none() && kept.files().is_dir())
    }

    /// The rest of `path`, if that is in the run's own home and is nothing of the host's.
    pub fn in_own_home<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let (at, _) = self.files.governing(path).filter(|_| self.home.is_private)?;
        path.strip_prefix(&self.caller.home).ok().filter(|_| at == self.caller.home)
    }

    /// Where the host has the kept home's own file that the run finds at `path`.
    pub(crate) fn in_kept_home(&self, path: &Path) -> Option<PathBuf> {
        let stored = self.home.kept.as_ref()?.files().join(self.in_own_home(path)?);
        stored.symlink_metadata().is_ok().then_some(stored)
    }

    /// Variables that keep toolchains at their real paths, where the home has another.
    pub fn anchors(&self) -> impl Iterator<Item = (&'static str, PathBuf)> {
        let place = |entry: &Path| self.caller.absolute(entry, Path::new(""));
        let shown = PLACES
            .anchors
            .iter()
            .filter(move |(_, [_, sign])| self.files.is_readable(&place(sign)));
        shown.map(move |(name, [dir, _])| (&**name, place(dir)))
    }
}
