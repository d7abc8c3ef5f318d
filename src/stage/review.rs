//! Showing a stage's changes, and applying all or some of them.

use super::apply::{self, Step};
use super::diff::{self, Change};
use super::git::Summary;
use super::losses::Losses;
use super::manifest::Entry;
use super::tree::State;
use super::{Stage, is_full, text};
use crate::project::{Guardian, Swept, sweep};
use serde::Serialize;
use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use stockade_policy::Policy;
use stockade_policy::error::Result;
use stockade_policy::project::Baseline;
use stockade_policy::text::quoted;

/// What [`Stage::apply`] did.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[must_use = "if there are conflicts, nothing was applied"]
pub struct Applied {
    /// The paths that now have their staged state.
    pub applied: Vec<String>,
    /// Left out, because they are in protected paths or are special files.
    pub skipped: Vec<String>,
    /// Those of `skipped` that are FIFOs or sockets.
    #[serde(skip)]
    pub special: Vec<String>,
    /// Changed in the real tree since. If there is any, nothing was applied.
    pub conflicts: Vec<String>,
    /// Applied, and then set aside because the host would act on them unasked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<String>,
    /// What could not be brought with the applied files, such as set-id bits and hard links.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Stage {
    /// What applying the stage would do.
    pub fn diff(&mut self) -> Result<Vec<Change>> {
        self.review()?;
        self.changes(|_| true)
    }

    /// The changes at or below `paths`, or all if there are none. Unless it is to be `whole`, git's
    /// files and those that it ignores are only summed up, but for any that is in the way.
    pub(crate) fn review_of(
        &mut self,
        paths: &[PathBuf],
        whole: bool,
    ) -> Result<(Vec<Change>, Summary)> {
        self.review()?;
        let chosen = paths.iter().map(|path| self.choose(path)).collect::<Result<Vec<_>>>()?;
        let mut summary =
            if whole || !chosen.is_empty() { Summary::default() } else { self.summary() };
        let is_chosen =
            |path: &Path| chosen.is_empty() || chosen.iter().any(|it| path.starts_with(it));
        let changes = self.changes(|(step, conflict)| {
            is_chosen(step.path()) && (conflict || !summary.covers(step))
        })?;
        summary.ignored.retain(|path| !changes.iter().any(|it| *path == Path::new(&it.path)));
        Ok((changes, summary))
    }

    /// `wanted` is told of each step whether it conflicts.
    fn changes(&self, wanted: impl Fn((&Step, bool)) -> bool) -> Result<Vec<Change>> {
        let diff = || -> io::Result<_> {
            let mut steps = self.steps(|_| true)?;
            steps.retain(|step| !step.is_done());
            let conflicts = HashSet::<PathBuf>::from_iter(apply::conflicts(&steps)?);
            let steps = steps.iter().map(|step| (step, conflicts.contains(step.path())));
            steps
                .filter(|it| wanted(*it))
                .map(|(step, conflict)| diff::change(step, conflict))
                .collect()
        };
        diff().map_err(|error| self.failed(error))
    }

    /// Applies the changes at or below `paths`, or all of them if there are none.
    pub fn apply(&mut self, paths: &[PathBuf]) -> Result<Applied> {
        self.review()?;
        let chosen = paths.iter().map(|path| self.choose(path)).collect::<Result<Vec<_>>>()?;
        let (outcome, swept) = self.sweeping_after(|stage| stage.apply_chosen(&chosen))?;
        let mut outcome = outcome.map_err(|error| self.failed(error))?;
        if let Some(failure) = &swept.failure {
            return Err(self.failed(failure));
        }
        outcome.held = swept.paths();
        outcome.notes.extend(swept.note(&std::env::current_dir().unwrap_or_default()));
        if !outcome.applied.is_empty() {
            self.refresh()?;
        }
        Ok(outcome)
    }

    /// Does `write`, and then makes harmless what it has brought, as after a run.
    fn sweeping_after<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> Result<(T, Swept)> {
        let caller = Arc::new(crate::caller::current(None)?);
        let roots = self.manifest.layers.iter().map(|layer| layer.root.0.clone());
        let policy =
            Policy::of_writing(roots.collect(), &caller).map_err(|error| self.failed(error))?;
        let baseline = Baseline { began: super::now(), ..policy.project.baseline.clone() };
        let entered = Guardian::start().and_then(|guardian| guardian.enter(&baseline));
        let _entry = entered.map_err(|error| self.failed(error))?;
        Ok((write(self), sweep(|| baseline.hazards(&mut |scope| scope.survey(caller.cache)))))
    }

    fn review(&mut self) -> Result<()> {
        self.refresh()?;
        self.protect_workspace()?;
        self.protect_beyond_ceiling();
        Ok(())
    }

    fn steps(&self, wanted: impl Fn(&Path) -> bool) -> io::Result<Vec<Step<'_>>> {
        let mut steps = Vec::new();
        for (index, layer) in self.manifest.layers.iter().enumerate() {
            let upper = self.layer_dir(index).join("upper");
            for entry in layer.entries.iter().filter(|it| it.is_change() && wanted(&it.path.0)) {
                steps.push(Step::new(layer, entry, &upper)?);
            }
        }
        Ok(steps)
    }

    fn apply_chosen(&mut self, chosen: &[PathBuf]) -> io::Result<Applied> {
        let is_chosen =
            |path: &Path| chosen.is_empty() || chosen.iter().any(|it| path.starts_with(it));
        let mut steps =
            self.steps(|path| is_chosen(path) || chosen.iter().any(|it| it.starts_with(path)))?;
        // A new file needs the new directories above it.
        steps.retain(|step| {
            is_chosen(step.path())
                || State::is_directory(step.entry.after)
                    && (!State::is_directory(step.now) || step.entry.is_applying)
        });
        let (steps, skipped): (Vec<_>, Vec<_>) =
            steps.into_iter().partition(|step| step.is_permitted() && !step.is_special());
        super::git::require_finished(&steps, &skipped)?;
        let conflicts: Vec<_> = apply::conflicts(&steps)?.iter().map(|path| text(path)).collect();
        if !conflicts.is_empty() {
            return Ok(Applied { conflicts, ..Applied::default() });
        }
        super::git::keep_history(&steps)?;
        self.record_intent(&steps)?;
        let mut losses = Losses::default();
        for step in &steps {
            losses.before_applying(step);
        }
        apply::carry_out(&steps)?;
        for step in &steps {
            losses.after_applying(step);
        }
        let name = |step: &Step| text(step.path());
        let outcome = Applied {
            applied: steps.iter().map(name).collect(),
            skipped: skipped.iter().map(name).collect(),
            special: skipped.iter().filter(|step| step.is_special()).map(name).collect(),
            conflicts,
            held: Vec::new(),
            notes: losses.into_notes(),
        };
        let done: HashSet<PathBuf> = steps.iter().map(|step| step.path().to_owned()).collect();
        for entry in self.manifest.layers.iter_mut().flat_map(|layer| &mut layer.entries) {
            entry.is_applying |= done.contains(&entry.path.0);
        }
        Ok(outcome)
    }

    /// If an apply is killed, the next must tell its traces from the user's changes. Those include
    /// the mode of a closed directory that it had to open.
    fn record_intent(&self, steps: &[Step]) -> io::Result<()> {
        let own: HashSet<&Path> = steps.iter().map(Step::path).collect();
        let above: HashSet<&Path> = own.iter().flat_map(|path| path.ancestors()).collect();
        let is_closed = |entry: &Entry| match entry.before {
            Some(State::Directory { mode }) => mode & 0o700 != 0o700,
            _ => false,
        };
        let mut marked = self.manifest.clone();
        for entry in marked.layers.iter_mut().flat_map(|layer| &mut layer.entries) {
            let path = &*entry.path.0;
            entry.is_applying |= own.contains(path) || above.contains(path) && is_closed(entry);
        }
        match self.write(&marked) {
            // That record is not worth leaving the changes stuck in a stage that has no space for it.
            Err(error) if is_full(&error) && !self.shares_filesystem(steps)? => Ok(()),
            written => written,
        }
    }

    /// Whether any of `steps` writes to the stage's own filesystem.
    fn shares_filesystem(&self, steps: &[Step]) -> io::Result<bool> {
        let own = self.dir.metadata()?.dev();
        let roots: HashSet<_> = steps.iter().map(|step| &step.layer.root.0).collect();
        for root in roots {
            if root.metadata()?.dev() == own {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `path` as an entry spells it. A relative one starts here, or if this is in no staged grant,
    /// also at each of those.
    fn choose(&self, path: &Path) -> Result<PathBuf> {
        let cwd = std::env::current_dir().unwrap_or_default();
        let roots = self.manifest.layers.iter().map(|layer| &layer.root.0);
        let is_outside = !roots.clone().any(|root| cwd.starts_with(root));
        let from = |base: &PathBuf| {
            path.components().fold(base.clone(), |at, part| match part {
                Component::ParentDir => at.parent().unwrap_or(&at).to_owned(),
                Component::CurDir => at,
                name => at.join(name),
            })
        };
        std::iter::once(&cwd)
            .chain(roots.filter(|_| is_outside))
            .map(from)
            .find(|path| self.manifest.changes().any(|change| change.starts_with(path)))
            .ok_or_else(|| self.failed(format!("it has no change to {}", quoted(path))))
    }
}
