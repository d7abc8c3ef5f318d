//! What a stage must know of git: that an index can be rewritten and say the same, that history
//! is to be kept, and which changes a person need not read.

use super::Stage;
use super::apply::Step;
use super::manifest::{StagedTree, StoredPath};
use super::tree::{self, State, Unlocked};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use stockade_git::history;
use stockade_policy::cache::Cache;
use stockade_policy::git::names::{Checked, STATE_DIRECTORIES};
use stockade_policy::git::summary::{RefChange, index_digest, ref_changes};
use stockade_policy::git::{GitHome, GitWrite};

/// Before a run.
pub fn note_indexes(layer: &mut StagedTree, cache: Cache) {
    for (dir, _) in layer
        .git
        .iter()
        .filter(|(dir, has_worktree)| *has_worktree && dir.0.starts_with(&layer.root.0))
    {
        let index = dir.0.join("index");
        if !layer.entries.iter().any(|entry| entry.path.0 == index) {
            layer.indexes.remove(dir);
            layer.indexes.extend(index_digest(&dir.0, &index, cache).map(|it| (dir.clone(), it)));
        }
    }
}

/// `git status` rewrites the index to note the files' times. In the layer that is no change, and in
/// the real tree it is no conflict.
pub fn pass_over_refreshes(layer: &mut StagedTree, upper: &Path) -> io::Result<()> {
    for (StoredPath(dir), digest) in &layer.indexes {
        let index = dir.join("index");
        let Some(at) = layer.entries.iter().position(|it| it.path.0 == index && it.is_change())
        else {
            continue;
        };
        let copy = upper.join(index.strip_prefix(&layer.root.0).map_err(io::Error::other)?);
        let is_same = |file: &Path| index_digest(dir, file, Cache::default()) == Some(*digest);
        if Unlocked::way_to(upper, &copy).is_some()
            && is_same(&copy)
            && !layer.entries[..at].iter().any(|it| it.is_opaque && index.starts_with(&it.path.0))
        {
            std::fs::remove_file(&copy)?;
            layer.entries.remove(at);
        } else if is_same(&index) {
            layer.entries[at].before = tree::current(&layer.root.0, &index)?;
            layer.entries[at].is_stale = false;
        }
    }
    Ok(())
}

/// The state of a rebase is never applied, so without it `HEAD` would be left half-way for good.
pub fn require_finished(steps: &[Step], skipped: &[Step]) -> io::Result<()> {
    for step in skipped.iter().filter(|step| step.entry.after.is_some()) {
        let is_state = STATE_DIRECTORIES.iter().any(|name| step.path().ends_with(name));
        let head = step.path().with_file_name("HEAD");
        if is_state && steps.iter().any(|other| other.path() == head && !other.is_done()) {
            return Err(io::Error::other(format!(
                "git has not finished ({}); continue or abort that in another run on this stage",
                stockade_policy::text::quoted(step.path())
            )));
        }
    }
    Ok(())
}

/// Must come before `steps` are carried out.
pub fn keep_history(steps: &[Step]) -> io::Result<()> {
    let mut homes: Vec<GitHome> = Vec::new();
    for step in steps.iter().filter(|step| !step.is_done()) {
        let git = step.layer.git();
        let Some(dir) = git.dir_of(step.path()) else { continue };
        if !homes.iter().any(|home| home.git_dir == dir.path) {
            let home = GitHome::of(&dir.path)?;
            history::take_snapshot(&home)?;
            homes.push(home);
        }
        if let Some(GitWrite::Checked(Checked::Object(_))) = git.write(step.path())
            && step.now.is_some()
        {
            history::keep(&GitHome::of(&dir.path)?, step.path())?;
        }
    }
    Ok(())
}

/// What stands for many changes.
#[derive(Debug, Default)]
pub struct Summary {
    repositories: Vec<PathBuf>,
    pub refs: Vec<RefChange>,
    pub ignored: BTreeSet<PathBuf>,
}

impl Summary {
    /// Settings are always shown, and so is whatever would not be applied.
    pub fn covers(&self, step: &Step) -> bool {
        let path = step.path();
        let is_gits =
            self.repositories.iter().any(|dir| path.starts_with(dir)) && !path.ends_with("config");
        self.ignored.contains(path) || is_gits && step.is_permitted()
    }
}

impl Stage {
    pub(super) fn summary(&self) -> Summary {
        let mut summary = Summary::default();
        for (index, layer) in self.manifest.layers.iter().enumerate() {
            let changes = Vec::from_iter(layer.entries.iter().filter(|it| it.is_change()));
            for (StoredPath(dir), _) in &layer.git {
                let Ok(inside) = dir.strip_prefix(&layer.root.0) else { continue };
                let names = changes.iter().filter_map(|it| it.path.0.strip_prefix(dir).ok());
                let loose = Vec::from_iter(
                    names.filter(|name| name.starts_with("refs") || *name == Path::new("HEAD")),
                );
                summary.refs.extend(ref_changes(
                    dir,
                    &self.layer_dir(index).join("upper").join(inside),
                    &loose,
                ));
                summary.repositories.push(dir.clone());
            }
            let names = changes.iter().map(|it| (&*it.path.0, State::is_directory(it.after)));
            summary.ignored.extend(ignored(&layer.root.0, names).unwrap_or_default());
        }
        summary
    }
}

/// Those of `paths` that git ignores. It goes by the real tree, so a run cannot hide a change by
/// writing a `.gitignore`. Each path comes with whether it is a directory.
fn ignored<'a>(
    root: &Path,
    paths: impl Iterator<Item = (&'a Path, bool)>,
) -> io::Result<Vec<PathBuf>> {
    let mut list = tempfile::tempfile()?;
    for (path, is_directory) in
        paths.filter(|(path, _)| *path != root && !path.iter().any(|it| it == ".git"))
    {
        list.write_all(
            &[path.as_os_str().as_bytes(), if is_directory { b"/\0" } else { b"\0" }].concat(),
        )?;
    }
    list.rewind()?;
    let mut git = Command::new("git");
    git.args(["-c", "core.fsmonitor=false", "check-ignore", "-z", "--stdin"]).current_dir(root);
    let output = git.stdin(list).stderr(Stdio::null()).output()?.stdout;
    let names = output.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    Ok(names.map(|name| Path::new(OsStr::from_bytes(name)).components().collect()).collect())
}
