//! Giving a run a copy-on-write layer for each of its writable grants.

use super::baseline::Recorder;
use super::manifest::{StagedTree, StoredPath};
use super::{Stage, now, tree};
use std::collections::{BTreeMap, VecDeque};
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use stockade_policy::error::{ErrorKind, Result};
use stockade_policy::text::quoted;
use stockade_policy::{Access, Policy, plan};

/// How many files are looked at for the cause of a failure.
const MOST_EXAMINED: usize = 5000;

impl Stage {
    /// Readies a layer for each of `policy`'s writable grants, before a run.
    pub(crate) fn begin(&mut self, policy: &Policy) -> Result<BTreeMap<PathBuf, plan::Overlay>> {
        // A run that was killed has not had its changes listed.
        if self.manifest.running_since.is_some() {
            self.refresh()?;
        }
        let mut layers = layers_for(policy)?;
        let stored = self.manifest.layers.iter().filter(|layer| !layer.entries.is_empty());
        let overlaps = |other: &&PathBuf| {
            !layers.contains_key(*other)
                && layers.keys().any(|root| other.starts_with(root) || root.starts_with(other))
        };
        if let Some(other) = stored.map(|layer| &layer.root.0).find(overlaps) {
            return Err(self.failed(format!(
                "it holds changes to {}, which overlaps this run's grants",
                quoted(other)
            )));
        }
        if let Some(root) = layers.keys().find(|root| root.starts_with(&self.dir)) {
            return Err(self.failed(format!("the grant {} is inside it", quoted(root))));
        }
        if let Some(path) = self.newly_restricted(policy) {
            return Err(self.failed(format!(
                "{} exists only in the stage, so it cannot be denied or protected; apply it first",
                quoted(path)
            )));
        }
        for (root, layer) in &mut layers {
            let index = self.record(root, policy);
            layer.directory = Some(self.layer_dir(index));
        }
        self.check_reach()?;
        self.prepare(&layers).map_err(|error| self.failed(error))?;
        Ok(layers)
    }

    fn prepare(&mut self, layers: &BTreeMap<PathBuf, plan::Overlay>) -> io::Result<()> {
        // The manifest first: a directory with layers and no manifest is not a stage.
        let began = now();
        self.manifest.running_since = Some(began);
        self.save()?;
        for (root, layer) in layers {
            let Some(dir) = &layer.directory else { continue };
            make(dir, layer.mode)?;
            self.recorders.push(Recorder::start(root, dir, began)?);
        }
        Ok(())
    }

    /// A path that earlier runs were free to make, and that `policy` restricts. Restrictions are
    /// mounts on what the real tree has, so it would stay open.
    fn newly_restricted<'a>(&self, policy: &'a Policy) -> Option<&'a Path> {
        let is_staged = |path: &&Path| {
            self.manifest.layers.iter().any(|layer| {
                let entry = layer.entries.iter().find(|it| it.path.0 == *path);
                entry.is_some_and(|it| it.after.is_some() && !layer.protected.contains(&it.path))
            })
        };
        let absent = policy.files.absent.iter().filter(|(_, rule)| !rule.origin.is_built_in());
        absent.map(|(path, _)| &**path).find(is_staged)
    }

    /// Notes what `policy` protects in `root`. Returns the index of that layer.
    fn record(&mut self, root: &Path, policy: &Policy) -> usize {
        let layers = &mut self.manifest.layers;
        let index = layers.iter().position(|layer| layer.root.0 == root).unwrap_or_else(|| {
            layers.push(StagedTree::new(root));
            layers.len() - 1
        });
        let layer = &mut layers[index];
        layer.protected.extend(protected_in(root, policy));
        let git = policy.git.dirs.iter().filter(|dir| {
            policy.commits() && (dir.path.starts_with(root) || root.starts_with(&dir.path))
        });
        layer.git.extend(git.map(|dir| (StoredPath(dir.path.clone()), dir.has_worktree)));
        layer.git.sort_by(|a, b| b.cmp(a));
        layer.git.dedup();
        if !layer.git.is_empty() {
            // The index is checked against its working tree, which need not be in this layer.
            let guarded = policy.git_guarded().into_iter().map(|guard| guard.path);
            layer.protected.extend(guarded.filter(|path| !root.starts_with(path)).map(StoredPath));
        }
        super::git::note_indexes(layer, policy.caller.cache);
        // An earlier run could not commit, and this one can.
        layer.protected.retain(|path| !layer.git.iter().any(|(dir, _)| dir == path));
        index
    }
}

/// What `policy` keeps a run from changing in `root`.
pub fn protected_in(root: &Path, policy: &Policy) -> Vec<StoredPath> {
    let files = &policy.files;
    let narrower = files.below(root).filter(|(_, rule)| rule.access != Access::Write);
    let absent = files.absent.iter().filter(|(_, rule)| !rule.origin.is_built_in());
    let paths = narrower.map(|it| it.0).chain(absent.map(|it| &it.0)).chain(&files.fixed_links);
    paths.filter(|path| path.starts_with(root)).cloned().map(StoredPath).collect()
}

fn make(dir: &Path, mode: u32) -> io::Result<()> {
    let upper = dir.join("upper");
    let work = dir.join("work");
    // One at a time, so that nothing is made through a link.
    for dir in [dir.parent().unwrap_or(dir), dir, &work] {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        tree::open_directory(dir)?;
    }
    if tree::lstat(&upper)?.is_none() {
        std::fs::create_dir(&upper)?;
        tree::set_mode(&upper, mode)?;
    }
    tree::open_directory(&upper).map(drop)
}

/// A layer that is thrown away for each of `policy`'s writable grants.
pub(crate) fn layers_for(policy: &Policy) -> Result<BTreeMap<PathBuf, plan::Overlay>> {
    let layer = |root: &PathBuf| match root.metadata() {
        Ok(meta) if meta.is_dir() => {
            Ok((root.clone(), plan::Overlay { directory: None, mode: meta.mode() & 0o7777 }))
        }
        _ => Err(ErrorKind::Stage.because(format!(
            "only directories can be staged; grant the one that holds {}",
            quoted(root)
        ))),
    };
    policy.files.writable_roots().map(layer).collect()
}

/// For a staged run that failed. overlayfs cannot copy a file whose owner or group the sandbox has
/// no id for, and says only EOVERFLOW.
pub(crate) fn note_on_owners(policy: &Policy) -> Option<String> {
    use rustix::{fs, process};
    let own = (process::geteuid().as_raw(), process::getegid().as_raw());
    let mut pending = VecDeque::from_iter(policy.files.writable_roots().cloned());
    let mut seen = 0;
    while let Some(dir) = pending.pop_front() {
        for entry in dir.read_dir().into_iter().flatten().flatten() {
            seen += 1;
            if seen > MOST_EXAMINED {
                return None;
            }
            let Ok(meta) = entry.metadata() else { continue };
            let path = entry.path();
            if meta.is_symlink() || !policy.files.is_writable(&path) {
                continue;
            }
            if (meta.uid(), meta.gid()) != own && fs::access(&path, fs::Access::WRITE_OK).is_ok() {
                return Some(format!(
                    "a staged run cannot change {}, which has another owner or group than yours \
                     (EOVERFLOW, \"Value too large\"); if it had to, chown it",
                    quoted(path)
                ));
            }
            if meta.is_dir() {
                pending.push_back(path);
            }
        }
    }
    None
}
