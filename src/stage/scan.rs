//! Listing what an overlay's upper directory changes. Only it is walked, and of the real tree only
//! what it hides, so the cost follows the size of the change.

use super::manifest::{Entry, Layer, State, StoredPath};
use super::tree::{self, Unlocked};
use crate::policy::paths::Node;
use std::collections::{BTreeSet, HashMap};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

/// More than a tick of the clock that stamps files.
const TICK: i64 = 20_000_000;

struct Scan {
    began: i64,
    earlier: HashMap<PathBuf, Entry>,
    entries: Vec<Entry>,
}

/// One path, as the two trees have it.
struct Pair {
    upper: PathBuf,
    real: PathBuf,
    /// The real tree has a directory above this, so it may have something here.
    may_exist: bool,
    /// Since when a directory above has hidden all that the real tree has here.
    hidden_since: Option<i64>,
}

/// Brings `layer`'s entries up to date with `upper`, after a run that `began` then.
pub fn rescan(layer: &mut Layer, upper: &Path, began: i64) -> io::Result<()> {
    let earlier = layer.entries.iter().map(|entry| (entry.path.0.clone(), entry.clone())).collect();
    let mut scan = Scan { began, earlier, entries: Vec::new() };
    // Not by recursion: a run chooses how deep its tree is.
    let mut pending = vec![Pair {
        upper: upper.into(),
        real: layer.root.0.clone(),
        may_exist: true,
        hidden_since: None,
    }];
    let mut unlocked = Unlocked::default();
    while let Some(pair) = pending.pop() {
        scan.visit(&pair, &mut pending, &mut unlocked)
            .map_err(|error| io::Error::other(format!("{}: {error}", pair.real.display())))?;
    }
    layer.entries = scan.entries;
    Ok(())
}

impl Scan {
    fn visit(
        &mut self,
        pair: &Pair,
        pending: &mut Vec<Pair>,
        unlocked: &mut Unlocked,
    ) -> io::Result<()> {
        let upper = if pair.upper.as_os_str().is_empty() { None } else { tree::look(&pair.upper)? };
        let real = if pair.may_exist { tree::look(&pair.real)? } else { None };
        let since = pair
            .hidden_since
            .into_iter()
            .chain(upper.as_ref().map(|meta| self.covering_since(meta)))
            .min()
            .unwrap_or(self.began);
        // A deletion is a device node in the layer, so it and other special files come to nothing.
        let after = upper
            .as_ref()
            .map(|meta| tree::state(&pair.upper, meta))
            .transpose()?
            .filter(|it| *it != State::Special);
        let now = real.as_ref().map(|meta| tree::state(&pair.real, meta)).transpose()?;
        if now != after {
            let was_touched = real.as_ref().is_some_and(|meta| {
                !meta.is_dir() && Node::stamp(meta.ctime(), meta.ctime_nsec()) > since
            });
            let (before, is_stale) = self
                .earlier
                .get(&pair.real)
                .map_or((now, was_touched), |it| (it.before, it.is_stale));
            self.entries.push(Entry {
                path: StoredPath(pair.real.clone()),
                before,
                after,
                is_stale,
            });
        } else if pair.hidden_since.is_none() && upper.as_ref().is_some_and(|meta| !meta.is_dir()) {
            // Opening a file for writing copies it. Left here, the copy would hide later edits.
            let _ = std::fs::remove_file(&pair.upper);
        }
        let (is_directory, may_exist) = (State::is_directory(after), State::is_directory(now));
        let mut names = BTreeSet::new();
        let mut add_names = |dir: &Path| {
            dir.read_dir()?.try_for_each(|entry| entry.map(|it| _ = names.insert(it.file_name())))
        };
        if is_directory {
            unlocked.add(&pair.upper, 0o500);
            add_names(&pair.upper)?;
        }
        let mut mark = [0; 1];
        let is_opaque = !is_directory
            || rustix::fs::lgetxattr(&pair.upper, "user.overlay.opaque", &mut mark).is_ok()
                && mark == *b"y";
        let hidden_since = pair.hidden_since.or(is_opaque.then_some(since));
        if may_exist && hidden_since.is_some() {
            add_names(&pair.real)?;
        }
        pending.extend(names.into_iter().rev().map(|name| Pair {
            upper: if is_directory { pair.upper.join(&name) } else { PathBuf::new() },
            real: pair.real.join(name),
            may_exist,
            hidden_since,
        }));
        Ok(())
    }

    /// The start of the run that made this entry of the layer, or some time after it.
    fn covering_since(&self, upper: &Metadata) -> i64 {
        let birth = upper.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let made = birth.map_or(Node::stamp(upper.ctime(), upper.ctime_nsec()), |birth| {
            birth.as_nanos() as i64
        });
        if made + TICK < self.began { made } else { self.began }
    }
}
