//! Finding out what a path really is on the host, and which links lead there.

use super::project::{Finding, Scope};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const MAX_LINKS: usize = 40;
/// Longer than a tick of the clock of a filesystem that keeps fractions of seconds.
pub const SETTLING: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Directory,
    File,
    Device,
    Socket,
    Other,
}

/// A file, told apart from whatever replaces it or is written into it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Node {
    pub kind: Kind,
    pub device: u64,
    pub inode: u64,
    /// In nanoseconds, or zero if unknown. It tells apart files that were given the same inode.
    pub birth: i64,
    /// A regular file's ctime in nanoseconds, which no user can set back. Zero for anything else.
    pub stamp: i64,
}

impl From<&Metadata> for Node {
    fn from(meta: &Metadata) -> Self {
        let kind = match meta.file_type() {
            kind if kind.is_dir() => Kind::Directory,
            kind if kind.is_file() => Kind::File,
            kind if kind.is_char_device() || kind.is_block_device() => Kind::Device,
            kind if kind.is_socket() => Kind::Socket,
            _ => Kind::Other,
        };
        let birth = meta.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let birth = birth.map_or(0, |since| since.as_nanos() as i64);
        let stamp =
            if kind == Kind::File { Self::stamp(meta.ctime(), meta.ctime_nsec()) } else { 0 };
        Self { kind, device: meta.dev(), inode: meta.ino(), birth, stamp }
    }
}

impl Node {
    /// Device, inode and time of birth: which file it is, whatever has been written to it.
    pub fn identity(&self) -> (u64, u64, i64) {
        (self.device, self.inode, self.birth)
    }

    pub fn stamp(seconds: i64, nanoseconds: i64) -> i64 {
        stockade_jail::sys::nanoseconds(seconds, nanoseconds)
    }
}

/// Whether any change after `moment` moves `ctime`. One in the same tick of the filesystem's clock
/// would not.
pub(crate) fn is_settled(ctime: i64, moment: SystemTime) -> bool {
    const SECOND: i64 = 1_000_000_000;
    let tick = if ctime % SECOND == 0 { 2 * SECOND } else { SETTLING.as_nanos() as i64 };
    moment.duration_since(UNIX_EPOCH).is_ok_and(|moment| moment.as_nanos() as i64 - ctime > tick)
}

/// Where a path leads.
#[derive(Debug, Clone, Default)]
pub struct Resolved {
    /// Absolute, with no link, `.` or `..` in it.
    pub path: PathBuf,
    /// Absent if nothing is there.
    pub node: Option<Node>,
    /// The place and text of each link on the way.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Directories that were entered and left again by `..`.
    pub detours: Vec<PathBuf>,
}

/// What is at a name.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Entry {
    Missing,
    Link(PathBuf),
    Node(Node),
}

impl Entry {
    pub(super) fn at(path: &Path) -> io::Result<Self> {
        match path.symlink_metadata() {
            Ok(meta) if meta.is_symlink() => path.read_link().map(Self::Link),
            Ok(meta) => Ok(Self::Node(Node::from(&meta))),
            Err(error) if is_missing(&error) => Ok(Self::Missing),
            Err(error) => Err(error),
        }
    }
}

/// Records what is read of the host, for [`Dependencies`](super::Dependencies). Clones share the
/// recording, and the default records nothing.
#[derive(Clone, Default)]
pub struct Recorder(Rc<RefCell<Option<Recording>>>);

#[derive(Default)]
pub(super) struct Recording {
    /// What was at each name, unless looking failed.
    pub looked_up: HashMap<PathBuf, Option<Entry>>,
    /// The real path of each file that was read and each directory that was listed.
    pub read: Vec<PathBuf>,
    /// What was notable in each tree that was searched.
    pub surveys: Vec<(Scope, Vec<Finding>)>,
    /// The digest of what was public in `/etc`.
    pub public: Option<[u8; 32]>,
}

impl Recorder {
    pub(super) fn start() -> Self {
        Self(Rc::new(Some(Recording::default()).into()))
    }

    pub(super) fn finish(self) -> Option<Recording> {
        self.0.take()
    }

    pub fn resolver(&self) -> Resolver {
        Resolver { seen: HashMap::default(), recorder: self.clone() }
    }

    /// Records what the absolute `path` leads to, and the way there. Returns `path`.
    pub fn reading<'a>(&self, path: &'a Path) -> &'a Path {
        let is_recording = self.0.borrow().is_some();
        if is_recording
            && let Ok(Resolved { path: real, node: Some(_), .. }) = self.resolver().resolve(path)
            && let Some(recording) = &mut *self.0.borrow_mut()
        {
            recording.read.push(real);
        }
        path
    }

    pub(super) fn surveyed(&self, scope: &Scope, findings: &[Finding]) {
        if let Some(recording) = &mut *self.0.borrow_mut()
            && !recording.surveys.iter().any(|(known, found)| known == scope && found == findings)
        {
            recording.surveys.push((scope.clone(), findings.into()));
        }
    }

    pub(super) fn found_public(&self, digest: [u8; 32]) {
        if let Some(recording) = &mut *self.0.borrow_mut() {
            recording.public = Some(digest);
        }
    }

    /// Says that what is being resolved rests on more than is recorded.
    pub(crate) fn give_up(&self) {
        self.0.take();
    }
}

/// Resolves paths, looking at each component once.
#[derive(Default)]
pub struct Resolver {
    seen: HashMap<OsString, Entry, foldhash::fast::RandomState>,
    recorder: Recorder,
}

impl Resolver {
    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    fn entry(&mut self, path: &Path) -> io::Result<Entry> {
        if let Some(entry) = self.seen.get(path.as_os_str()) {
            return Ok(entry.clone());
        }
        let entry = Entry::at(path);
        if let Some(recording) = &mut *self.recorder.0.borrow_mut() {
            recording.looked_up.insert(path.into(), entry.as_ref().ok().cloned());
        }
        let entry = entry?;
        self.seen.insert(path.into(), entry.clone());
        Ok(entry)
    }

    /// Follows the absolute `path` as the kernel would.
    pub fn resolve(&mut self, path: &Path) -> io::Result<Resolved> {
        let mut resolved = Resolved {
            path: PathBuf::with_capacity(path.as_os_str().len()),
            ..Resolved::default()
        };
        // Most paths are in a directory that is already known to be real.
        let known = parents(path)
            .nth(1)
            .filter(|parent| matches!(self.seen.get(parent.as_os_str()), Some(Entry::Node(_))));
        let start = known.map_or(OsStr::new("/"), Path::as_os_str);
        resolved.path.push(start);
        let rest = path.as_os_str().as_bytes().get(start.len()..).unwrap_or_default();
        let rest = OsStr::from_bytes(rest.strip_prefix(b"/").unwrap_or(rest));
        if self.walk(rest.as_ref(), &mut resolved)?
            && let Entry::Node(node) = self.entry(&resolved.path)?
        {
            resolved.node = Some(node);
        }
        Ok(resolved)
    }

    /// Like [`Self::resolve`], but a link at the end of `path` is not followed.
    pub fn resolve_name(&mut self, path: &Path) -> io::Result<Resolved> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return self.resolve(path);
        };
        let mut at = self.resolve(parent)?;
        at.path.push(name);
        at.node = at.node.and_then(|_| at.path.symlink_metadata().ok()).as_ref().map(Node::from);
        if let Some(node) = at.node {
            self.seen.insert(at.path.clone().into(), Entry::Node(node));
        }
        Ok(at)
    }

    /// Every file that has been looked at, and the path that it was found by.
    pub fn visited(&self) -> impl Iterator<Item = (&Path, Node)> {
        self.seen.iter().filter_map(|(path, entry)| match entry {
            Entry::Node(node) => Some((Path::new(path), *node)),
            _ => None,
        })
    }

    /// Returns whether every component exists.
    fn walk(&mut self, path: &Path, at: &mut Resolved) -> io::Result<bool> {
        let mut exists = true;
        for component in path.components() {
            match component {
                Component::RootDir => at.path.push("/"),
                Component::ParentDir => {
                    at.detours.push(at.path.clone());
                    at.path.pop();
                }
                // The run has its own /proc, so the host's links in there mean nothing.
                Component::Normal(name) if !exists || at.path.as_os_str() == "/proc" => {
                    at.path.push(name);
                    exists = false;
                }
                Component::Normal(name) => {
                    at.path.push(name);
                    match self.entry(&at.path)? {
                        Entry::Node(_) => {}
                        Entry::Missing => exists = false,
                        Entry::Link(_) if at.links.len() >= MAX_LINKS => {
                            return Err(rustix::io::Errno::LOOP.into());
                        }
                        Entry::Link(target) => {
                            at.links.push((at.path.clone(), target.clone()));
                            at.path.pop();
                            exists = self.walk(&target, at)?;
                        }
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Ok(exists)
    }
}

/// `path`, which is absolute and real, and each directory above it. Unlike `Path::ancestors` this
/// does not parse components, which was a quarter of the time to resolve a policy.
pub fn parents(path: &Path) -> impl Iterator<Item = &Path> {
    let bytes = path.as_os_str().as_bytes();
    let ends = (0..bytes.len()).rev().filter(move |&at| bytes[at] == b'/' && bytes.len() > 1);
    [path].into_iter().chain(ends.map(|end| Path::new(OsStr::from_bytes(&bytes[..end.max(1)]))))
}

/// Whether the real path `path` is `dir` or below it.
pub fn is_within(path: &Path, dir: &Path) -> bool {
    let path = path.as_os_str().as_bytes();
    let dir = dir.as_os_str().as_bytes();
    path.strip_prefix(dir)
        .is_some_and(|rest| rest.first().is_none_or(|&next| next == b'/') || dir == b"/")
}

/// `path` with `suffix` after its last name.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut text = path.as_os_str().to_owned();
    text.push(suffix);
    text.into()
}

pub fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// Whether `text` has a character that is special in a glob.
pub fn is_glob(text: &OsStr) -> bool {
    text.as_encoded_bytes().iter().any(|byte| b"*?[".contains(byte))
}
