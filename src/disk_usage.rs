//! The space taken by a directory that a run is writing to, whatever the run does to hide it.

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;
use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

/// A deeper tree is not measured, so it could hold anything.
const MAX_DEPTH: usize = 512;
const UNMEASURABLE: u64 = 1 << 61;
const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

#[derive(Debug, Default)]
pub struct DiskMeter {
    /// The least that the whole filesystem has had in use.
    least_used: Option<u64>,
}

#[derive(Default)]
struct Walk {
    /// Give a closed directory its rights back, for as long as it takes to measure it.
    opens_up: bool,
    found_closed: bool,
    linked: HashSet<u64>,
    total: u64,
}

impl DiskMeter {
    /// How much the whole filesystem has grown, of which the run's share can be no more.
    fn growth(&mut self, dir: &Path) -> io::Result<u64> {
        let filesystem = fs::statvfs(dir)?;
        let used = (filesystem.f_blocks - filesystem.f_bfree) * filesystem.f_frsize;
        let least = self.least_used.map_or(used, |least| least.min(used));
        self.least_used = Some(least);
        Ok(used - least)
    }

    /// The bytes below `dir`. A closed directory is left alone unless it could take that past
    /// `limit`: the run may be testing that it is closed.
    pub fn measure(&mut self, dir: &Path, limit: u64) -> io::Result<u64> {
        let growth = self.growth(dir)?;
        let name = CString::new(dir.as_os_str().as_encoded_bytes())?;
        let mut walk = Walk::default();
        walk.enter(fs::CWD, &name, 0)?;
        if walk.found_closed && walk.total + growth >= limit {
            walk = Walk { opens_up: true, ..Walk::default() };
            walk.enter(fs::CWD, &name, 0)?;
        }
        Ok(walk.total)
    }
}

impl Walk {
    fn enter(&mut self, parent: BorrowedFd, name: &CStr, depth: usize) -> rustix::io::Result<()> {
        if depth > MAX_DEPTH {
            self.total = UNMEASURABLE;
            return Ok(());
        }
        let mut result = self.add_entries(parent, name, depth);
        if result == Err(Errno::ACCESS) && self.opens_up {
            result = with_rights(parent, name, || self.add_entries(parent, name, depth));
        }
        self.found_closed |= result == Err(Errno::ACCESS);
        match result {
            Err(Errno::ACCESS) if !self.opens_up => Ok(()),
            // It has been removed or replaced since it was listed.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(()),
            result => result,
        }
    }

    #[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
    fn add_entries(
        &mut self,
        parent: BorrowedFd,
        name: &CStr,
        depth: usize,
    ) -> rustix::io::Result<()> {
        let mut dir = Dir::new(fs::openat(parent, name, DIRECTORY, Mode::empty())?)?;
        while let Some(entry) = dir.read() {
            let entry = entry?;
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let stat = match fs::statat(dir.fd()?, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                stat => stat?,
            };
            if stat.st_nlink == 1 || self.linked.insert(stat.st_ino as u64) {
                self.total = UNMEASURABLE.min(self.total + stat.st_blocks as u64 * 512);
            }
            if FileType::from_raw_mode(stat.st_mode).is_dir() {
                self.enter(dir.fd()?, name, depth + 1)?;
            }
        }
        Ok(())
    }
}

/// Runs `measure` while the directory `name` can be read, and changes nothing that a link leads to.
fn with_rights(
    parent: BorrowedFd,
    name: &CStr,
    measure: impl FnOnce() -> rustix::io::Result<()>,
) -> rustix::io::Result<()> {
    let mode = Mode::from_raw_mode(fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode);
    #[cfg(target_os = "linux")]
    let handle = fs::openat(parent, name, DIRECTORY | OFlags::PATH, Mode::empty())?;
    #[cfg(target_os = "linux")]
    let set_mode = |mode| fs::chmod(stockade_jail::sys::path_of(&handle), mode);
    #[cfg(not(target_os = "linux"))]
    let set_mode = |mode| fs::chmodat(parent, name, mode, AtFlags::SYMLINK_NOFOLLOW);
    set_mode(mode | Mode::RUSR | Mode::XUSR)?;
    measure().and(set_mode(mode))
}
