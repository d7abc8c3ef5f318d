//! Telling the user what a run did that a stage cannot keep or apply.

use super::apply::Step;
use super::manifest::StagedTree;
use super::tree::{self, State, Unlocked};
use super::xattrs::{self, Xattrs};
use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use stockade_policy::text::quoted;

const MOST_NAMED: usize = 5;
const SET_ID: u32 = 0o6000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Loss {
    SetId,
    NewHardLink,
    OldHardLink,
    Xattr,
    TimeAlone,
    MetadataAlone,
}

impl Loss {
    fn text(self) -> &'static str {
        match self {
            Self::SetId => "applied without its set-id bits",
            Self::NewHardLink => "applied as a separate file, not as a hard link",
            Self::OldHardLink => "its other hard links keep the old contents",
            Self::Xattr => "applied without some of its extended attributes",
            Self::TimeAlone => "a new modification time alone is not staged",
            Self::MetadataAlone => "set-id bits or extended attributes alone are not staged",
        }
    }
}

#[derive(Debug, Default)]
pub struct Losses(BTreeMap<Loss, Vec<PathBuf>>);

/// What is at `path` below `top`, and its extended attributes.
fn examine(top: &Path, path: &Path) -> Option<(Metadata, Xattrs)> {
    let _way = Unlocked::way_to(top, path)?;
    let meta = path.symlink_metadata().ok().filter(|meta| meta.is_file() || meta.is_dir())?;
    Some((meta, xattrs::of(&tree::open(path).ok()?)))
}

impl Losses {
    fn add(&mut self, is_lost: bool, loss: Loss, path: &Path) {
        if is_lost {
            self.0.entry(loss).or_default().push(path.to_owned());
        }
    }

    /// For a layer that has been scanned after a run, and is about to be pruned.
    pub fn before_pruning(&mut self, layer: &StagedTree, upper: &Path) {
        for entry in layer.entries.iter().filter(|entry| !entry.is_change()) {
            let root = &layer.root.0;
            let path = &entry.path.0;
            let Some(State::File { .. }) = entry.after else { continue };
            let copy = upper.join(path.strip_prefix(root).unwrap_or(path));
            let Some((staged, staged_xattrs)) = examine(upper, &copy) else { continue };
            let Some((real, real_xattrs)) = examine(root, path) else { continue };
            // git touches the objects that it uses.
            let is_touched = staged.modified().ok() != real.modified().ok();
            self.add(is_touched && layer.git().dir_of(path).is_none(), Loss::TimeAlone, path);
            let differs = staged.mode() != real.mode() || staged_xattrs != real_xattrs;
            self.add(differs, Loss::MetadataAlone, path);
        }
    }

    pub fn before_applying(&mut self, step: &Step) {
        if let (Some(State::File { .. }), Some(State::File { .. })) = (step.now, step.entry.after) {
            let _way = step.way_to_real();
            let is_linked = step.path().symlink_metadata().is_ok_and(|meta| meta.nlink() > 1);
            self.add(is_linked && !step.is_done(), Loss::OldHardLink, step.path());
        }
    }

    pub fn after_applying(&mut self, step: &Step) {
        let path = step.path();
        let Some((staged, staged_xattrs)) = examine(&step.upper, &step.source) else { return };
        let Some((real, real_xattrs)) = examine(&step.layer.root.0, path) else { return };
        self.add(staged.mode() & !real.mode() & SET_ID != 0, Loss::SetId, path);
        self.add(staged.is_file() && staged.nlink() > 1, Loss::NewHardLink, path);
        let lacks = staged_xattrs.iter().any(|(name, value)| real_xattrs.get(name) != Some(value));
        self.add(lacks, Loss::Xattr, path);
    }

    /// One line for each kind of loss.
    pub fn into_notes(self) -> Vec<String> {
        let mut notes = Vec::new();
        for (loss, paths) in self.0 {
            let named = Vec::from_iter(paths.iter().take(MOST_NAMED).map(quoted));
            let mut note = format!("{}: {}", loss.text(), named.join(", "));
            if paths.len() > MOST_NAMED {
                note += &format!(" and {} more", paths.len() - MOST_NAMED);
            }
            notes.push(note);
        }
        notes
    }
}
