//! Showing a stage's changes, and applying all or some of them.

use super::apply::{self, Step};
use super::manifest::{Entry, State};
use super::{Change, Stage, diff, text};
use crate::error::Result;
use crate::text::quoted;
use serde::Serialize;
use std::collections::HashSet;
use std::io;
use std::path::{Component, Path, PathBuf};

/// What [`Stage::apply`] did.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Applied {
    pub applied: Vec<String>,
    /// Left out, because they are in protected paths.
    pub skipped: Vec<String>,
    /// Changed in the real tree since. If there is any, nothing was applied.
    pub conflicts: Vec<String>,
}

impl Stage {
    /// What applying the stage would do.
    pub fn diff(&mut self) -> Result<Vec<Change>> {
        self.review()?;
        let diff = || -> io::Result<_> {
            let mut steps = self.steps(|_| true)?;
            steps.retain(|step| !step.is_done());
            let conflicts = HashSet::<PathBuf>::from_iter(apply::conflicts(&steps)?);
            steps.iter().map(|step| diff::change(step, conflicts.contains(step.path()))).collect()
        };
        diff().map_err(|error| self.failed(error))
    }

    /// Applies the changes at or below `paths`, or all of them if there are none.
    pub fn apply(&mut self, paths: &[PathBuf]) -> Result<Applied> {
        self.review()?;
        let chosen = paths.iter().map(|path| self.choose(path)).collect::<Result<Vec<_>>>()?;
        let outcome = self.apply_chosen(&chosen).map_err(|error| self.failed(error))?;
        if !outcome.applied.is_empty() {
            self.refresh()?;
        }
        Ok(outcome)
    }

    fn review(&mut self) -> Result<()> {
        self.refresh()?;
        self.protect_workspace();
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
        let (steps, skipped): (Vec<_>, Vec<_>) = steps.into_iter().partition(Step::is_permitted);
        let conflicts: Vec<_> = apply::conflicts(&steps)?.iter().map(|path| text(path)).collect();
        if !conflicts.is_empty() {
            return Ok(Applied { conflicts, ..Applied::default() });
        }
        // If this is killed, the next apply must tell its traces from the user's changes. Those
        // include the mode of a closed directory that it had to open.
        let own: HashSet<&Path> = steps.iter().map(Step::path).collect();
        let above: HashSet<&Path> = own.iter().flat_map(|path| path.ancestors()).collect();
        let is_closed = |entry: &Entry| matches!(entry.before, Some(State::Directory { mode }) if mode & 0o700 != 0o700);
        let mut marked = self.manifest.clone();
        for entry in marked.layers.iter_mut().flat_map(|layer| &mut layer.entries) {
            let path = &*entry.path.0;
            entry.is_applying |= own.contains(path) || above.contains(path) && is_closed(entry);
        }
        self.write(&marked)?;
        apply::carry_out(&steps)?;
        let names = |steps: &[Step]| steps.iter().map(|step| text(step.path())).collect();
        let outcome = Applied { applied: names(&steps), skipped: names(&skipped), conflicts };
        let done: HashSet<PathBuf> = own.into_iter().map(Path::to_owned).collect();
        for entry in self.manifest.layers.iter_mut().flat_map(|layer| &mut layer.entries) {
            entry.is_applying |= done.contains(&entry.path.0);
        }
        Ok(outcome)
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
