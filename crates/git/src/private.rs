//! State that can hold commands or paths, such as the steps of a rebase.
//!
//! Its files are kept in the repository's [`GitHome`]. While a run lasts, the git directory has a
//! link for each, into a directory that shows them in the run and is empty on the host. So the
//! host's git never reads one. Between runs the links are taken away.

use crate::{make_directory, make_parent, unless_missing, walk};
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;
use stockade_policy::git::GitHome;
use stockade_policy::git::names::{COUNTERS, STATE_DIRECTORIES};

/// The places of a repository in which nothing has run for this long are removed.
const LIFE: Duration = Duration::from_secs(90 * 24 * 3600);
const LOCK: &str = "lock";
/// The file that shows each command to be unfinished, and how it goes on.
const UNFINISHED: [(&str, &str); 6] = [
    ("rebase-merge", "rebase --continue"),
    ("rebase-apply/applying", "am --continue"),
    ("rebase-apply", "rebase --continue"),
    ("sequencer", "cherry-pick --continue"),
    ("MERGE_AUTOSTASH", "merge --continue"),
    ("BISECT_START", "bisect reset"),
];

/// Must come before a sandbox is built.
pub fn make_places(home: &GitHome) -> io::Result<()> {
    if !home.dir.exists() {
        remove_unused(home);
    }
    make_directory(&home.private())?;
    make_directory(&home.view)
}

fn remove_unused(own: &GitHome) {
    for entry in own.dir.with_file_name("").read_dir().into_iter().flatten().flatten() {
        let used = entry.path().join(LOCK).metadata().and_then(|meta| meta.modified());
        if used.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > LIFE)) {
            let _ = fs::remove_dir_all(entry.path());
            let _ = fs::remove_dir_all(own.view.with_file_name(entry.file_name()));
        }
    }
}

/// The links of one repository. They stay until the last of these has been dropped, in any process.
#[derive(Debug)]
pub struct Links {
    home: GitHome,
    lock: File,
}

impl Links {
    pub fn make(home: &GitHome) -> io::Result<Self> {
        let lock = File::create(home.dir.join(LOCK))?;
        lock.lock_shared()?;
        let links = Self { home: home.clone(), lock };
        let hosts = STATE_DIRECTORIES.map(|name| is_hosts(home, name.as_ref()).then_some(name));
        for (name, is_directory) in walk(&home.private()) {
            if hosts.iter().flatten().any(|top| name.starts_with(top)) {
                continue;
            }
            let made = if is_directory {
                fs::create_dir(home.git_dir.join(&name))
            } else if is_counter(&name) {
                unless_missing(move_file(&home.private().join(&name), &home.git_dir.join(&name)))
            } else {
                link(home, &name)
            };
            made.or_else(|error| {
                if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) }
            })?;
        }
        Ok(links)
    }

    /// The git command with which a later run goes on, if one is unfinished.
    pub fn unfinished(&self) -> Option<&'static str> {
        let mut unfinished =
            UNFINISHED.iter().filter(|(name, _)| self.home.private().join(name).exists());
        unfinished.next().map(|(_, command)| *command)
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        // A child that has been forked meanwhile shares the lock, and closing would not release it.
        let _ = self.lock.unlock();
        remove_links(&self.home);
    }
}

/// Takes the links away, unless a run is using them.
pub fn remove_links(home: &GitHome) {
    let Ok(lock) = File::open(home.dir.join(LOCK)) else { return };
    if lock.try_lock().is_err() {
        return;
    }
    for name in COUNTERS
        .map(Path::new)
        .iter()
        .filter(|it| it.parent().is_some_and(|top| !is_hosts(home, top)))
    {
        let _ = move_file(&home.git_dir.join(name), &home.private().join(name));
    }
    for (name, is_directory) in walk(&home.private()).into_iter().rev() {
        let path = home.git_dir.join(&name);
        if is_directory {
            let _ = fs::remove_dir(path);
        } else if is_linked(home, &name) {
            let _ = fs::remove_file(path);
        }
    }
    // The host's git can have written through a link.
    for (name, is_directory) in walk(&home.view).into_iter().rev() {
        let path = home.view.join(name);
        let _ = if is_directory { fs::remove_dir(path) } else { fs::remove_file(path) };
    }
    let _ = lock.unlock();
}

fn is_counter(name: &Path) -> bool {
    COUNTERS.iter().any(|counter| name == Path::new(counter))
}

/// The two can be on different filesystems.
fn move_file(from: &Path, to: &Path) -> io::Result<()> {
    let contents = fs::read(from)?;
    make_parent(to)?;
    unless_missing(fs::remove_file(to))?;
    fs::write(to, contents)?;
    fs::remove_file(from)
}

/// Whether the git directory has a link at `name` to the private file.
pub fn is_linked(home: &GitHome, name: &Path) -> bool {
    home.git_dir.join(name).read_link().is_ok_and(|target| target == home.view.join(name))
}

pub fn link(home: &GitHome, name: &Path) -> io::Result<()> {
    // git wants the real path of a file that it edits, which needs the directory.
    make_parent(&home.view.join(name))?;
    std::os::unix::fs::symlink(home.view.join(name), home.git_dir.join(name))
}

/// Whether the directory `top` holds the state of a command that the host's git began.
fn is_hosts(home: &GitHome, top: &Path) -> bool {
    let inside = walk(&home.git_dir.join(top));
    !inside.is_empty() && !inside.iter().any(|(name, _)| is_linked(home, &top.join(name)))
}

/// Before a run changes the state at `name`: if that is the host's, it becomes private.
pub fn take_over(home: &GitHome, name: &Path) -> io::Result<()> {
    let mut names = vec![name.to_owned()];
    if let Some(top) = STATE_DIRECTORIES.iter().map(Path::new).find(|top| name.starts_with(top)) {
        if home.private().join(top).exists() && is_linked(home, name) || !is_hosts(home, top) {
            return Ok(());
        }
        unless_missing(fs::remove_dir_all(home.private().join(top)))?;
        names = walk(&home.git_dir.join(top)).into_iter().map(|(name, _)| top.join(name)).collect();
    }
    for name in names {
        let (real, private) = (home.git_dir.join(&name), home.private().join(&name));
        if real.symlink_metadata().is_ok_and(|meta| meta.is_file()) && !is_counter(&name) {
            move_file(&real, &private)?;
            link(home, &name)?;
        }
    }
    Ok(())
}
