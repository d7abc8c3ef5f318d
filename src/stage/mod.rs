//! A stage: a directory that holds what staged runs wrote, until it is applied or discarded.

mod apply;
mod diff;
mod layers;
mod manifest;
mod prune;
mod review;
mod scan;
mod tree;
mod trust;

pub use diff::{Change, ChangeKind};
pub(crate) use layers::{layers_for, note_on_owners};
pub use review::Applied;

use crate::error::{Context, Error, ErrorKind, Result};
use crate::policy::{Policy, refuse_planted_links};
use crate::text::quoted;
use manifest::{FORMAT, Manifest, VERSION};
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const MANIFEST: &str = "stage.json";
const NEXT_MANIFEST: &str = "stage.json.new";
const LAYERS: &str = "layers";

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
    /// The most that whoever opened the stage may write.
    ceiling: Option<Policy>,
    _lock: File,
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
                Manifest::read(&dir.join(MANIFEST))?
            };
            io::Result::Ok(Self { dir, manifest, ceiling: None, _lock: lock })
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
        File::create_new(&next)?.write_all(&serde_json::to_vec(manifest)?)?;
        std::fs::rename(next, self.dir.join(MANIFEST))
    }

    /// Lists the changes afresh from the layers, and drops from those what changes nothing.
    fn refresh(&mut self) -> Result<()> {
        self.check_reach()?;
        let began = self.manifest.running_since.unwrap_or_else(now);
        let mut refresh = || {
            for index in 0..self.manifest.layers.len() {
                let (dir, layer) = (self.layer_dir(index), &mut self.manifest.layers[index]);
                let upper = dir.join("upper");
                if tree::look(&upper)?.is_none() {
                    layer.entries.clear();
                    continue;
                }
                // The layer is the only other copy, so what was applied reaches the disk first.
                apply::flush(layer)?;
                scan::rescan(layer, &upper, began)?;
                prune::prune(layer, &dir)?;
            }
            self.manifest.running_since = None;
            self.save()
        };
        refresh().map_err(|error| self.failed(error))
    }

    /// The paths that the stage changes.
    pub fn changed_paths(&mut self) -> Result<Vec<String>> {
        self.refresh()?;
        Ok(self.manifest.changes().map(text).collect())
    }

    /// Removes the stage and all that is in it. The real tree is not touched.
    pub fn discard(mut self) -> Result<()> {
        (self.manifest.layers, self.manifest.running_since) = (Vec::new(), None);
        let remove = || {
            let is_ours = |name: &std::ffi::OsStr| {
                [MANIFEST, NEXT_MANIFEST, LAYERS].iter().any(|it| name == *it)
            };
            if let Some(name) = tree::names(&self.dir)?.into_iter().find(|name| !is_ours(name)) {
                let cause = format!("{} in it is no part of a stage; move that out", quoted(name));
                return Err(io::Error::other(cause));
            }
            self.save().and_then(|()| tree::remove(&self.dir.join(LAYERS)))?;
            std::fs::remove_file(self.dir.join(MANIFEST))
                .and_then(|()| std::fs::remove_dir(&self.dir))
        };
        remove().map_err(|error| self.failed(error))
    }
}
