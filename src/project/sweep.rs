//! Setting aside what a run has left that the host would act on. Nothing is deleted, and no link is
//! followed.

use crate::tree::{free_name, open_directory};
use rustix::fs::{self, Mode, OFlags};
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use stockade_policy::project::{Hazard, Remedy};
use stockade_policy::text::quoted;

/// Each round can open directories that hide more. After this many, the rest are shut instead.
const MOST_ROUNDS: usize = 32;
const MOST_NAMED: usize = 3;

#[derive(Debug, Default)]
pub struct Swept {
    /// Where each thing was, and where it is now.
    pub held: Vec<(PathBuf, PathBuf)>,
    /// Why something may have been left as it was.
    pub failure: Option<String>,
}

impl Swept {
    pub fn add(&mut self, more: Self) {
        self.held.extend(more.held);
        self.failure = self.failure.take().or(more.failure);
    }

    /// Each path once, as text.
    pub fn paths(&self) -> Vec<String> {
        let mut seen = HashSet::new();
        let paths = self.held.iter().map(|(path, _)| path).filter(|path| seen.insert(*path));
        paths.map(|path| path.to_string_lossy().into_owned()).collect()
    }

    /// One line that says what was held, and how someone in `cwd` can take it.
    pub fn note(&self, cwd: &Path) -> Option<String> {
        let short = |path: &Path| {
            let below = path
                .strip_prefix(cwd)
                .ok()
                .filter(|it| !it.as_os_str().as_bytes().starts_with(b"-"));
            quoted(below.unwrap_or(path))
        };
        let paths = self.paths();
        let mut names =
            Vec::from_iter(paths.iter().take(MOST_NAMED).map(|it| short(it.as_ref()))).join(", ");
        if paths.len() > MOST_NAMED {
            names += &format!(" and {} more", paths.len() - MOST_NAMED);
        }
        let first = &self.held.first()?.0;
        let (path, now) = self.held.iter().rfind(|(path, _)| path == first)?;
        let command = match path == now {
            true => format!("chmod u+rwx {}", short(path)),
            false => format!("mv {} {}", short(now), short(path)),
        };
        Some(format!(
            "held {names}, which the host would act on unasked; to take one, read it and then: {command}"
        ))
    }
}

/// Deals with the hazards that `find` gives, until it gives no more.
pub fn sweep(mut find: impl FnMut() -> io::Result<Vec<Hazard>>) -> Swept {
    let mut swept = Swept::default();
    let mut unlocked = Vec::new();
    let mut is_over = HashSet::new();
    for round in 0..=MOST_ROUNDS {
        let mut hazards = find().unwrap_or_else(|error| {
            swept.failure = Some(format!("what the run left could not be searched ({error})"));
            Vec::new()
        });
        hazards.retain(|(path, _)| !is_over.contains(path));
        if hazards.is_empty() {
            break;
        }
        // The deepest first, so that no path is moved before its turn.
        for (path, remedy) in hazards.into_iter().rev() {
            let outcome = match remedy {
                Remedy::Unlock if round < MOST_ROUNDS => {
                    is_over.insert(path.clone());
                    // The run cannot have written in one that is another user's.
                    unlocked
                        .extend(change_mode(&path, |mode| mode | 0o700).map(|mode| (path, mode)));
                    continue;
                }
                Remedy::Unlock | Remedy::Lock => {
                    is_over.insert(path.clone());
                    change_mode(&path, |_| 0).map(|_| path.clone())
                }
                Remedy::SetAside => set_aside(&path, None),
                Remedy::Replace(contents) => set_aside(&path, Some(&contents)),
            };
            match outcome {
                Ok(now) => swept.held.push((path, now)),
                Err(error) if stockade_policy::paths::is_missing(&error) => {}
                Err(error) => {
                    swept.failure =
                        Some(format!("{} could not be set aside ({error})", quoted(&path)));
                    is_over.insert(path);
                }
            }
        }
    }
    for (path, mode) in unlocked.into_iter().rev() {
        let _ = change_mode(&path, |_| mode);
    }
    swept.held.sort_by(|a, b| a.0.cmp(&b.0));
    swept
}

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput.into())
}

/// Returns the mode that the directory `dir` had.
fn change_mode(dir: &Path, change: impl FnOnce(u32) -> u32) -> io::Result<u32> {
    let mode = dir.symlink_metadata()?.mode() & 0o7777;
    let wanted = Mode::from_raw_mode(change(mode) as _);
    #[cfg(target_os = "linux")]
    fs::chmod(stockade_jail::sys::path_of(&open_directory(dir)?), wanted)?;
    #[cfg(not(target_os = "linux"))]
    fs::chmodat(
        open_directory(split(dir)?.0)?,
        split(dir)?.1,
        wanted,
        fs::AtFlags::SYMLINK_NOFOLLOW,
    )?;
    Ok(mode)
}

/// Returns where it went.
fn set_aside(path: &Path, replacement: Option<&[u8]>) -> io::Result<PathBuf> {
    let (parent, name) = split(path)?;
    let is_locked = fs::access(parent, fs::Access::WRITE_OK).is_err();
    let mode = is_locked.then(|| change_mode(parent, |mode| mode | 0o700)).transpose()?;
    let held = open_directory(parent).and_then(|dir| {
        let held = free_name(&dir, name);
        fs::renameat(&dir, name, &dir, &held)?;
        if let Some(contents) = replacement {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            match fs::openat(&dir, name, flags, Mode::from_raw_mode(0o666)) {
                // The next round judges whatever has taken its place.
                Err(rustix::io::Errno::EXIST) => {}
                file => File::from(file?).write_all(contents)?,
            }
        }
        Ok(parent.join(held))
    });
    if let Some(mode) = mode {
        change_mode(parent, |_| mode)?;
    }
    held
}
