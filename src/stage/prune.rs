//! Dropping from a layer what changes nothing: files that were only opened for writing, and what
//! has been applied. Left there, they would hide the user's later edits from later runs.

use super::manifest::StagedTree;
use super::tree::{self, State, Unlocked};
use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// `dir` is the layer's directory, and `layer` has just been scanned.
pub fn prune(layer: &mut StagedTree, dir: &Path) -> io::Result<()> {
    let upper = dir.join("upper");
    let spent = dir.with_file_name("spent");
    // A directory goes in one step: half of one that hides the real one would read as deletions.
    let take = |path: &Path| {
        tree::remove(&spent)?;
        let mut unlocked = Unlocked::default();
        unlocked.add(path, 0o200);
        std::fs::rename(path, &spent)?;
        tree::remove(&spent)
    };
    if !layer.entries.iter().any(|entry| entry.is_change()) {
        layer.entries.clear();
        return take(dir);
    }
    let copy_of = |path: &Path| upper.join(path.strip_prefix(&layer.root.0).unwrap_or(path));
    // A later run may write to a file through its other name.
    let is_linked = |path: &Path| {
        let _way = Unlocked::way_to(&upper, &copy_of(path));
        copy_of(path).symlink_metadata().is_ok_and(|meta| meta.nlink() > 1)
    };
    let mut needed = HashSet::<&Path>::new();
    let mut opaque = HashSet::<&Path>::new();
    for entry in &layer.entries {
        let is_file = matches!(entry.after, Some(State::File { .. } | State::Link { .. }));
        if entry.is_change() || is_file && is_linked(&entry.path.0) {
            needed.extend(entry.path.0.ancestors());
        }
        if entry.is_opaque {
            opaque.insert(&entry.path.0);
        }
    }
    let mut dropped = HashSet::<PathBuf>::new();
    for path in layer.entries.iter().map(|it| &*it.path.0).filter(|it| !needed.contains(it)) {
        let parent = path.parent().unwrap_or(path);
        let copy = copy_of(path);
        if !dropped.contains(parent) {
            if opaque.contains(parent) {
                continue;
            }
            let Some(mut way) = Unlocked::way_to(&upper, &copy) else { continue };
            way.add(&copy_of(parent), 0o300);
            take(&copy)?;
        }
        dropped.insert(path.into());
    }
    layer.entries.retain(|entry| !dropped.contains(&entry.path.0));
    Ok(())
}
