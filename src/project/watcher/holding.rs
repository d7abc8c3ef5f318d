//! Deciding whose a hazard is. The run's are set aside, and the host's are left to it.

use super::super::sweep::sweep;
use super::covering::changed;
use super::{Identity, Watcher};
use std::io;
use std::path::{Path, PathBuf};
use stockade_policy::Access;
use stockade_policy::cache::Cache;
use stockade_policy::paths::Node;
use stockade_policy::project::{Cover, Finding, Hazard, Remedy, Scope};

/// A larger tree is not vouched for.
const MOST_NAMES: usize = 10_000;

/// What must stay true of a path for it to be the host's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// It has this file, which the run cannot change.
    Covered(Identity),
    /// It has this file, and nothing in that has changed since this time.
    Unchanged(Identity, i64),
}

/// Surveys that have just been taken. Each is good for one use.
pub struct Surveys {
    pub taken: Vec<(Scope, Vec<Finding>)>,
    pub cache: Cache,
}

impl Surveys {
    fn of(&mut self, scope: &Scope) -> io::Result<Vec<Finding>> {
        match self.taken.iter().position(|(taken, _)| taken == scope) {
            Some(at) => Ok(self.taken.swap_remove(at).1),
            None => scope.survey(self.cache),
        }
    }
}

fn identity_of(path: &Path) -> Option<Identity> {
    Some(Node::from(&path.symlink_metadata().ok()?).identity())
}

/// The earliest and the latest ctime at or below `top`.
fn changes_in(top: &Path) -> Option<(i64, i64)> {
    let (mut earliest, mut latest) = (i64::MAX, i64::MIN);
    let mut pending = vec![top.to_owned()];
    for _ in 0..MOST_NAMES {
        let Some(path) = pending.pop() else { return Some((earliest, latest)) };
        let meta = path.symlink_metadata().ok()?;
        earliest = earliest.min(changed(&meta));
        latest = latest.max(changed(&meta));
        if meta.is_dir() {
            pending.extend(path.read_dir().ok()?.flatten().map(|entry| entry.path()));
        }
    }
    None
}

fn as_it_is(path: &Path) -> Option<Trust> {
    Some(Trust::Unchanged(identity_of(path)?, changes_in(path)?.1))
}

impl Watcher {
    pub(super) fn trust(&mut self, path: &Path, trust: Trust) {
        self.trusted.insert(path.into(), trust);
        if !self.baseline.vouched.iter().any(|it| it == path) {
            self.baseline.vouched.push(path.into());
            self.update_ledger();
        }
    }

    pub(super) fn trust_as_it_is(&mut self, path: &Path) {
        let is_kept_by_path = !self.trusted.contains_key(path) && !self.baseline.is_runs(path);
        if let Some(trust) = as_it_is(path).filter(|_| !is_kept_by_path) {
            self.trust(path, trust);
        }
    }

    fn update_ledger(&mut self) {
        if let Some((guardian, entry)) = &mut self.ledger
            && let Ok(new) = guardian.enter(&self.baseline)
        {
            *entry = new;
        }
    }

    /// Stops vouching for whatever is no longer as it was.
    fn review_trust(&mut self) {
        let holds = |path: &PathBuf| match self.trusted.get(path) {
            None => true,
            Some(Trust::Covered(identity)) => identity_of(path) == Some(*identity),
            Some(unchanged) => as_it_is(path) == Some(*unchanged),
        };
        let (kept, lost): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.baseline.vouched).into_iter().partition(holds);
        self.baseline.vouched = kept;
        if lost.is_empty() {
            return;
        }
        // Whatever the run puts in the place of a protected file is a hazard.
        let is_protected = |path: &PathBuf| self.policy.files.access(path) == Some(Access::Protect);
        self.baseline.absent.extend(lost.into_iter().filter(is_protected));
        self.update_ledger();
    }

    /// Leaves to the host those of `hazards` that it made while the run stood still.
    fn adopt(&mut self, hazards: Vec<Hazard>) {
        for (path, remedy) in hazards {
            if remedy == Remedy::SetAside && self.is_checked_out(&path) == Some(true) {
                self.adopt_one(&path);
                continue;
            }
            let can_be_hosts = remedy != Remedy::Unlock && !self.condemned.contains(&path);
            if !can_be_hosts
                || !changes_in(&path).is_some_and(|(earliest, _)| self.is_idle_since(earliest))
            {
                self.condemned.insert(path);
                continue;
            }
            self.adopt_one(&path);
        }
    }

    fn adopt_one(&mut self, path: &Path) {
        self.trust_as_it_is(path);
        if let Some(meta) = path.symlink_metadata().ok().filter(|meta| !meta.is_symlink())
            && !self.covers.contains_key(path)
            && self.cover(path, &Cover::ReadOnly, Node::from(&meta))
            && self.trusted.get(path).is_some_and(|it| Some(*it) == as_it_is(path))
            && !self.sandbox.as_ref().is_some_and(|(handle, _)| handle.has_open(&meta, true))
        {
            self.trust(path, Trust::Covered(Node::from(&meta).identity()));
        }
    }

    /// Whether the host's git has written all that is at `top`. Absent if it is still at work.
    fn is_checked_out(&self, top: &Path) -> Option<bool> {
        let before = as_it_is(top);
        let mut pending = vec![top.to_owned()];
        while let Some(path) = pending.pop() {
            match path.symlink_metadata() {
                Ok(meta) if meta.is_dir() && before.is_some() => {
                    pending.extend(path.read_dir().ok()?.flatten().map(|it| it.path()))
                }
                Ok(meta) if meta.is_file() && self.policy.is_checked_out(&path)? => {}
                _ => return Some(false),
            }
        }
        Some(
            before == as_it_is(top)
                && (top.is_file() || top.read_dir().is_ok_and(|mut it| it.next().is_some())),
        )
    }

    pub(super) fn adopt_hosts_changes(&mut self, mut surveys: Surveys) {
        self.review_trust();
        let hazards = self.baseline.hazards(&mut |scope| surveys.of(scope));
        self.adopt(hazards.unwrap_or_default());
    }

    /// The user's shell or editor may act on these at any moment.
    pub(super) fn hold_at_roots(&mut self) {
        let cache = self.policy.caller.cache;
        let find = |watcher: &mut Self| {
            // One that the host has only just saved must not be taken for the run's.
            watcher.take_events();
            watcher.cover_arrivals();
            watcher.review_trust();
            watcher.baseline.hazards_at_roots(&mut |scope| scope.survey(cache))
        };
        let hazards = find(self).unwrap_or_default();
        if hazards.is_empty() {
            return;
        }
        self.adopt(hazards);
        let swept = sweep(|| {
            let mut hazards = find(self)?;
            // The host may have been half-way through saving one.
            self.adopt(hazards.clone());
            hazards.retain(|(path, _)| {
                self.condemned.contains(path) && self.is_checked_out(path) == Some(false)
            });
            Ok(hazards)
        });
        self.condemned.retain(|path| !swept.held.iter().any(|(held, _)| held == path));
        self.swept.add(swept);
    }

    pub(super) fn hold_all(&mut self, mut surveys: Surveys) {
        self.review_trust();
        let swept = sweep(|| {
            let mut hazards = self.baseline.hazards(&mut |scope| surveys.of(scope))?;
            hazards.retain(|(path, remedy)| {
                *remedy != Remedy::SetAside || self.is_checked_out(path) != Some(true)
            });
            Ok(hazards)
        });
        self.swept.add(swept);
        self.condemned.clear();
    }
}
