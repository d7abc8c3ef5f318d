//! Finding what a run has left in scratch, and judging what of it was meant. No link is followed.

use super::store::NewEntry;
use super::{Places, Wanted};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use stockade_policy::Policy;
use stockade_policy::names::SCRATCH;

pub const MAX_ITEMS: usize = 50_000;
/// Directories count too, towards this.
const MAX_VISITS: usize = 4 * MAX_ITEMS;
const MAX_PATH: usize = 2048;
const BLOCK: u64 = 4096;
const READING: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

/// A file or a link.
pub struct Item {
    /// As the run knew it.
    pub path: PathBuf,
    place: usize,
    is_link: bool,
    pub bytes: u64,
    /// It, or the directory that it is in, if that looks meant.
    pub meant: Option<PathBuf>,
}

#[derive(Default)]
pub struct Found {
    pub items: Vec<Item>,
    /// Something that was installed in the home.
    pub installed: Option<PathBuf>,
    pub is_cut_short: bool,
}

struct Search<'a> {
    policy: &'a Policy,
    /// The words of the command's arguments.
    words: Vec<&'a Path>,
    /// In seconds.
    began: i64,
    place: usize,
    top: &'a Path,
    has_mounts: bool,
    visits: usize,
    found: Found,
}

pub fn search(policy: &Policy, wanted: &Wanted, places: &Places) -> Found {
    let mut search = Search {
        policy,
        words: wanted.words(),
        began: wanted.began_seconds(),
        place: 0,
        top: Path::new(""),
        has_mounts: places.has_mounts,
        visits: 0,
        found: Found::default(),
    };
    for (index, (top, dir)) in places.dirs.iter().enumerate() {
        (search.place, search.top) = (index, top);
        if let Ok(stat) = fs::fstat(dir) {
            search.enter(dir.as_fd(), ".".as_ref(), &stat, Path::new(""), top.starts_with("/dev"));
        }
    }
    search.found
}

/// The run may have taken away its owner's rights.
fn open_up(dir: BorrowedFd, name: &OsStr, stat: &Stat, rights: Mode) {
    let mode = Mode::from_raw_mode(stat.st_mode);
    if !mode.contains(rights) {
        let _ = fs::chmodat(dir, name, mode | rights, AtFlags::empty());
    }
}

impl Search<'_> {
    /// `inside` is the directory's path from the top of its place.
    fn enter(
        &mut self,
        parent: BorrowedFd,
        name: &OsStr,
        stat: &Stat,
        inside: &Path,
        is_cache: bool,
    ) {
        open_up(parent, name, stat, Mode::RUSR | Mode::XUSR);
        let opened = fs::openat(parent, name, READING | OFlags::DIRECTORY, Mode::empty());
        let Ok(mut dir) = opened.and_then(Dir::new) else { return };
        while let Some(Ok(entry)) = dir.read() {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            self.visits += 1;
            if self.visits > MAX_VISITS
                || self.found.items.len() == MAX_ITEMS
                || inside.as_os_str().len() > MAX_PATH
            {
                self.found.is_cut_short = true;
                return;
            }
            if name != "."
                && name != ".."
                && let Ok(fd) = dir.fd()
            {
                self.visit(fd, stat, &inside.join(name), is_cache);
            }
        }
    }

    #[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
    fn visit(&mut self, dir: BorrowedFd, above: &Stat, inside: &Path, is_cache: bool) {
        let (files, path) = (&self.policy.files, self.top.join(inside));
        let rule = files.rules.get(&path);
        let is_seed = || self.policy.home.seeds.iter().any(|(seed, _)| *seed == path);
        if rule.is_some_and(|rule| !rule.access.shows_host()) || is_seed() {
            return;
        }
        let name = inside.file_name().unwrap_or_default();
        let Ok(stat) = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) else { return };
        let kind = FileType::from_raw_mode(stat.st_mode);
        let is_fixture = kind.is_symlink() && (rule.is_some() || files.links.contains_key(&path))
            || rule.is_some() && kind.is_file() && stat.st_size == 0;
        // On overlayfs a file's device can differ from its directory's.
        let is_mount = stat.st_dev != above.st_dev && (kind.is_dir() || self.has_mounts);
        if is_fixture || is_mount {
            return;
        }
        // Most runs leave only the way to their mounts, and need not load the names.
        let is_made_cache = self.policy.home.directories.contains(&path);
        if kind.is_dir() && (is_made_cache || rule.is_some() || files.below(&path).next().is_some())
        {
            return self.enter(dir, name, &stat, inside, is_cache || is_made_cache);
        }
        // A file that was moved here keeps its time.
        let is_old = (stat.st_mtime as i64) < self.began - 1;
        let is_named = self.words.iter().any(|word| word.ends_with(name));
        let is_rescued = is_cache && is_old && is_named;
        let is_cache = !is_rescued && (is_cache || SCRATCH.caches.matches(inside));
        if self.top == self.policy.caller.home && rule.is_none() && SCRATCH.installs.matches(inside)
        {
            self.found.installed.get_or_insert(path.clone());
        }
        if kind.is_dir() && (!is_cache || may_hold_installs(inside)) {
            self.enter(dir, name, &stat, inside, is_cache);
        } else if !is_cache && (kind.is_file() || kind.is_symlink()) {
            if kind.is_file() {
                open_up(dir, name, &stat, Mode::RUSR);
            }
            // One in the place of a grant's link was for the host.
            let is_moved = is_old || rule.is_some();
            self.found.items.push(Item {
                meant: self.meant(inside, is_moved),
                place: self.place,
                is_link: kind.is_symlink(),
                bytes: (stat.st_size as u64).max(1).div_ceil(BLOCK) * BLOCK,
                path,
            });
        }
    }

    fn meant(&self, inside: &Path, is_moved: bool) -> Option<PathBuf> {
        let is_named = |part: &&Path| {
            let is_at_top = part.iter().count() == 1;
            self.words
                .iter()
                .any(|word| word.ends_with(part) && (is_at_top || word.iter().count() > 1))
        };
        let parts = || inside.ancestors().filter(|part| !part.as_os_str().is_empty());
        let is_in_plain_sight = !inside.as_os_str().as_bytes().starts_with(b".");
        let is_document = is_in_plain_sight && self.top == self.policy.caller.home;
        let meant = parts().find(is_named).or(parts().last().filter(|_| is_document));
        let moved = if is_in_plain_sight { parts().last() } else { Some(inside) };
        meant.or(moved.filter(|_| is_moved)).map(|part| self.top.join(part))
    }
}

fn may_hold_installs(dir: &Path) -> bool {
    SCRATCH.installs.0.iter().any(|pattern| {
        let mut names = Path::new(pattern.as_str()).iter();
        dir.iter().all(|name| names.next().is_some_and(|it| it == name || it == "*"))
            && names.next().is_some()
    })
}

impl Item {
    pub fn copy_to(&self, places: &Places, entry: &NewEntry) -> io::Result<()> {
        let (top, dir) = &places.dirs[self.place];
        let inside = self.path.strip_prefix(top).map_err(io::Error::other)?;
        let mut dir: OwnedFd = dir.try_clone()?;
        for name in inside.parent().into_iter().flatten() {
            dir = fs::openat(dir, name, READING | OFlags::DIRECTORY, Mode::empty())?;
        }
        let name = inside.file_name().unwrap_or_default();
        if self.is_link {
            let text = fs::readlinkat(dir, name, Vec::new())?;
            return entry.add_link(&self.path, OsStr::from_bytes(text.as_bytes()));
        }
        entry.add_file(&self.path, &fs::openat(dir, name, READING, Mode::empty())?.into())
    }
}
