//! The names in the real tree, and the inodes of its directories, as a run began. A file's ctime
//! shows neither that a directory above it was moved nor, once it is deleted, that it existed.
//!
//! So that a launch costs the same in any tree, most of this is recorded while the run goes on.
//! That is sound because only directories that are unchanged since the run began are recorded.

use super::tree;
use std::collections::{HashSet, VecDeque};
use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use stockade_policy::digest;

/// Its name in a layer's directory.
pub const BASELINE: &str = "baseline";
/// How many names are read before the run starts.
const READ_AT_LAUNCH: usize = 256;
const MAX_BYTES: u64 = 1 << 30;

/// The file is a list of these, each a hash of one [`Fact`].
type Key = [u8; 8];

enum Fact {
    Exists,
    HasKnownInode,
    HasInode(u64),
}

impl Fact {
    /// `began` is part of it, so that what an earlier run left is never believed.
    fn key(self, path: &Path, began: i64) -> Key {
        let (tag, inode) = match self {
            Self::Exists => (0, 0),
            Self::HasKnownInode => (1, 0),
            Self::HasInode(inode) => (2, inode),
        };
        let path = path.as_os_str().as_encoded_bytes();
        let bytes = [&[tag][..], &inode.to_le_bytes(), &began.to_le_bytes(), path].concat();
        let digest = digest::of_bytes(&bytes);
        std::array::from_fn(|index| digest.0[index])
    }
}

#[derive(Default)]
pub struct Baseline {
    pub began: i64,
    keys: HashSet<Key>,
}

impl Baseline {
    /// What was recorded in the layer at `dir` for the run that `began` then, which may be nothing.
    pub fn read(dir: &Path, began: i64) -> io::Result<Self> {
        let path = dir.join(BASELINE);
        let mut bytes = Vec::new();
        if tree::lstat(&path)?.is_some_and(|meta| meta.is_file()) {
            tree::open(&path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
        }
        Ok(Self { began, keys: bytes.as_chunks().0.iter().copied().collect() })
    }

    fn has(&self, fact: Fact, path: &Path) -> bool {
        !self.keys.is_empty() && self.keys.contains(&fact.key(path, self.began))
    }

    /// Whether something is known to have been at `path`.
    pub fn existed(&self, path: &Path) -> bool {
        self.has(Fact::Exists, path)
    }

    /// Whether another directory than `now` was at `path`, if that is known.
    pub fn is_replaced(&self, path: &Path, now: &Metadata) -> Option<bool> {
        self.has(Fact::HasKnownInode, path).then(|| !self.has(Fact::HasInode(now.ino()), path))
    }
}

/// Records one layer's baseline until it is whole, or this is dropped.
#[derive(Debug)]
pub struct Recorder {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Recorder {
    pub fn start(root: &Path, dir: &Path, began: i64) -> io::Result<Self> {
        let path = dir.join(BASELINE);
        tree::remove(&path)?;
        let mut walk = Walk { began, file: File::create_new(path)?, pending: VecDeque::new() };
        walk.file.write_all(walk.inode_keys(root, &root.metadata()?).as_flattened())?;
        walk.pending.push_back(root.to_owned());
        let mut names = 0..READ_AT_LAUNCH;
        walk.run(|| names.next().is_some())?;

        let mut recorder = Self { stop: Arc::default(), thread: None };
        if !walk.pending.is_empty() {
            let stop = recorder.stop.clone();
            // If the disk fills up, the scan is cautious about what is missing.
            let finish = move || drop(walk.run(|| !stop.load(Relaxed)));
            recorder.thread = Some(std::thread::Builder::new().spawn(finish)?);
        }
        Ok(recorder)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Walk {
    began: i64,
    file: File,
    pending: VecDeque<PathBuf>,
}

impl Walk {
    /// Records directories, nearest first, asking `may_go_on` before each name.
    fn run(&mut self, mut may_go_on: impl FnMut() -> bool) -> io::Result<()> {
        while let Some(dir) = self.pending.pop_front() {
            let mut keys = Vec::new();
            let mut below = Vec::new();
            for entry in dir.read_dir().into_iter().flatten().map_while(Result::ok) {
                if !may_go_on() {
                    self.pending.push_front(dir);
                    return Ok(());
                }
                let path = entry.path();
                keys.push(Fact::Exists.key(&path, self.began));
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    below.push(path);
                }
            }
            // Asked last, so that it vouches for what was read.
            let Ok(meta) = dir.symlink_metadata() else { continue };
            if !meta.is_dir() {
                continue;
            }
            if !tree::has_changed_since(&meta, self.began) {
                keys.extend(self.inode_keys(&dir, &meta));
                self.file.write_all(keys.as_flattened())?;
            }
            self.pending.extend(below);
        }
        Ok(())
    }

    /// In this order, a file that is cut short never says that a directory was replaced.
    fn inode_keys(&self, dir: &Path, meta: &Metadata) -> [Key; 2] {
        [Fact::HasInode(meta.ino()), Fact::HasKnownInode].map(|fact| fact.key(dir, self.began))
    }
}
