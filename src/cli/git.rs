//! `stockade git`.

use super::print::{self, BAD, plain, tell};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use stockade_git::history::{self, Snapshot};
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::git::GitHome;
use stockade_policy::git::refs::{Refs, Target};
use stockade_policy::text::quoted;

#[derive(clap::Subcommand)]
pub enum Git {
    /// List the snapshots of this repository's refs; one is taken before a run changes any
    Snapshots,
    /// Put back the refs of a snapshot, and the objects that runs have deleted
    Restore {
        /// Its number in `stockade git snapshots` [default: the latest whose refs differ]
        number: Option<usize>,
    },
}

impl Git {
    pub fn main(self) -> Result<u8> {
        let home = home()?;
        let snapshots = history::snapshots(&home);
        let now = current_refs(&home)?;
        let Self::Restore { number } = self else {
            for (number, snapshot) in (1..).zip(&snapshots) {
                let time = humantime::format_rfc3339_seconds(snapshot.time);
                let refs = describe(&differences(snapshot, &now)?);
                print::line(plain(format_args!("{number:3}  {time}  since moved or gone: {refs}")));
            }
            return Ok(0);
        };
        let differs = |it: &Snapshot| differences(it, &now).is_ok_and(|refs| !refs.is_empty());
        let number = number.unwrap_or_else(|| snapshots.iter().position(differs).unwrap_or(0) + 1);
        match number.checked_sub(1).and_then(|at| snapshots.get(at)) {
            Some(snapshot) => restore(snapshot, &home, &now),
            None => Err(ErrorKind::Usage.because(format!(
                "there is no snapshot {number}; this repository has {}",
                snapshots.len()
            ))),
        }
    }
}

fn describe(refs: &Refs) -> String {
    const MOST_NAMED: usize = 4;
    let names = refs.keys().take(MOST_NAMED).map(|name| quoted(OsStr::from_bytes(name)));
    let names = Vec::from_iter(names).join(", ");
    match refs.len() {
        0 => "nothing".into(),
        1..=MOST_NAMED => names,
        count => format!("{names} and {} more", count - MOST_NAMED),
    }
}

/// What git prints, or why it failed.
fn git(arguments: &[&[u8]]) -> Result<Vec<u8>> {
    let output =
        Command::new("git").args(arguments.iter().map(|it| OsStr::from_bytes(it))).output();
    let output = output.or_refuse(ErrorKind::Usage, "cannot run git")?;
    match output.status.success() {
        true => Ok(output.stdout.trim_ascii_end().into()),
        false => Err(ErrorKind::Usage.because(String::from_utf8_lossy(&output.stderr).trim())),
    }
}

fn home() -> Result<GitHome> {
    let dir = git(&[b"rev-parse", b"--git-common-dir"])?;
    let dir = std::fs::canonicalize(OsStr::from_bytes(&dir));
    dir.and_then(|dir| GitHome::of(&dir)).or_refuse(ErrorKind::Usage, "cannot find the repository")
}

fn current_refs(home: &GitHome) -> Result<Refs> {
    history::refs_now(home).or_refuse(ErrorKind::Usage, "cannot read the refs")
}

/// The refs of `snapshot` that are different `now`.
fn differences(snapshot: &Snapshot, now: &Refs) -> Result<Refs> {
    let mut refs = snapshot.refs().or_refuse(ErrorKind::Usage, "cannot read the snapshot")?;
    // The working tree is left as it is, so `HEAD` is too. A commit that only it named gets a ref.
    if let Some(id @ Target::Id(_)) =
        refs.remove(&b"HEAD"[..]).filter(|it| now.get(&b"HEAD"[..]) != Some(it))
    {
        refs.insert(b"refs/stockade/HEAD".into(), id);
    }
    refs.retain(|name, target| name.starts_with(b"refs/") && now.get(name) != Some(target));
    Ok(refs)
}

fn restore(snapshot: &Snapshot, home: &GitHome, now: &Refs) -> Result<u8> {
    let refs = differences(snapshot, now)?;
    history::take_snapshot(home)
        .or_refuse(ErrorKind::Usage, "cannot record the refs as they are")?;
    let files = snapshot
        .restore_objects(home)
        .or_refuse(ErrorKind::Usage, "cannot put back the objects")?;
    let mut status = 0;
    for (name, target) in &refs {
        let text = target.text();
        let restored = match target {
            Target::Id(_) => {
                git(&[b"update-ref", b"--no-deref", b"-m", b"stockade: restore", name, &text])
            }
            Target::Name(target) => git(&[b"symbolic-ref", name, target]),
        };
        let name = quoted(OsStr::from_bytes(name));
        match restored {
            Ok(_) => print::line(plain(format_args!(
                "restored {name} to {}",
                String::from_utf8_lossy(&text)
            ))),
            Err(error) => {
                tell(
                    BAD,
                    format_args!(
                        "{name} was {}, and is not restored: {error}",
                        String::from_utf8_lossy(&text)
                    ),
                );
                status = 1;
            }
        }
    }
    snapshot
        .restore_lists(home)
        .or_refuse(ErrorKind::Usage, "cannot put back the list of stashes")?;
    print::line(format_args!(
        "{} refs differed, and {files} files of objects were put back",
        refs.len()
    ));
    if !refs.is_empty() {
        print::line(
            "the index and the files are as they were; `git reset --hard` makes them match",
        );
    }
    Ok(status)
}
