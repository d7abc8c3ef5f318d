//! A stage: a directory that holds what staged runs wrote, until it is applied or discarded.

mod apply;
mod baseline;
mod diff;
mod git;
mod layers;
mod losses;
mod manifest;
mod prune;
mod review;
mod scan;
mod tree;
mod trust;
mod xattrs;

pub use diff::{Change, ChangeKind};
pub(crate) use git::Summary;
pub(crate) use layers::{layers_for, note_on_owners};
pub use review::Applied;

use baseline::{BASELINE, Baseline, Recorder};
use losses::Losses;
use manifest::{FORMAT, Manifest, VERSION};
use rustix::fs::{Mode, OFlags};
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use stockade_policy::Policy;
use stockade_policy::error::{Context, Error, ErrorKind, Result};
use stockade_policy::links::real_path_to_write;
use stockade_policy::text::quoted;

const MANIFEST: &str = "stage.json";
const NEXT_MANIFEST: &str = "stage.json.new";
const LAYERS: &str = "layers";
/// What `LAYERS` is renamed to while it is removed.
const DISCARDED: &str = "discarded";

/// The writes of staged runs. Only one process has a stage open at a time.
///
/// ```no_run
/// let mut sandbox = stockade::Sandbox::new();
/// let report = sandbox.stage("../review").command("make").status();
/// assert!(report.success());
///
/// let mut stage = stockade::Stage::open("../review")?;
/// for change in stage.diff()? {
///     println!("{:?} {:?}", change.kind, change.path);
/// }
/// if stage.apply(&[])?.conflicts.is_empty() {
///     stage.discard()?;
/// }
/// # Ok::<(), stockade::Error>(())
/// ```
#[derive(Debug)]
pub struct Stage {
    dir: PathBuf,
    manifest: Manifest,
    /// The most that whoever opened the stage may write.
    ceiling: Option<Policy>,
    /// Of the run that is going on.
    recorders: Vec<Recorder>,
    losses: Losses,
    _lock: File,
}

fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as i64)
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Whether a write that can be done without was made. On a full filesystem it is not.
fn unless_full(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(error) if is_full(&error) => Ok(false),
        Err(error) => Err(error),
    }
}

/// A process that was being forked as the last holder closed `dir` keeps its lock for a moment.
fn take_lock(dir: &File) -> io::Result<()> {
    for _ in 0..50 {
        if dir.try_lock().is_ok() {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err(io::Error::other("it is in use"))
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
            real_path_to_write(given)?;
            if may_create && !given.exists() {
                DirBuilder::new().recursive(true).mode(0o700).create(given)?;
            }
            // Without O_DIRECTORY, opening a FIFO would wait for a writer.
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let lock = File::from(rustix::fs::open(given, flags, Mode::empty())?);
            let dir = given.canonicalize()?;
            take_lock(&lock)?;
            let is_new = may_create
                && dir.read_dir()?.flatten().all(|entry| entry.file_name() == NEXT_MANIFEST);
            let manifest = if is_new {
                Manifest { format: FORMAT.into(), version: VERSION, ..Manifest::default() }
            } else {
                Manifest::read(&dir.join(MANIFEST))?
            };
            io::Result::Ok(Self {
                dir,
                manifest,
                ceiling: None,
                recorders: Vec::new(),
                losses: Losses::default(),
                _lock: lock,
            })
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
        self.dir.join(LAYERS).join(index.to_string())
    }

    fn save(&self) -> io::Result<()> {
        self.write(&self.manifest)
    }

    fn write(&self, manifest: &Manifest) -> io::Result<()> {
        let next = self.dir.join(NEXT_MANIFEST);
        let _ = std::fs::remove_file(&next);
        let bytes = serde_json::to_vec(manifest)?;
        let written = File::create_new(&next).and_then(|mut file| file.write_all(&bytes));
        if written.is_err() {
            let _ = std::fs::remove_file(&next);
        }
        tree::naming(MANIFEST.as_ref(), written)?;
        std::fs::rename(next, self.dir.join(MANIFEST))
    }

    /// Lists the changes afresh from the layers, and drops from those what changes nothing.
    fn refresh(&mut self) -> Result<()> {
        self.recorders.clear();
        self.check_reach()?;
        self.refresh_layers().map_err(|error| self.failed(error))
    }

    fn refresh_layers(&mut self) -> io::Result<()> {
        let running_since = self.manifest.running_since;
        for index in 0..self.manifest.layers.len() {
            let dir = self.layer_dir(index);
            let layer = &mut self.manifest.layers[index];
            let upper = dir.join("upper");
            if tree::lstat(&upper)?.is_none() {
                layer.entries.clear();
                continue;
            }
            // The layer is the only other copy, so what was applied reaches the disk first.
            apply::flush(layer)?;
            let baseline = Baseline::read(&dir, running_since.unwrap_or_else(now))?;
            scan::rescan(layer, &upper, baseline)?;
            git::pass_over_refreshes(layer, &upper)?;
            if running_since.is_some() {
                self.losses.before_pruning(layer, &upper);
            }
            unless_full(prune::prune(layer, &dir))?;
        }
        self.manifest.running_since = None;
        // A list that cannot be saved is made again by the next command, from the same baselines.
        if unless_full(self.save())? && running_since.is_some() {
            for index in 0..self.manifest.layers.len() {
                let dir = self.layer_dir(index);
                if tree::open_directory(&dir).is_ok() {
                    tree::remove(&dir.join(BASELINE))?;
                }
            }
        }
        Ok(())
    }

    /// What runs did that has been dropped from the stage since this was last asked.
    pub(crate) fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.losses).into_notes()
    }

    /// The paths that the stage changes.
    pub fn changed_paths(&mut self) -> Result<Vec<String>> {
        self.refresh()?;
        Ok(self.manifest.changes().map(text).collect())
    }

    /// Removes the stage and all that is in it. The real tree is not touched.
    pub fn discard(self) -> Result<()> {
        self.remove().map_err(|error| self.failed(error))
    }

    /// Writes nothing, so that it works on a full filesystem.
    fn remove(&self) -> io::Result<()> {
        for name in tree::names(&self.dir)? {
            if ![MANIFEST, NEXT_MANIFEST, LAYERS, DISCARDED].iter().any(|ours| name == *ours) {
                let cause = format!("{} in it is no part of a stage; move that out", quoted(name));
                return Err(io::Error::other(cause));
            }
        }
        let layers = self.dir.join(LAYERS);
        let discarded = self.dir.join(DISCARDED);
        tree::remove(&discarded)?;
        // They leave the stage in one step: if this is killed, half a layer must not be applied.
        if tree::lstat(&layers)?.is_some() {
            unless_full(std::fs::rename(&layers, &discarded))?;
        }
        for name in [DISCARDED, LAYERS, NEXT_MANIFEST, MANIFEST] {
            tree::remove(&self.dir.join(name))?;
        }
        std::fs::remove_dir(&self.dir)
    }
}
