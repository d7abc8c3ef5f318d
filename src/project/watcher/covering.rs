//! Covering a file that the host has saved or made, and judging whether the run got to it first.

use super::super::arrivals::{Arrival, Way};
use super::{Trust, Watcher};
use crate::sample::Activity;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;
use stockade_policy::paths::{Node, SETTLING, is_missing};
use stockade_policy::project::Cover;
use stockade_policy::text::quoted;

/// The kernel may not count a thread's time until its next tick.
const TICK: Duration = Duration::from_millis(11);
const SETTLING_NS: i64 = SETTLING.as_nanos() as i64;
/// A run can keep new ones coming.
const MOST_ROUNDS: usize = 4;

fn modified(meta: &Metadata) -> i64 {
    Node::stamp(meta.mtime(), meta.mtime_nsec())
}

pub(super) fn changed(meta: &Metadata) -> i64 {
    Node::stamp(meta.ctime(), meta.ctime_nsec())
}

impl Watcher {
    /// Whether something is at `path` that has not been examined.
    pub(super) fn has_changed(&self, path: &Path) -> bool {
        let Ok(meta) = path.symlink_metadata() else { return false };
        let identity = Node::from(&meta).identity();
        match self.covers.get(path) {
            Some((_, covered)) => *covered != identity,
            None => {
                let is_new = self.policy.files.rules.get(path).is_none()
                    && self.history.covers(changed(&meta));
                is_new && !self.own.contains(&identity) && !self.exposed.contains(path)
            }
        }
    }

    /// Whether no process of the run has run since `moment`.
    pub(super) fn is_idle_since(&self, moment: i64) -> bool {
        let is_idle = || {
            self.sandbox.as_ref().is_none_or(|(_, journal)| !journal.has_acted_since(moment))
                && self.activity().is_some_and(|it| self.history.is_idle_since(moment, &it))
        };
        self.is_quiet
            || is_idle() && {
                std::thread::sleep(TICK);
                is_idle()
            }
    }

    pub(super) fn cover_arrivals(&mut self) {
        for _ in 0..MOST_ROUNDS {
            if self.arrivals.pending.is_empty() {
                return;
            }
            // A sandbox that is ending has no counters to read, until its last ones are given.
            let Some(activity) = self.activity() else { return };
            for path in Vec::from_iter(self.arrivals.pending.iter().cloned()) {
                if self.arrivals.pending.remove(&path) {
                    self.examine(&path, &activity);
                }
            }
        }
    }

    fn examine(&mut self, path: &Path, activity: &Activity) {
        let arrival = self.arrivals.get(path);
        let Ok(meta) = path.symlink_metadata() else {
            self.covers.remove(path);
            let moment = arrival.moment;
            let was_hosts = !self.history.may_have_written(path, moment, Some(1), activity);
            if arrival.was_read
                && arrival.writes >= 0
                && was_hosts
                && matches!(arrival.way, Way::Saved | Way::Restored)
                && !self.is_idle_since(moment)
            {
                self.end_for(path);
            }
            return self.arrivals.forget(path);
        };
        let node = Node::from(&meta);
        let standing =
            self.covers.get(path).filter(|(_, it)| *it == node.identity()).map(|it| it.0.clone());
        let is_replacement = standing.is_none() && self.covers.remove(path).is_some();
        if matches!(standing, Some(Cover::StandIn(_) | Cover::Closed))
            || self.is_hidden_by_path(path)
        {
            return;
        }
        let is_hosts = standing.is_some()
            || is_replacement
            || self.exposed.contains(path)
            || self.is_hosts(path, &meta, arrival, activity);
        if !is_hosts && !self.policy.hides_by_rule(path) {
            // It can have been made and not yet written.
            if meta.len() > 0 && arrival.writes >= 0 {
                self.own.insert(node.identity());
            }
            return;
        }
        if meta.is_symlink() {
            return self.trust_as_it_is(path);
        }
        let journal = self.sandbox.as_ref().map(|(_, journal)| journal.clone());
        let turn = journal.as_ref().map(|journal| journal.turn_to_cover());
        let mut opened = None;
        let cover = self.policy.cover_for(path, meta.is_dir(), &mut opened);
        let fled = (arrival.has_fled && !meta.is_dir()).then_some(Cover::Closed);
        let adopted = self.trusted.contains_key(path).then_some(Cover::ReadOnly);
        let Some(cover) = cover.or(fled).or(adopted).filter(|it| Some(it) != standing.as_ref())
        else {
            return self.arrivals.forget(path);
        };
        let is_covered = self.cover(path, &cover, node);
        drop(turn);
        let was_hidden = matches!(standing, Some(Cover::Redacted(_)));
        let was_safe = was_hidden || standing.is_some() && cover == Cover::ReadOnly;
        if is_hosts
            && !was_safe
            && self.was_reached(path, &cover, opened.is_some())
            && !self.is_idle_since(changed(&meta))
        {
            self.end_for(path);
        } else if is_covered {
            self.trust(path, Trust::Covered(node.identity()));
        } else if cover == Cover::ReadOnly {
            self.trust_as_it_is(path);
        }
        if is_hosts && !is_covered && cover != Cover::ReadOnly {
            self.exposed.insert(path.into());
            // Its being closed is not to be taken for the run's doing.
            drop(opened);
            self.take_events();
            self.arrivals.pending.remove(path);
            self.arrivals.restart(path);
        } else {
            self.arrivals.forget(path);
        }
    }

    /// Without mounts, a rule holds for whatever file is at its path.
    fn is_hidden_by_path(&self, path: &Path) -> bool {
        let has_mounts = self.sandbox.as_ref().is_some_and(|(handle, _)| handle.root().is_some());
        !has_mounts && !self.policy.files.is_readable(path)
    }

    fn is_hosts(
        &self,
        path: &Path,
        meta: &Metadata,
        arrival: Arrival,
        activity: &Activity,
    ) -> bool {
        let node = Node::from(meta);
        let is_out_of_reach = self.is_quiet
            || self.policy.is_staged
            || !path.parent().is_some_and(|dir| self.policy.files.is_writable(dir));
        let is_other_name = self
            .covers
            .values()
            .any(|(cover, it)| *it == node.identity() && *cover != Cover::ReadOnly);
        if is_out_of_reach || is_other_name || arrival.way == Way::Saved {
            return true;
        }
        if self.own.contains(&node.identity()) {
            return false;
        }
        if self.history.is_idle_since(changed(meta), activity) && self.is_idle_since(changed(meta))
        {
            return true;
        }
        let is_empty = meta.len() == 0 && arrival.way != Way::Restored;
        let filled = modified(meta).max(node.birth).min(changed(meta));
        let (moment, is_new) = match arrival.way {
            // A name that has not been written may be a new link to an old file.
            _ if arrival.was_created && arrival.writes >= 0 => {
                (arrival.moment.max(node.birth), true)
            }
            Way::FromOutside if !self.history.covers(filled) => (changed(meta), true),
            _ => (filled, filled - node.birth < SETTLING_NS),
        };
        // What only has to be protected may have been made long before, and then linked or renamed.
        let can_be_judged =
            arrival.way == Way::Restored || self.policy.may_need_hiding(path) || arrival.has_fled;
        let may_be_runs = |activity: &Activity| {
            self.history.may_have_written(path, moment, is_new.then_some(meta.len()), activity)
        };
        // The run can have filled it since `activity` was read.
        can_be_judged
            && meta.is_file()
            && !is_empty
            && !may_be_runs(activity)
            && self.activity().is_some_and(|now| !may_be_runs(&now))
    }

    /// Returns whether it is now covered.
    pub(super) fn cover(&mut self, path: &Path, cover: &Cover, node: Node) -> bool {
        let Some((handle, _)) = self.sandbox.as_ref().filter(|_| self.ended.is_none()) else {
            return false;
        };
        let Some(root) = handle.root() else { return false };
        match handle.cover(path, cover) {
            Ok(()) => {}
            // The file has gone again, or the sandbox has.
            Err(error) if is_missing(&error) || error.kind() == std::io::ErrorKind::BrokenPipe => {
                return false;
            }
            Err(error) => {
                self.breach.get_or_insert(format!(
                    "the host changed {}, and it could not be covered ({error})",
                    quoted(path)
                ));
                return false;
            }
        }
        if let (Cover::StandIn(_), Some(events)) = (cover, &mut self.events) {
            events.watch_stand_in(root, path);
        }
        self.covers.insert(path.into(), (cover.clone(), node.identity()));
        true
    }

    /// Whether someone has done to `path` what `cover` forbids, since it came.
    fn was_reached(&mut self, path: &Path, cover: &Cover, is_open_here: bool) -> bool {
        let standing = self.covers.remove(path);
        let before = self.arrivals.get(path);
        self.take_events();
        let arrival = self.arrivals.get(path);
        let Ok(meta) = path.symlink_metadata() else { return before.was_read };
        let identity = Node::from(&meta).identity();
        self.covers.extend(standing.filter(|(_, it)| *it == identity).map(|it| (path.into(), it)));
        let is_held = |to_write| {
            self.sandbox.as_ref().is_some_and(|(handle, _)| handle.has_open(&meta, to_write))
        };
        if *cover == Cover::ReadOnly {
            return arrival.writes > 0 || is_held(true);
        }
        let was_read = match arrival.way {
            Way::Unseen => {
                Node::stamp(meta.atime(), meta.atime_nsec()) > modified(&meta) && !is_open_here
            }
            _ => arrival.was_read || arrival.opens > i32::from(is_open_here),
        };
        // The host's git reads its config again as soon as it has written it.
        let is_gits_own = path.ends_with(".git/config")
            && self.activity().is_some_and(|it| !self.history.may_have_read(changed(&meta), &it));
        was_read && meta.len() > 0 && !is_gits_own || is_held(false)
    }

    fn end_for(&mut self, path: &Path) {
        self.breach.get_or_insert(format!(
            "the host saved {}, and it was opened while it was not covered",
            quoted(path)
        ));
    }
}
