//! Setting aside what a run leaves in scratch, so that moving a file to `/tmp` does not destroy it.

mod find;
mod replaced;
pub mod store;

pub use replaced::GrantedFiles;

use crate::job::Places;
use crate::project::sweep;
use find::{Found, Item};
use std::ffi::{OsStr, OsString};
use std::fs::{DirEntry, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use stockade_policy::Policy;
use stockade_policy::project::{Baseline, Scope, Tree};
use stockade_policy::text::quoted;
use store::{MAX_RUN_BYTES, NewEntry};

const MOST_NAMED: usize = 3;

/// What a command was started with.
pub struct Wanted {
    pub argv: Vec<OsString>,
    pub began: SystemTime,
}

impl Wanted {
    /// The arguments, and each word of one that is a script.
    fn words(&self) -> Vec<&Path> {
        let is_between = |byte: &u8| b" \t\n\"'=;&|<>(),".contains(byte);
        let arguments = self.argv.iter().skip(1).map(|it| it.as_bytes());
        let words = arguments.flat_map(|it| it.split(is_between).chain([it]));
        words.map(|it| Path::new(OsStr::from_bytes(it))).collect()
    }

    fn began_seconds(&self) -> i64 {
        self.began.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_secs() as i64)
    }
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub dir: Option<PathBuf>,
    pub notes: Vec<String>,
}

/// No process of the run may be left. `orphans` are files that it wrote and that have lost their names.
pub fn set_aside(
    policy: &Policy,
    wanted: &Wanted,
    places: &Places,
    orphans: Vec<(PathBuf, File)>,
) -> Outcome {
    let Found { mut items, installed, is_cut_short } = find::search(policy, wanted, places);
    let mut outcome = Outcome::default();
    outcome.notes.extend(installed.map(|path| {
        format!(
            "what was installed at {} is gone with the run's fresh home; --home project keeps it",
            quoted(path)
        )
    }));
    outcome.notes.extend(put_in_kept_home(policy, wanted));
    if items.is_empty() && orphans.is_empty() {
        return outcome;
    }
    items.sort_by_key(|item| (item.meant.is_none(), item.bytes));
    let mut room = MAX_RUN_BYTES;
    let (kept, too_large): (Vec<_>, Vec<_>) = items
        .iter()
        .partition(|item| room.checked_sub(item.bytes).map(|left| room = left).is_some());
    let save = || {
        let entry = NewEntry::create(&policy.caller.state, MAX_RUN_BYTES - room)?;
        for (path, file) in &orphans {
            entry.add_file(path, file)?;
        }
        for item in &kept {
            item.copy_to(places, &entry)?;
        }
        std::io::Result::Ok(entry.dir)
    };
    match save() {
        Ok(dir) => {
            disarm(&dir);
            outcome.notes.extend(names(&kept).map(|names| {
                format!(
                    "the run left {names} in scratch, which is gone; there is a copy in {}",
                    quoted(&dir)
                )
            }));
            outcome.dir = Some(dir);
        }
        Err(error) => outcome
            .notes
            .push(format!("what the run left in scratch could not all be kept: {error}")),
    }
    if let Some(first) = too_large.first() {
        outcome.notes.push(format!(
            "{} was not kept: a run's leftovers may take 1 GiB",
            quoted(&first.path)
        ));
    } else if is_cut_short {
        outcome
            .notes
            .push(format!("only the first {} files in scratch were kept", find::MAX_ITEMS));
    }
    outcome
}

/// Tells of a file that went to a kept home and looks meant for the real one.
fn put_in_kept_home(policy: &Policy, wanted: &Wanted) -> Option<String> {
    let kept = policy.written_home()?.files();
    let (words, began) = (wanted.words(), wanted.began_seconds());
    let looks_meant = |entry: &DirEntry| {
        let name = entry.file_name();
        let is_fixture = || policy.files.rules.get(&policy.caller.home.join(&name)).is_some();
        let is_named = words.iter().any(|word| word.ends_with(&name));
        !name.as_bytes().starts_with(b".")
            && entry.metadata().is_ok_and(|meta| {
                !meta.is_symlink()
                    && meta.ctime() >= began
                    && (is_named || meta.mtime() < began - 1)
            })
            && !is_fixture()
    };
    let entry = kept.read_dir().ok()?.flatten().find(looks_meant)?;
    Some(format!(
        "{} is in the run's kept home, and not in yours: it is at {}",
        quoted(policy.caller.home.join(entry.file_name())),
        quoted(entry.path())
    ))
}

/// Those of `items` that look meant, in words.
fn names(items: &[&Item]) -> Option<String> {
    let mut meant = Vec::from_iter(items.iter().filter_map(|item| item.meant.as_deref()));
    meant.sort();
    meant.dedup_by(|later: &mut &Path, earlier| later.starts_with(*earlier));
    let shown = Vec::from_iter(meant.iter().take(MOST_NAMED).map(quoted)).join(", ");
    match meant.len() {
        0 => None,
        1..=MOST_NAMED => Some(shown),
        count => Some(format!("{shown} and {} more", count - MOST_NAMED)),
    }
}

/// Whoever goes to look must not have their prompt run a repository's hooks.
fn disarm(dir: &Path) {
    let scope = Scope { root: dir.into(), is_writable: true, ..Scope::default() };
    let baseline = Baseline { scopes: vec![scope], ..Baseline::default() };
    sweep(|| baseline.hazards(&mut |scope| Tree::new(scope.clone()).survey()));
}
