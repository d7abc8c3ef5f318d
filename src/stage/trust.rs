//! What `apply` may write, and how far a stage's own account of that is believed.

use super::Stage;
use super::apply::{ARRIVING, Step};
use super::layers::protected_in;
use super::manifest::StoredPath;
use super::tree::State;
use std::path::Path;
use std::sync::Arc;
use stockade_policy::Policy;
use stockade_policy::error::Result;
use stockade_policy::git::names::{COUNTERS, Checked};
use stockade_policy::git::{Checker, Git, GitWrite, Guarded};
use stockade_policy::links::workspaces_above;
use stockade_policy::text::quoted;

impl Step<'_> {
    /// Whether it may be applied at all.
    pub fn is_permitted(&self) -> bool {
        let layer = self.layer;
        let path = self.path();
        let is_protected = |dir: &Path| {
            let dir = StoredPath(dir.into());
            layer.protected.contains(&dir) || layer.withheld.contains(&dir)
        };
        let mut fixed = layer
            .protected
            .iter()
            .chain(&layer.withheld)
            .chain(layer.git.iter().map(|(dir, _)| dir));
        // The way to a protected path can be made, and never removed or turned aside.
        let is_plain_way = State::is_directory(self.entry.after)
            && (self.now.is_none() || State::is_directory(self.now));
        (is_plain_way || path != layer.root.0 && !fixed.any(|fixed| fixed.0.starts_with(path)))
            && !path.ancestors().any(is_protected)
            && !path.iter().any(|name| name == ARRIVING)
            && self.suits_git()
    }

    /// In a git directory, whether a commit could have done this.
    fn suits_git(&self) -> bool {
        let git = self.layer.git();
        let path = self.path();
        let Some(write) = git.write(path) else { return git.dir_of(path).is_none() };
        match (write, self.entry.after) {
            // One that is there is the host's, and a new one would only stand in git's way.
            (GitWrite::Lock | GitWrite::Private { .. }, _) => false,
            _ if COUNTERS.iter().any(|name| path.ends_with(name)) => false,
            (GitWrite::Checked(kind), None) if !State::is_directory(self.now) => {
                write.may_be_removed()
                    && self.with_checker(&git, |it| it.check_removal(path, kind).is_ok())
            }
            (_, None) => write.may_be_removed(),
            (_, Some(State::Directory { .. })) => write.may_be_directory(),
            (GitWrite::Data { .. }, Some(State::File { .. })) => true,
            // git takes a `HEAD` that it cannot read for a broken one.
            (GitWrite::Checked(kind), Some(State::File { mode, .. })) if mode & 0o400 != 0 => {
                let is_there =
                    matches!(kind, Checked::Object(_)) && self.now.is_some() && !self.is_done();
                !is_there
                    && self.way_to_source().is_ok_and(|_way| {
                        self.with_checker(&git, |it| it.check(path, kind, &self.source).is_ok())
                    })
            }
            _ => false,
        }
    }

    fn with_checker(&self, git: &Git, check: impl FnOnce(&Checker) -> bool) -> bool {
        let root = &self.layer.root.0;
        check(&Checker {
            git,
            guarded: &|| self.guarded(),
            may_read: &|path| path.starts_with(root),
            staged: &|path| Some(self.upper.join(path.strip_prefix(root).ok()?)),
        })
    }

    /// What `apply` would not write, and so must not have git write.
    fn guarded(&self) -> Vec<Guarded> {
        let layer = self.layer;
        let repositories = layer.git.iter().map(|(dir, _)| dir);
        let others = repositories.filter(|dir| !self.path().starts_with(&dir.0));
        let paths = layer.protected.iter().chain(&layer.withheld).chain(others);
        // A stage does not say which are denied. An entry for one passes only if it has the file's
        // contents, so the run knew those already.
        paths.map(|path| Guarded { path: path.0.clone(), is_readable: true }).collect()
    }
}

impl Stage {
    /// A stage in a workspace is believed only about that workspace: an unstaged run there could
    /// have rewritten it.
    pub(super) fn check_reach(&self) -> Result<()> {
        let caller = crate::caller::current(None).map_err(|error| self.failed(error))?;
        let Some(workspace) = workspaces_above(&self.dir, &caller).pop() else { return Ok(()) };
        match self.manifest.layers.iter().find(|layer| !layer.root.0.starts_with(&workspace)) {
            Some(layer) => Err(self.failed(format!(
                "it is inside the workspace {}, so it cannot cover {}; keep it outside",
                quoted(workspace),
                quoted(&layer.root.0)
            ))),
            None => Ok(()),
        }
    }

    /// Whatever a stage says, it cannot change itself, nor what the default profile protects in a
    /// workspace that holds it.
    pub(super) fn protect_workspace(&mut self) -> Result<()> {
        let caller = Arc::new(crate::caller::current(None).map_err(|error| self.failed(error))?);
        for workspace in workspaces_above(&self.dir, &caller) {
            let policy =
                Policy::of_workspace(&workspace, &caller).map_err(|error| self.failed(error))?;
            let dot_git = Some(workspace.join(".git")).filter(|it| it.symlink_metadata().is_ok());
            let mut paths = Vec::from_iter(dot_git.map(StoredPath));
            paths.extend(policy.iter().flat_map(|policy| protected_in(&workspace, policy)));
            let repositories = policy.map(|policy| policy.git.dirs).unwrap_or_default();
            for layer in &mut self.manifest.layers {
                // A repository that the stage commits to is guarded by the rules for commits.
                let takes_commits = |path: &StoredPath| {
                    repositories.iter().any(|dir| dir.path == path.0)
                        && layer.git.iter().any(|(dir, _)| dir == path)
                };
                layer.withheld.extend(paths.iter().filter(|it| !takes_commits(it)).cloned());
            }
        }
        for layer in &mut self.manifest.layers {
            layer.git.sort_by(|a, b| b.cmp(a));
            if self.dir.starts_with(&layer.root.0) || layer.root.0.starts_with(&self.dir) {
                layer.withheld.insert(StoredPath(self.dir.clone()));
            }
        }
        Ok(())
    }

    /// Keeps `apply` from every change that `ceiling` could not itself have made.
    pub(crate) fn hold_under(&mut self, ceiling: Policy) {
        self.ceiling = Some(ceiling);
    }

    pub(super) fn protect_beyond_ceiling(&mut self) {
        let Some(ceiling) = &self.ceiling else { return };
        let may_write = |path: &Path| ceiling.write_access(path).is_some();
        for layer in &mut self.manifest.layers {
            let changes = layer.entries.iter().filter(|it| it.is_change()).map(|it| &it.path);
            layer.withheld.extend(changes.filter(|path| !may_write(&path.0)).cloned());
        }
    }
}
