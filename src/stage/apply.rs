//! Making a stage's changes in the real tree. A path that is already as it should be is done, and
//! each file arrives by one rename, so an apply that was killed finishes when it is run again.

use super::manifest::{Entry, StagedTree};
use super::tree::{self, State, Unlocked};
use super::xattrs;
use crate::sparse;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

/// Where a file is written before it takes its name.
pub const ARRIVING: &str = ".stockade-arriving";

/// One change to make.
pub struct Step<'a> {
    pub layer: &'a StagedTree,
    pub entry: &'a Entry,
    /// The layer's directory, and the new file in it.
    pub upper: PathBuf,
    pub source: PathBuf,
    /// What the real tree has now.
    pub now: Option<State>,
}

impl<'a> Step<'a> {
    pub fn new(layer: &'a StagedTree, entry: &'a Entry, upper: &Path) -> io::Result<Self> {
        let root = &layer.root.0;
        let path = &entry.path.0;
        let source = upper.join(path.strip_prefix(root).map_err(io::Error::other)?);
        Ok(Self { layer, entry, upper: upper.into(), source, now: tree::current(root, path)? })
    }

    pub fn path(&self) -> &'a Path {
        &self.entry.path.0
    }

    pub fn is_done(&self) -> bool {
        self.now == self.entry.after
    }

    /// Whether the run made a FIFO or a socket here.
    pub fn is_special(&self) -> bool {
        self.entry.after == Some(State::Special)
    }

    /// Whether the path is no longer as the run found it.
    fn conflicts(&self) -> bool {
        let [was, is, will_be] =
            [self.entry.before, self.now, self.entry.after].map(State::is_directory);
        // An apply removes before it makes, and opens a directory up while it works in it.
        let is_half_done = self.entry.is_applying
            && (is && (was || will_be) || self.now.is_none() && was != will_be);
        !is_half_done && (self.now != self.entry.before || self.entry.is_stale)
    }

    pub fn way_to_source(&self) -> io::Result<Unlocked> {
        Unlocked::way_to(&self.upper, &self.source)
            .ok_or_else(|| io::Error::other("the stage has changed while it was open"))
    }

    /// The new contents: a file's bytes up to `most`, or a link's text.
    pub fn contents(&self, most: u64) -> io::Result<Vec<u8>> {
        let _way = self.entry.after.map(|_| self.way_to_source()).transpose()?;
        read(&self.source, self.entry.after, most)
    }

    pub fn way_to_real(&self) -> Option<Unlocked> {
        Unlocked::way_to(&self.layer.root.0, self.path())
    }

    fn must_remove(&self) -> bool {
        let [is, will_be] = [self.now, self.entry.after].map(State::is_directory);
        self.now.is_some() && (self.entry.after.is_none() || is != will_be)
    }

    fn in_parent(
        &self,
        act: impl FnOnce(&OwnedFd, &std::ffi::OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        let (parent, name) =
            self.path().parent().zip(self.path().file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let _way = self.way_to_real();
        let dir = tree::open_directory(parent)?;
        let mut unlocked = Unlocked::default();
        unlocked.add(parent, if parent.starts_with(&self.layer.root.0) { 0o300 } else { 0 });
        act(&dir, name)
    }

    fn remove(&self) -> io::Result<()> {
        let flags =
            if State::is_directory(self.now) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.in_parent(|dir, name| Ok(fs::unlinkat(dir, name, flags)?))
    }

    fn create(&self) -> io::Result<()> {
        let Some(after) = self.entry.after else { return Ok(()) };
        self.in_parent(|dir, name| {
            if let State::Directory { .. } = after {
                if !State::is_directory(self.now) {
                    fs::mkdirat(dir, name, Mode::RWXU)?;
                }
                return Ok(());
            }
            let _ = fs::unlinkat(dir, ARRIVING, AtFlags::empty());
            let arrived = self
                .write_beside(dir, after)
                .and_then(|()| Ok(fs::renameat(dir, ARRIVING, dir, name)?));
            if arrived.is_err() {
                let _ = fs::unlinkat(dir, ARRIVING, AtFlags::empty());
            }
            arrived
        })
    }

    fn write_beside(&self, dir: &OwnedFd, after: State) -> io::Result<()> {
        let State::File { mode, .. } = after else {
            return Ok(fs::symlinkat(self.contents(u64::MAX)?, dir, ARRIVING)?);
        };
        let _way = self.way_to_source()?;
        let source = tree::open(&self.source)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(fs::openat(dir, ARRIVING, flags, Mode::RUSR | Mode::WUSR)?);
        sparse::copy(&source, &file)?;
        xattrs::copy(&source, &file);
        file.set_modified(source.metadata()?.modified()?)?;
        Ok(fs::fchmod(file, permissions(mode))?)
    }

    fn finish_directory(&self) -> io::Result<()> {
        let Some(State::Directory { mode }) = self.entry.after else { return Ok(()) };
        let _way = self.way_to_real();
        tree::open_directory(self.path())?;
        // A shared directory's set-group-id bit is the host's business.
        let inherited =
            fs::lstat(self.path()).map(|stat| Mode::from_raw_mode(stat.st_mode) & Mode::SGID)?;
        Ok(fs::chmod(self.path(), permissions(mode) | inherited)?)
    }
}

fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode((mode & 0o1777) as _)
}

pub fn read(path: &Path, state: Option<State>, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match state {
        Some(State::File { .. }) => {
            tree::open(path)?.take(most).read_to_end(&mut bytes)?;
        }
        Some(State::Link { .. }) => bytes = path.read_link()?.into_os_string().into_encoded_bytes(),
        _ => {}
    }
    Ok(bytes)
}

/// The paths that stand in the way of `steps`.
pub fn conflicts(steps: &[Step]) -> io::Result<Vec<PathBuf>> {
    let paths = |keep: &dyn Fn(&Step) -> bool| {
        steps.iter().filter(|it| keep(it)).map(Step::path).collect::<HashSet<_>>()
    };
    let removed = paths(&|it| it.must_remove());
    let made = paths(&|it| State::is_directory(it.entry.after));
    let mut found = Vec::new();
    for step in steps.iter().filter(|step| !step.is_done()) {
        let way = step.way_to_real();
        let has_parent = way.is_some() || step.path().parent().is_some_and(|it| made.contains(it));
        if step.conflicts() || step.entry.after.is_some() && !has_parent {
            found.push(step.path().to_owned());
        } else if step.must_remove() && State::is_directory(step.now) {
            let names = tree::naming(step.path(), tree::names(step.path()))?;
            let inside = names.into_iter().map(|name| step.path().join(name));
            found.extend(inside.filter(|path| !removed.contains(&**path)));
        }
    }
    Ok(found)
}

/// `steps` are in the order of their layers' entries.
pub fn carry_out(steps: &[Step]) -> io::Result<()> {
    let to_do = || steps.iter().filter(|step| !step.is_done());
    for step in to_do().rev().filter(|step| step.must_remove()) {
        tree::naming(step.path(), step.remove())?;
    }
    for step in to_do() {
        tree::naming(step.path(), step.create())?;
    }
    for step in to_do().rev() {
        tree::naming(step.path(), step.finish_directory())?;
    }
    Ok(())
}

/// Waits until what has been applied from `layer` is on the disk.
pub fn flush(layer: &StagedTree) -> io::Result<()> {
    let root = &layer.root.0;
    let applied = layer.entries.iter().filter(|entry| entry.is_applying);
    let paths = applied.flat_map(|entry| entry.path.0.ancestors().take(2));
    let paths: HashSet<&Path> = paths.filter(|path| path.starts_with(root)).collect();
    // Flushing the whole filesystem also waits for other programs' writes, so it pays only for many.
    #[cfg(target_os = "linux")]
    if paths.len() > 256 {
        return Ok(fs::syncfs(tree::open(root)?)?);
    }
    for path in paths {
        let Some(_way) = Unlocked::way_to(root, path) else { continue };
        // A link or a deletion is flushed with its directory.
        if let Ok(file) = tree::open(path) {
            tree::naming(path, fs::fsync(file).map_err(Into::into))?;
        }
    }
    Ok(())
}
