//! Making a directory of the host's ready to be a run's home. Earlier runs can have left anything in
//! a kept one, so no link in it is followed.

use crate::caller::make_own_directory;
use crate::tree::{free_name, naming, open_directory};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use stockade_policy::Policy;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::home::{KeptHome, looks_like_placeholder};
use stockade_policy::plan::home::{Fixture, HomePlan, OWN_TMP};
use stockade_policy::text::quoted;

/// In a kept home's directory: the path of its project, and a lock for whoever changes its fixtures.
pub const PROJECT_FILE: &str = "project";
const LOCK_FILE: &str = "lock";
/// It is there while the fixtures are those of a sandbox with no mounts.
const LINKS_FILE: &str = "has-links";
const NEW_FILE: OFlags =
    OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::EXCL).union(OFlags::CLOEXEC);

/// While this is held, a kept home is in use.
#[derive(Debug)]
pub struct InUse(#[expect(dead_code, reason = "it is locked")] File);

/// Fills the directory that stands in for scratch, and the home if `policy` keeps one.
pub fn furnish_without_mounts(
    policy: &Policy,
    scratch: &Path,
    plan: Option<&HomePlan>,
) -> Result<Option<InUse>> {
    let fill = || {
        std::fs::create_dir(scratch.join(OWN_TMP))?;
        if let Some(plan) = plan.filter(|_| policy.written_home().is_none()) {
            fs::mkdir(&plan.dir, Mode::RWXU)?;
            place_all(plan, &HashSet::new())?;
        }
        io::Result::Ok(())
    };
    fill().or_refuse(ErrorKind::Setup, "cannot make the run's home")?;
    plan.zip(policy.written_home()).map(|(plan, kept)| furnish_kept(kept, plan, true)).transpose()
}

pub fn has_links(kept: &KeptHome) -> bool {
    kept.dir.join(LINKS_FILE).exists()
}

pub fn furnish_kept(kept: &KeptHome, plan: &HomePlan, has_links: bool) -> Result<InUse> {
    let doing = format_args!("cannot use the home in {}", quoted(&kept.dir));
    update(kept, plan, has_links).or_refuse(ErrorKind::Setup, doing)
}

/// Returns the lock on the home's fixtures, the one on its use, and whether it has no other user.
pub fn lock(kept: &KeptHome) -> io::Result<(File, File, bool)> {
    let changing = File::create(kept.dir.join(LOCK_FILE))?;
    changing.lock()?;
    let using = File::open(&kept.dir)?;
    let is_alone = using.try_lock().is_ok();
    Ok((changing, using, is_alone))
}

fn update(kept: &KeptHome, plan: &HomePlan, has_links: bool) -> io::Result<InUse> {
    if !plan.dir.is_dir() {
        make_own_directory(&plan.dir)?;
        if let Some(project) = &kept.project {
            std::fs::write(kept.dir.join(PROJECT_FILE), project.as_os_str().as_bytes())?;
        }
    }
    let (_changing, using, is_alone) = lock(kept)?;
    using.lock_shared()?;
    let known = kept.placeholders();
    let placed = plan.fixtures.iter().filter(|(_, it)| !matches!(it, Fixture::Seed(_)));
    let mut wanted: HashSet<PathBuf> = placed.map(|(path, _)| path.clone()).collect();
    // Another run may still need them.
    if is_alone {
        for stale in known.difference(&wanted) {
            let _ = remove_placeholder(&plan.dir.join(stale));
        }
    } else {
        wanted.extend(known.iter().cloned());
    }
    if wanted != known {
        let list = wanted.iter().flat_map(|path| path.as_os_str().as_bytes().iter().chain(&[0]));
        std::fs::write(kept.ledger(), Vec::from_iter(list.copied()))?;
    }
    match (has_links, self::has_links(kept)) {
        (true, false) => std::fs::write(kept.dir.join(LINKS_FILE), "")?,
        (false, true) => std::fs::remove_file(kept.dir.join(LINKS_FILE))?,
        _ => {}
    }
    place_all(plan, &known)?;
    Ok(InUse(using))
}

/// Fails if what is at `path` is a run's own.
fn remove_placeholder(path: &Path) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let dir = open_directory(parent)?;
    let flags = match path.symlink_metadata()? {
        meta if looks_like_placeholder(&meta) => AtFlags::empty(),
        _ => AtFlags::REMOVEDIR,
    };
    Ok(fs::unlinkat(dir, name, flags)?)
}

fn place_all(plan: &HomePlan, known: &HashSet<PathBuf>) -> io::Result<()> {
    let home = Furnishing { top: open_directory(&plan.dir)?, plan, known };
    for (path, fixture) in &plan.fixtures {
        naming(path, home.place(path, fixture))?;
    }
    Ok(())
}

struct Furnishing<'a> {
    top: OwnedFd,
    plan: &'a HomePlan,
    /// The placeholders of earlier runs.
    known: &'a HashSet<PathBuf>,
}

impl Furnishing<'_> {
    fn place(&self, path: &Path, fixture: &Fixture) -> io::Result<()> {
        let mut dir = self.top.try_clone()?;
        let mut so_far = PathBuf::new();
        for name in path.parent().into_iter().flatten() {
            so_far.push(name);
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            dir = match fs::openat(&dir, name, flags, Mode::empty()) {
                Ok(next) => next,
                // What a run has put on the way to a seed is its own.
                Err(errno) if errno != Errno::NOENT && matches!(fixture, Fixture::Seed(_)) => {
                    return Ok(());
                }
                Err(_) => {
                    self.place_in(&dir, &so_far, &Fixture::Directory)?;
                    fs::openat(&dir, name, flags, Mode::empty())?
                }
            };
        }
        self.place_in(&dir, path, fixture)
    }

    /// `dir` is the directory that `path` is in.
    fn place_in(&self, dir: &OwnedFd, path: &Path, fixture: &Fixture) -> io::Result<()> {
        let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
        if let Ok(stat) = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
            let kind = FileType::from_raw_mode(stat.st_mode);
            if serves_as(dir, name, kind, fixture) {
                return Ok(());
            }
            let is_ours = self.known.contains(path) || kind.is_dir();
            if !is_ours || remove_placeholder(&self.plan.dir.join(path)).is_err() {
                fs::renameat(dir, name, dir, free_name(dir, name))?;
            }
        }
        let (contents, mode): (&[u8], _) = match fixture {
            Fixture::Directory => return Ok(fs::mkdirat(dir, name, Mode::from_raw_mode(0o755))?),
            Fixture::Link(target) => return Ok(fs::symlinkat(target, dir, name)?),
            Fixture::File => (b"", 0),
            Fixture::Copy(contents) => (contents, 0o400),
            Fixture::Seed(contents) => (contents, 0o644),
        };
        File::from(fs::openat(dir, name, NEW_FILE, Mode::from_raw_mode(mode))?).write_all(contents)
    }
}

/// Whether the `kind` of file that is at `name` in `dir` will do for `fixture`.
fn serves_as(dir: &OwnedFd, name: &OsStr, kind: FileType, fixture: &Fixture) -> bool {
    match fixture {
        Fixture::Directory => kind.is_dir(),
        Fixture::File => kind.is_file(),
        Fixture::Seed(_) => true,
        Fixture::Link(target) => fs::readlinkat(dir, name, Vec::new())
            .is_ok_and(|text| text.as_bytes() == target.as_os_str().as_bytes()),
        Fixture::Copy(contents) => {
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let mut found = Vec::new();
            kind.is_file()
                && fs::openat(dir, name, flags, Mode::empty()).is_ok_and(|file| {
                    File::from(file).take(contents.len() as u64 + 1).read_to_end(&mut found).is_ok()
                })
                && found == *contents
        }
    }
}
