//! Installed programs work as they do outside: those on `PATH`, with what the system keeps for them
//! and with the user's settings, less every secret.

mod packaged;
pub mod public;
pub(super) mod search_path;
pub mod settings;

use super::caller::Caller;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub const TEXT: &str = include_str!("../../../data/installed.toml");

pub(crate) static PLACES: LazyLock<Places> =
    LazyLock::new(|| toml::from_str(TEXT).expect("the built-in places are valid"));

/// `data/installed.toml` says what each list is.
#[derive(Deserialize)]
pub(crate) struct Places {
    pub settings: Vec<PathBuf>,
    pub certificates: Vec<String>,
    pub stores: Vec<PathBuf>,
    pub unshared: Vec<PathBuf>,
    pub extensible: Vec<PathBuf>,
    pub copied: Vec<PathBuf>,
    pub shared: Vec<PathBuf>,
    pub installation: Vec<String>,
    pub moved: BTreeMap<String, PathBuf>,
    pub anchors: BTreeMap<String, [PathBuf; 2]>,
}

/// A directory of the home that a variable has moved.
#[derive(Debug, Clone)]
pub(crate) struct Moved {
    pub variable: &'static str,
    /// As a profile writes it.
    pub usual: &'static Path,
    pub now: PathBuf,
}

pub(crate) fn moved_places(caller: &Caller) -> Vec<Moved> {
    let mut moved = Vec::new();
    for (variable, usual) in &PLACES.moved {
        if let Some(now) = caller.env.get(OsStr::new(variable)).map(PathBuf::from)
            && now.is_absolute()
            && now != caller.absolute(usual, &caller.cwd)
        {
            moved.push(Moved { variable, usual, now });
        }
    }
    moved
}

/// `entry` of a built-in list, starting with the variable that has moved it, if one has.
pub(crate) fn after_moves(entry: &Path, moved: &[Moved]) -> Option<PathBuf> {
    moved.iter().find_map(|place| {
        Some(Path::new(&format!("${}", place.variable)).join(entry.strip_prefix(place.usual).ok()?))
    })
}

/// Whether the real path `path` is at or below one of `entries`, which start at the home.
pub(crate) fn is_in(entries: &[PathBuf], caller: &Caller, path: &Path) -> bool {
    let Ok(inside) = path.strip_prefix(&caller.home) else { return false };
    entries.iter().any(|entry| entry.strip_prefix("~").is_ok_and(|it| inside.starts_with(it)))
}

/// Whether `dir` is a directory of the home that many programs share.
pub fn is_shared(caller: &Caller, dir: &Path) -> bool {
    dir.strip_prefix(&caller.home).is_ok_and(|inside| PLACES.shared.iter().any(|it| it == inside))
}
