//! An index of a tree's directories, and of what is notable in each.
//!
//! No name comes or goes unless its directory's ctime moves. So bringing the index up to date takes
//! one `stat` for each directory, and only those that have changed are listed again.

use super::listing::{self, Found, Note};
use crate::policy::cache::Cache;
use crate::policy::names;
use crate::policy::path_map::order;
use crate::policy::paths::{Node, is_settled, is_within};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::SystemTime;
use stockade_jail::sys::lock;

const MAX_DIRECTORIES: usize = 4_000_000;
/// Fewer directories than this are not worth another thread.
const PER_THREAD: usize = 200;
const MAX_THREADS: usize = 8;
/// Listing fewer names than this is as quick as reading a stored index.
const WORTH_STORING: usize = 200;
/// How many indexes a process keeps.
const KEPT: usize = 64;

/// What is indexed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    #[serde(with = "super::stored::path")]
    pub root: PathBuf,
    /// Directories below the root that are not entered.
    #[serde(with = "super::stored::paths")]
    pub skipped: Vec<PathBuf>,
    /// Files are looked at too, for their hard links.
    pub is_writable: bool,
    /// The root is a git directory that nobody vouches for: all of it is entered, and links are noted.
    pub is_suspect: bool,
}

/// Something notable, by its real path.
pub type Finding = (PathBuf, Found);

/// A directory's device, inode and ctime. Absent if a change need not have moved that.
type State = Option<(u64, u64, i64)>;

#[derive(Debug, Serialize, Deserialize)]
struct Directory {
    /// From the root, for which it is empty.
    #[serde(with = "super::stored::path")]
    path: PathBuf,
    state: State,
    notes: Vec<Note>,
}

#[derive(Debug)]
pub struct Tree {
    scope: Scope,
    /// Each comes just before those below it.
    directories: Vec<Directory>,
    /// How many names have been listed since it was stored.
    unstored: usize,
}

#[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
fn state_of(stat: &Stat, now: SystemTime) -> State {
    let ctime = Node::stamp(stat.st_ctime as i64, stat.st_ctime_nsec as i64);
    is_settled(ctime, now).then_some((stat.st_dev as u64, stat.st_ino as u64, ctime))
}

/// Gives nothing if there is no directory at `path`.
fn look_at(root: &OwnedFd, path: &Path, now: SystemTime) -> Option<State> {
    match rustix::fs::statat(root, listing::or_dot(path), AtFlags::SYMLINK_NOFOLLOW) {
        Ok(stat) => FileType::from_raw_mode(stat.st_mode).is_dir().then(|| state_of(&stat, now)),
        Err(rustix::io::Errno::NOENT | rustix::io::Errno::NOTDIR) => None,
        Err(_) => Some(None),
    }
}

/// Most of the time of a `stat` goes on the way to the name, so siblings share that.
fn look_at_each(root: &OwnedFd, directories: &[Directory], now: SystemTime) -> Vec<Option<State>> {
    fn split(directory: &Directory) -> Option<(&OsStr, &Path)> {
        let text = directory.path.as_os_str().as_bytes();
        let at = memchr::memrchr(b'/', text)?;
        Some((OsStr::from_bytes(&text[..at]), OsStr::from_bytes(&text[at + 1..]).as_ref()))
    }
    let mut states = Vec::with_capacity(directories.len());
    for siblings in directories.chunk_by(|a, b| split(a).map(|it| it.0) == split(b).map(|it| it.0))
    {
        let parent = split(&siblings[0]).filter(|_| siblings.len() > 3).map(|it| it.0);
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let parent =
            parent.and_then(|path| rustix::fs::openat(root, path, flags, Mode::empty()).ok());
        states.extend(siblings.iter().map(
            |directory| match parent.as_ref().zip(split(directory)) {
                Some((parent, (_, name))) => look_at(parent, name, now),
                None => look_at(root, &directory.path, now),
            },
        ));
    }
    states
}

impl Scope {
    /// What is notable in it now. The index is kept in this process and in `cache`.
    pub fn survey(&self, cache: Cache) -> io::Result<Vec<Finding>> {
        let tree = self.kept_tree();
        let mut tree = lock(&tree);
        if tree.directories.is_empty() && !self.is_suspect {
            let stored = cache.read(&self.cache_key());
            tree.directories =
                stored.and_then(|it| postcard::from_bytes(&it).ok()).unwrap_or_default();
        }
        let findings = tree.survey()?;
        if tree.unstored > WORTH_STORING + tree.directories.len() / 8 && !self.is_suspect {
            tree.unstored = 0;
            let bytes = postcard::to_vec(&tree.directories);
            cache.store(&self.cache_key(), &bytes.map_err(io::Error::other)?);
        }
        Ok(findings)
    }

    /// Has the next survey list every directory. A file can gain or lose a name while its own stays as it is.
    pub fn forget(&self) {
        for directory in &mut lock(&self.kept_tree()).directories {
            directory.state = None;
        }
    }

    /// Up to `most` of the directories that the last survey found, those nearest the top first.
    /// Those in packages are left out.
    pub fn shallowest(&self, most: usize) -> Vec<PathBuf> {
        let tree = self.kept_tree();
        let tree = lock(&tree);
        let mut paths = Vec::from_iter(tree.directories.iter().map(|it| &it.path));
        paths.sort_by_cached_key(|path| {
            memchr::memchr_iter(b'/', path.as_os_str().as_bytes()).count()
        });
        let wanted = paths.into_iter().filter(|path| !names::is_packaged(path)).take(most);
        wanted.map(|path| self.root.iter().chain(path).collect()).collect()
    }

    pub fn directory_count(&self) -> usize {
        lock(&self.kept_tree()).directories.len()
    }

    pub fn contains(&self, path: &Path) -> bool {
        is_within(path, &self.root) && !self.skipped.iter().any(|dir| is_within(path, dir))
    }

    fn kept_tree(&self) -> Arc<Mutex<Tree>> {
        static TREES: Mutex<Vec<(Scope, Arc<Mutex<Tree>>)>> = Mutex::new(Vec::new());
        let mut trees = lock(&TREES);
        let entry = match trees.iter().position(|(scope, _)| scope == self) {
            Some(at) => trees.remove(at),
            None => (self.clone(), Arc::new(Mutex::new(Tree::new(self.clone())))),
        };
        trees.truncate(KEPT - 1);
        trees.insert(0, entry);
        trees[0].1.clone()
    }

    /// An index that was made by other rules must not be believed.
    fn cache_key(&self) -> Vec<u8> {
        format!("tree 1 {} {self:?} {}", env!("CARGO_PKG_VERSION"), names::TEXT).into()
    }
}

impl Tree {
    pub fn new(scope: Scope) -> Self {
        Self { scope, directories: Vec::new(), unstored: 0 }
    }

    pub fn survey(&mut self) -> io::Result<Vec<Finding>> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match rustix::fs::open(&self.scope.root, flags, Mode::empty()) {
            Ok(root) => self.refresh(&root).inspect_err(|_| self.directories.clear())?,
            Err(rustix::io::Errno::ACCESS) => {
                return Ok(vec![(self.scope.root.clone(), Found::Closed)]);
            }
            Err(errno) if listing::is_gone(errno) => self.directories.clear(),
            Err(errno) => return Err(errno.into()),
        }
        let mut findings = Vec::new();
        for directory in &self.directories {
            findings.extend(
                directory.notes.iter().map(|it| it.finding(&self.scope.root, &directory.path)),
            );
        }
        Ok(findings)
    }

    fn refresh(&mut self, root: &OwnedFd) -> io::Result<()> {
        let now = SystemTime::now();
        let states = self.look_at_all(root, now);
        let is_same = |(state, known): (&Option<State>, &Directory)| {
            known.state.is_some() && *state == Some(known.state)
        };
        if !states.is_empty() && states.iter().zip(&self.directories).all(is_same) {
            return Ok(());
        }
        let mut pending = Vec::from_iter(states.is_empty().then(PathBuf::new));
        let mut kept = Vec::with_capacity(states.len());
        let mut gone: Option<PathBuf> = None;
        for (state, known) in states.iter().zip(std::mem::take(&mut self.directories)) {
            // A link that took a directory's place would make what was below it seem to be there.
            if gone.as_ref().is_some_and(|gone| is_within(&known.path, gone)) {
                continue;
            }
            match state {
                _ if is_same((state, &known)) => kept.push(known),
                Some(_) => pending.push(known.path),
                None => gone = Some(known.path),
            }
        }
        let mut listed = Vec::new();
        let mut seen = foldhash::HashSet::from_iter(pending.iter().cloned());
        while let Some(path) = pending.pop() {
            let Some(listing) = listing::list(root, &path, &self.scope)? else { continue };
            self.unstored += listing.names;
            for child in listing.directories {
                let is_kept = kept.binary_search_by(|it| order(&it.path, &child)).is_ok();
                if !is_kept && seen.insert(child.clone()) {
                    pending.push(child);
                }
            }
            let state = listing.stat.and_then(|stat| state_of(&stat, now));
            listed.push(Directory { path, state, notes: listing.notes });
            if kept.len() + listed.len() > MAX_DIRECTORIES {
                return Err(io::Error::other(format!(
                    "it has more than {MAX_DIRECTORIES} directories"
                )));
            }
        }
        kept.append(&mut listed);
        kept.sort_by(|a, b| order(&a.path, &b.path));
        self.directories = kept;
        Ok(())
    }

    fn look_at_all(&self, root: &OwnedFd, now: SystemTime) -> Vec<Option<State>> {
        let look = |part: &[Directory]| look_at_each(root, part, now);
        let count = self.directories.len();
        if count < 2 * PER_THREAD {
            return look(&self.directories);
        }
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        let threads = (*CORES).min(MAX_THREADS).min(count / PER_THREAD);
        let (own, rest) = self.directories.split_at(count / threads);
        std::thread::scope(|scope| {
            let start =
                |part| (part, std::thread::Builder::new().spawn_scoped(scope, move || look(part)));
            let others = Vec::from_iter(rest.chunks(own.len() + threads).map(start));
            let mut states = look(own);
            for (part, thread) in others {
                states.extend(
                    thread.ok().and_then(|it| it.join().ok()).unwrap_or_else(|| look(part)),
                );
            }
            states
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::paths::SETTLING;
    use std::fs;

    #[test]
    fn a_kept_index_agrees_with_a_new_one_whatever_is_done_to_the_tree() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        let scope = Scope { root: root.clone(), ..Scope::default() };
        let mut kept = Tree::new(scope.clone());
        let mut random = fastrand::Rng::with_seed(15);
        let mut path = |most| {
            let names = ["a", "b", "a-b", ".env", ".git"];
            let parts =
                Vec::from_iter((0..random.usize(1..=most)).map(|_| names[random.usize(..5)]));
            root.join(parts.join("/"))
        };
        let mut found = 0;
        for round in 0..40 {
            for step in 0..12 {
                let _ = match (round + step) % 6 {
                    0 | 1 => fs::create_dir_all(path(3)),
                    2 => fs::write(path(3).join(".env"), ""),
                    3 => fs::rename(path(2), path(2)),
                    4 => std::os::unix::fs::symlink(path(2), path(2)),
                    _ => fs::remove_dir_all(path(2)),
                };
            }
            std::thread::sleep(SETTLING * (round % 2) * 5 / 4);
            let findings = kept.survey().unwrap();
            assert_eq!(findings, Tree::new(scope.clone()).survey().unwrap(), "round {round}");
            found += findings.len();
        }
        assert!(found > 100, "{found}");
    }
}
