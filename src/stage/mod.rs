//! A stage: a directory that holds what staged runs wrote, until it is applied or discarded.

mod apply;
mod diff;
mod manifest;
mod scan;
mod tree;

pub use diff::{Change, ChangeKind};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::plan;
use crate::policy::{Access, Policy, refuse_planted_links};
use crate::text::quoted;
use apply::Step;
use manifest::{FORMAT, Layer, Manifest, StoredPath, VERSION};
use serde::Serialize;
use std::collections::{BTreeMap, HashSet};
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const MANIFEST: &str = "stage.json";
const NEXT_MANIFEST: &str = "stage.json.new";

/// The writes of staged runs. Only one process has a stage open at a time.
///
/// ```no_run
/// let mut sandbox = stockade::Sandbox::new();
/// sandbox.stage("../review").command("make").status();
///
/// let mut stage = stockade::Stage::open("../review")?;
/// for change in stage.diff()? {
///     println!("{:?} {:?}", change.kind, change.path);
/// }
/// stage.apply(&[])?;
/// stage.discard()?;
/// # Ok::<(), stockade::Error>(())
/// ```
#[derive(Debug)]
pub struct Stage {
    dir: PathBuf,
    manifest: Manifest,
    _lock: File,
}

/// What [`Stage::apply`] did.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Applied {
    pub applied: Vec<String>,
    /// Left out, because they are in protected paths.
    pub skipped: Vec<String>,
    /// Changed in the real tree since. If there is any, nothing was applied.
    pub conflicts: Vec<String>,
}

fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as i64)
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

impl Stage {
    /// Opens the stage at `dir`.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::lock(dir.as_ref(), false)
    }

    /// Opens the stage at `dir`, making it if `dir` is absent or empty.
    pub(crate) fn open_or_create(dir: &Path) -> Result<Self> {
        Self::lock(dir, true)
    }

    fn lock(given: &Path, may_create: bool) -> Result<Self> {
        let open = || {
            refuse_planted_links(given)?;
            if may_create {
                DirBuilder::new().recursive(true).mode(0o700).create(given)?;
            }
            let (dir, lock) = (given.canonicalize()?, File::open(given)?);
            // A process that was being forked as its last holder closed it keeps it for a moment.
            let is_locked = (0..50).any(|_| {
                lock.try_lock()
                    .inspect_err(|_| std::thread::sleep(Duration::from_millis(10)))
                    .is_ok()
            });
            is_locked.then_some(()).ok_or(io::Error::other("it is in use"))?;
            let is_new = may_create
                && dir.read_dir()?.flatten().all(|entry| entry.file_name() == NEXT_MANIFEST);
            let manifest = if is_new {
                Manifest { format: FORMAT.into(), version: VERSION, ..Manifest::default() }
            } else {
                read_manifest(&dir)?
            };
            io::Result::Ok(Self { dir, manifest, _lock: lock })
        };
        open().or_refuse(ErrorKind::Stage, format_args!("cannot use {} as a stage", quoted(given)))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.dir
    }

    fn failed(&self, cause: impl std::fmt::Display) -> Error {
        ErrorKind::Stage.because(format!("stage {}: {cause}", quoted(&self.dir)))
    }

    fn layer_dir(&self, index: usize) -> PathBuf {
        self.dir.join("layers").join(index.to_string())
    }

    fn save(&self) -> io::Result<()> {
        let next = self.dir.join(NEXT_MANIFEST);
        let _ = std::fs::remove_file(&next);
        File::create_new(&next)?.write_all(&serde_json::to_vec(&self.manifest)?)?;
        std::fs::rename(next, self.dir.join(MANIFEST))
    }

    /// Readies a layer for each of `policy`'s writable grants, before a run.
    pub(crate) fn begin(&mut self, policy: &Policy) -> Result<BTreeMap<PathBuf, plan::Layer>> {
        self.catch_up().map_err(|error| self.failed(error))?;
        let mut layers = layers_for(policy)?;
        let stored: Vec<PathBuf> =
            self.manifest.layers.iter().map(|layer| layer.root.0.clone()).collect();
        let is_used = |other: &&PathBuf| layers.contains_key(*other);
        let overlaps = |other: &&PathBuf| {
            layers.keys().any(|root| other.starts_with(root) || root.starts_with(other))
        };
        if let Some(other) = stored.iter().find(|other| !is_used(other) && overlaps(other)) {
            return Err(self.failed(format!(
                "it holds changes to {}, which overlaps this run's grants",
                quoted(other)
            )));
        }
        if let Some(root) = layers.keys().find(|root| root.starts_with(&self.dir)) {
            return Err(self.failed(format!("the grant {} is inside it", quoted(root))));
        }
        for (root, layer) in &mut layers {
            let index = self.record(root, policy);
            let dir = layer.directory.insert(self.layer_dir(index));
            let prepare = || {
                DirBuilder::new().recursive(true).mode(0o700).create(dir.join("work"))?;
                if tree::look(&dir.join("upper"))?.is_none() {
                    std::fs::create_dir(dir.join("upper"))?;
                    tree::set_mode(&dir.join("upper"), layer.mode)?;
                }
                ["upper", "work"]
                    .iter()
                    .try_for_each(|name| tree::open_directory(&dir.join(name)).map(drop))
            };
            // The manifest first: a directory with layers and no manifest is not a stage.
            self.save().and_then(|()| prepare()).map_err(|error| self.failed(error))?;
        }
        self.check_reach()?;
        self.manifest.running_since = Some(now());
        self.save().map_err(|error| self.failed(error))?;
        Ok(layers)
    }

    /// Notes what `policy` protects in `root`. Returns the index of that layer.
    fn record(&mut self, root: &Path, policy: &Policy) -> usize {
        let (files, layers) = (&policy.files, &mut self.manifest.layers);
        let index = layers.iter().position(|layer| layer.root.0 == root).unwrap_or_else(|| {
            let (protected, git, entries) = Default::default();
            layers.push(Layer { root: StoredPath(root.into()), protected, git, entries });
            layers.len() - 1
        });
        let narrower = files
            .below(root)
            .filter(|(_, rule)| rule.access != Access::Write)
            .map(|(path, _)| path);
        let absent = files
            .absent
            .iter()
            .filter(|(_, rule)| !rule.origin.is_built_in())
            .map(|(path, _)| path);
        let protected =
            narrower.chain(absent).chain(&files.fixed_links).filter(|path| path.starts_with(root));
        let layer = &mut layers[index];
        layer.protected.extend(protected.cloned().map(StoredPath));
        let git = policy.git.dirs.iter().filter(|dir| {
            policy.commits() && (dir.path.starts_with(root) || root.starts_with(&dir.path))
        });
        layer.git.extend(git.map(|dir| (StoredPath(dir.path.clone()), dir.has_worktree)));
        layer.git.sort_by(|a, b| b.cmp(a));
        layer.git.dedup();
        // An earlier run could not commit, and this one can.
        layer.protected.retain(|path| !layer.git.iter().any(|(dir, _)| dir == path));
        index
    }

    /// An unstaged run could have rewritten a stage that is kept in its workspace. So such a stage
    /// is believed only about that workspace.
    fn check_reach(&mut self) -> Result<()> {
        let cwd = std::env::current_dir().unwrap_or_default();
        if !self.dir.starts_with(&cwd) || std::env::home_dir().unwrap_or_default().starts_with(&cwd)
        {
            return Ok(());
        }
        let dot_git = StoredPath(cwd.join(".git"));
        for layer in self
            .manifest
            .layers
            .iter_mut()
            .filter(|layer| !layer.git.iter().any(|(dir, _)| *dir == dot_git))
        {
            layer.protected.extend(dot_git.0.exists().then(|| dot_git.clone()));
        }
        match self.manifest.layers.iter().find(|layer| !layer.root.0.starts_with(&cwd)) {
            Some(layer) => Err(self.failed(format!(
                "it is inside the workspace, so it cannot cover {}; keep it outside",
                quoted(&layer.root.0)
            ))),
            None => Ok(()),
        }
    }

    /// Lists the changes of the last run, if that has not been done, as when it was killed.
    fn catch_up(&mut self) -> io::Result<()> {
        let Some(began) = self.manifest.running_since else { return Ok(()) };
        for index in 0..self.manifest.layers.len() {
            let upper = self.layer_dir(index).join("upper");
            if tree::look(&upper)?.is_some() {
                tree::open_directory(&upper)?;
                scan::rescan(&mut self.manifest.layers[index], &upper, began)?;
            }
        }
        self.manifest.running_since = None;
        self.save()
    }

    /// The paths that the stage changes.
    pub fn changed_paths(&mut self) -> Result<Vec<String>> {
        self.catch_up().map_err(|error| self.failed(error))?;
        Ok(self
            .manifest
            .layers
            .iter()
            .flat_map(|layer| &layer.entries)
            .map(|entry| text(&entry.path.0))
            .collect())
    }

    /// Fails unless `ceiling` could itself have made every change here.
    pub(crate) fn hold_under(&mut self, ceiling: &Policy) -> Result<()> {
        self.catch_up().map_err(|error| self.failed(error))?;
        for layer in &mut self.manifest.layers {
            let may_write = |path: &&StoredPath| {
                ceiling.files.is_writable(&path.0) || ceiling.commit_may_write(&path.0)
            };
            let beyond =
                layer.entries.iter().map(|entry| &entry.path).filter(|path| !may_write(path));
            layer.protected.extend(Vec::from_iter(beyond.cloned()));
        }
        Ok(())
    }

    fn with_steps<T>(
        &mut self,
        wanted: impl Fn(&Path) -> bool,
        act: impl FnOnce(Vec<Step>) -> io::Result<T>,
    ) -> Result<T> {
        self.check_reach()?;
        self.catch_up().map_err(|error| self.failed(error))?;
        let uppers: Vec<_> = (0..self.manifest.layers.len())
            .map(|index| self.layer_dir(index).join("upper"))
            .collect();
        let entries = self.manifest.layers.iter().zip(&uppers).flat_map(|(layer, upper)| {
            layer.entries.iter().map(move |entry| (layer, entry, upper))
        });
        let steps = entries
            .filter(|(_, entry, _)| wanted(&entry.path.0))
            .map(|(layer, entry, upper)| Step::new(layer, entry, upper));
        steps.collect::<io::Result<_>>().and_then(act).map_err(|error| self.failed(error))
    }

    /// What applying the stage would do.
    pub fn diff(&mut self) -> Result<Vec<Change>> {
        self.with_steps(
            |_| true,
            |steps| steps.iter().filter(|step| !step.is_done()).map(diff::change).collect(),
        )
    }

    /// Applies the changes at or below `paths`, or all of them if there are none.
    pub fn apply(&mut self, paths: &[PathBuf]) -> Result<Applied> {
        let chosen = self.choose(paths)?;
        let is_chosen =
            |path: &Path| chosen.is_empty() || chosen.iter().any(|it| path.starts_with(it));
        // A new file needs the new directories above it.
        let is_wanted =
            |path: &Path| is_chosen(path) || chosen.iter().any(|it| it.starts_with(path));
        let (outcome, done) = self.with_steps(is_wanted, |mut steps| {
            steps.retain(|step| {
                is_chosen(step.path())
                    || manifest::State::is_directory(step.entry.after)
                        && !manifest::State::is_directory(step.now)
            });
            let (steps, skipped): (Vec<_>, Vec<_>) =
                steps.into_iter().partition(Step::is_permitted);
            let conflicts: Vec<_> =
                apply::conflicts(&steps)?.iter().map(|path| text(path)).collect();
            if !conflicts.is_empty() {
                return Ok((Applied { conflicts, ..Applied::default() }, HashSet::new()));
            }
            apply::carry_out(&steps)?;
            let names = |steps: &[Step]| steps.iter().map(|step| text(step.path())).collect();
            let done = steps.iter().map(|step| step.path().to_owned()).collect();
            Ok((Applied { applied: names(&steps), skipped: names(&skipped), conflicts }, done))
        })?;
        self.forget(&done).map_err(|error| self.failed(error))?;
        Ok(outcome)
    }

    /// Each of `paths` as an entry spells it. A relative one starts here or at a staged grant.
    fn choose(&mut self, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
        self.catch_up().map_err(|error| self.failed(error))?;
        let layers = &self.manifest.layers;
        let bases = || {
            std::env::current_dir()
                .into_iter()
                .chain(layers.iter().map(|layer| layer.root.0.clone()))
        };
        let has_changes = |path: &PathBuf| {
            layers.iter().flat_map(|layer| &layer.entries).any(|it| it.path.0.starts_with(path))
        };
        let find = |path: &PathBuf| {
            bases()
                .map(|base| base.join(path))
                .find(has_changes)
                .ok_or_else(|| self.failed(format!("it has no change to {}", quoted(path))))
        };
        paths.iter().map(find).collect()
    }

    /// Drops what has been applied, so that the layer no longer hides the real files.
    fn forget(&mut self, done: &HashSet<PathBuf>) -> io::Result<()> {
        for index in (0..self.manifest.layers.len()).filter(|_| !done.is_empty()) {
            let (dir, layer) = (self.layer_dir(index), &mut self.manifest.layers[index]);
            layer.entries.retain(|entry| !done.contains(&entry.path.0));
            // The layer is the only other copy, so the new files reach the disk first.
            #[cfg(target_os = "linux")]
            File::open(&layer.root.0).into_iter().try_for_each(rustix::fs::syncfs)?;
            if layer.entries.is_empty() && dir.exists() {
                // In one step: half a layer would read as deletions.
                let spent = dir.with_extension("spent");
                tree::remove(&spent)
                    .and_then(|()| std::fs::rename(&dir, &spent))
                    .and_then(|()| tree::remove(&spent))?;
            } else {
                self.manifest.running_since = Some(now());
            }
        }
        self.save().and_then(|()| self.catch_up())
    }

    /// Removes the stage and all that is in it. The real tree is not touched.
    pub fn discard(mut self) -> Result<()> {
        (self.manifest.layers, self.manifest.running_since) = (Vec::new(), None);
        let remove = || {
            self.save().and_then(|()| tree::remove(&self.dir.join("layers")))?;
            std::fs::remove_file(self.dir.join(MANIFEST))
                .and_then(|()| std::fs::remove_dir(&self.dir))
        };
        remove().map_err(|error| self.failed(error))
    }
}

fn read_manifest(dir: &Path) -> io::Result<Manifest> {
    #[derive(serde::Deserialize)]
    struct Header {
        format: String,
        version: u32,
    }
    let mut bytes = Vec::new();
    let _ =
        tree::open(&dir.join(MANIFEST)).and_then(|file| file.take(1 << 30).read_to_end(&mut bytes));
    match serde_json::from_slice::<Header>(&bytes).ok().filter(|header| header.format == FORMAT) {
        Some(Header { version: VERSION, .. }) => Ok(serde_json::from_slice(&bytes)?),
        Some(Header { version, .. }) => Err(io::Error::other(format!(
            "it is in format {version}, which a newer stockade wrote"
        ))),
        None => {
            Err(io::Error::other("it is not a stage, and only an empty directory can become one"))
        }
    }
}

/// A layer that is thrown away for each of `policy`'s writable grants.
pub(crate) fn layers_for(policy: &Policy) -> Result<BTreeMap<PathBuf, plan::Layer>> {
    let layer = |root: &PathBuf| match root.metadata() {
        Ok(meta) if meta.is_dir() => {
            Ok((root.clone(), plan::Layer { directory: None, mode: meta.mode() & 0o7777 }))
        }
        _ => Err(ErrorKind::Stage.because(format!(
            "only directories can be staged; grant the one that holds {}",
            quoted(root)
        ))),
    };
    policy.files.writable_roots().map(layer).collect()
}
