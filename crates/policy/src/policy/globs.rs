//! Expanding globs in trees that a run may have prepared: bounded, and never led astray by a link.

use super::paths::{Recorder, is_glob, is_missing};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// Each match costs a mount.
const MAX_MATCHES: usize = 4096;
const MAX_ENTRIES: usize = 1_000_000;

type Listing = Rc<[(OsString, bool)]>;

/// Expands globs, reading each directory once.
pub struct Globber {
    listings: HashMap<PathBuf, Listing>,
    entries: usize,
    recorder: Recorder,
}

impl Globber {
    pub fn new(recorder: &Recorder) -> Self {
        Self { listings: HashMap::new(), entries: 0, recorder: recorder.clone() }
    }

    /// The paths that `pattern` may stand for below `base`. A last literal part is not looked up.
    pub fn expand(&mut self, base: &Path, pattern: &Path) -> io::Result<Vec<PathBuf>> {
        let parts: Vec<&OsStr> = pattern.iter().collect();
        let mut found = Vec::new();
        self.descend(base.to_owned(), &parts, &mut found)?;
        Ok(found)
    }

    fn descend(
        &mut self,
        at: PathBuf,
        parts: &[&OsStr],
        found: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        match parts {
            [] | [_] if found.len() >= MAX_MATCHES => {
                return Err(io::Error::other(format!(
                    "it matches more than {MAX_MATCHES} paths; name the directories that hold them"
                )));
            }
            [] => {
                let meta = self.recorder.reading(&at).symlink_metadata();
                if !meta.is_err_and(|error| is_missing(&error)) {
                    found.push(at);
                }
            }
            [part, rest @ ..] if *part == "**" => {
                self.descend(at.clone(), rest, found)?;
                if !rest.is_empty() {
                    for (name, _) in self.list(&at)?.iter().filter(|(_, is_dir)| *is_dir) {
                        self.descend(at.join(name), parts, found)?;
                    }
                }
            }
            [part, rest @ ..] if is_glob(part) => {
                let pattern = super::patterns::compile(part).map_err(io::Error::other)?;
                for (name, _) in self.list(&at)?.iter() {
                    // A name such as `[id]` may be meant as it stands.
                    if name == part || pattern.matches(&name.to_string_lossy()) {
                        self.descend(at.join(name), rest, found)?;
                    }
                }
            }
            [part, rest @ ..] => self.descend(at.join(part), rest, found)?,
        }
        Ok(())
    }

    /// Each name in `dir`, and whether it is a directory rather than a link to one.
    fn list(&mut self, dir: &Path) -> io::Result<Listing> {
        if let Some(listing) = self.listings.get(dir) {
            return Ok(listing.clone());
        }
        let describe = |entry: io::Result<std::fs::DirEntry>| {
            let entry = entry?;
            Ok((entry.file_name(), entry.file_type()?.is_dir()))
        };
        let listing: Listing = match self.recorder.reading(dir).read_dir() {
            Ok(entries) => entries.map(describe).collect::<io::Result<_>>()?,
            Err(error) if is_missing(&error) || is_sealed(dir) => Rc::new([]),
            Err(error) => return Err(io::Error::other(format!("{}: {error}", dir.display()))),
        };
        self.entries += listing.len();
        if self.entries > MAX_ENTRIES {
            return Err(io::Error::other(format!("it searches more than {MAX_ENTRIES} files")));
        }
        self.listings.insert(dir.to_owned(), listing.clone());
        Ok(listing)
    }
}

/// Whether nothing in `dir`, which cannot be listed, can be reached by its name either.
fn is_sealed(dir: &Path) -> bool {
    !could_be_opened_up(dir) && rustix::fs::access(dir, rustix::fs::Access::EXEC_OK).is_err()
}

/// Whether the directory that blocks the way to `path` is the caller's. A run could close such a
/// directory to hide a file from the next launch, and open it again afterwards.
pub(crate) fn could_be_opened_up(path: &Path) -> bool {
    let nearest = path.ancestors().find_map(|path| path.metadata().ok());
    nearest.is_some_and(|meta| meta.uid() == rustix::process::geteuid().as_raw())
}
