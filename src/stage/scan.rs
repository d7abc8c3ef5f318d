//! Listing what an overlay's upper directory changes. Only it is walked, and of the real tree only
//! what it hides, so the cost follows the size of the change.

use super::apply::ARRIVING;
use super::baseline::Baseline;
use super::manifest::{Entry, StagedTree, StoredPath};
use super::tree::{self, State, Unlocked};
use std::collections::{BTreeSet, HashMap};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

#[derive(Default)]
struct Scan {
    baseline: Baseline,
    earlier: HashMap<PathBuf, Entry>,
    entries: Vec<Entry>,
    /// Which entries began as copies of real files, yet have none under them.
    orphans: Vec<usize>,
    /// Whether this run took any real file from its place.
    has_removal: bool,
    pending: Vec<Pair>,
    unlocked: Unlocked,
}

/// One path, as the two trees have it.
struct Pair {
    /// Absent if the layer has no directory above this.
    upper: Option<PathBuf>,
    real: PathBuf,
    above: Above,
}

/// What is known of a path's directory.
#[derive(Clone, Copy, Default)]
struct Above {
    is_real: bool,
    /// The real one has changed since the run began.
    is_touched: bool,
    /// It, or one above it, came here since then, so the ctimes below it prove nothing.
    is_moved: bool,
    /// The layer hides all that is in it, and did so at the last scan.
    is_opaque: bool,
    was_opaque: bool,
}

/// Brings `layer`'s entries up to date with `upper`, after a run that began at `baseline`.
pub fn rescan(layer: &mut StagedTree, upper: &Path, baseline: Baseline) -> io::Result<()> {
    for dir in [upper, &layer.root.0] {
        tree::naming(dir, tree::open_directory(dir))?;
    }
    let earlier = layer.entries.iter().map(|entry| (entry.path.0.clone(), entry.clone())).collect();
    let above = Above { is_real: true, ..Above::default() };
    // Not by recursion: a run chooses how deep its tree is.
    let pending = vec![Pair { upper: Some(upper.into()), real: layer.root.0.clone(), above }];
    let mut scan = Scan { baseline, earlier, pending, ..Scan::default() };
    while let Some(pair) = scan.pending.pop() {
        tree::naming(&pair.real, scan.visit(&pair))?;
    }
    // The user deleted the original, unless the run renamed the copy. It cannot rename directories.
    for index in scan.orphans {
        let entry = &mut scan.entries[index];
        entry.is_stale = !scan.has_removal || State::is_directory(entry.after);
    }
    layer.entries = scan.entries;
    Ok(())
}

impl Scan {
    fn visit(&mut self, pair: &Pair) -> io::Result<()> {
        let copy = pair.upper.as_deref().unwrap_or("".as_ref());
        let above = pair.above;
        let upper = tree::lstat(copy)?;
        let real = if above.is_real { tree::lstat(&pair.real)? } else { None };
        let now = real.as_ref().map(|meta| tree::state(&pair.real, meta)).transpose()?;
        // A deletion is a device node in the layer.
        let after = upper.as_ref().filter(|meta| !meta.file_type().is_char_device());
        let after = after.map(|meta| tree::state(copy, meta)).transpose()?;
        let is_directory = State::is_directory(after);
        let is_real = State::is_directory(now);
        if is_directory {
            self.unlocked.add(copy, 0o500);
        }
        let is_touched = real.as_ref().is_some_and(|meta| self.is_touched(meta));
        let is_moved =
            above.is_moved || real.as_ref().is_some_and(|meta| self.is_moved(pair, meta));
        let is_opaque =
            above.is_opaque || !is_directory || mark(copy, "opaque").is_some_and(|it| it == b"y");
        let path = StoredPath(pair.real.clone());
        let mut entry =
            Entry { path, before: now, after, is_stale: false, is_opaque, is_applying: false };
        let mut earlier = self.earlier.remove(&pair.real);
        if let (Some(earlier), Some(real)) = (&mut earlier, &real)
            && earlier.before == Some(tree::state_by_size_and_time(real))
        {
            earlier.before = now;
        }
        match &earlier {
            Some(earlier) => carry_over(earlier, &mut entry),
            None if now.is_some() => {
                entry.is_stale = now != after && (is_touched || is_moved || above.was_opaque);
                self.has_removal |= after.is_none();
            }
            None if self.baseline.existed(&pair.real) => entry.is_stale = after.is_some(),
            None if above.is_touched
                && upper.is_some_and(|meta| meta.is_dir() || meta.nlink() == 1)
                && mark(copy, "origin").is_some() =>
            {
                self.orphans.push(self.entries.len())
            }
            None => {}
        }
        self.entries.push(entry);

        let mut names = BTreeSet::from_iter(if is_directory { tree::names(copy)? } else { vec![] });
        if is_real {
            self.unlocked.add(&pair.real, 0o100);
        }
        if is_real && is_opaque {
            names.extend(tree::names(&pair.real)?.into_iter().filter(|name| name != ARRIVING));
        }
        let was_opaque = earlier.map_or(above.was_opaque, |it| it.is_opaque);
        self.pending.extend(names.into_iter().rev().map(|name| Pair {
            upper: is_directory.then(|| copy.join(&name)),
            real: pair.real.join(name),
            above: Above { is_real, is_touched, is_moved, is_opaque, was_opaque },
        }));
        Ok(())
    }

    fn is_touched(&self, real: &Metadata) -> bool {
        tree::has_changed_since(real, self.baseline.began)
    }

    /// Whether `real` is a directory that was not here when the run began.
    fn is_moved(&self, pair: &Pair, real: &Metadata) -> bool {
        // A rename sets the ctimes of the directory and of its new parent. So do other changes.
        let may_be = pair.above.is_touched && self.is_touched(real);
        real.is_dir() && self.baseline.is_replaced(&pair.real, real).unwrap_or(may_be)
    }
}

/// A change is measured from what the real tree had when it was first made, until the real tree
/// catches up with the layer.
fn carry_over(earlier: &Entry, entry: &mut Entry) {
    let has_caught_up = entry.before == earlier.after;
    if !(has_caught_up && (earlier.is_applying || entry.after != earlier.after)) {
        entry.before = earlier.before;
        entry.is_stale = earlier.is_stale;
        entry.is_applying = earlier.is_applying;
    }
}

/// One of the attributes in which overlayfs keeps its notes.
fn mark(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    let length = rustix::fs::lgetxattr(path, format!("user.overlay.{name}"), &mut value).ok()?;
    Some(value[..length].into())
}
