//! Following a project's tree while a sandbox lives.

mod covering;
mod holding;

use super::arrivals::Arrivals;
use super::events::{Change, Event, Events, Instance, MOST_DIRECTORIES};
use super::guardian::{Entry, Guardian};
use super::history::{self, History};
use super::sweep::Swept;
use crate::platform::SandboxHandle;
use crate::report::Isolation;
use crate::sample::Activity;
use holding::{Surveys, Trust};
use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use stockade_git::private::Links;
use stockade_policy::Policy;
use stockade_policy::journal::Journal;
use stockade_policy::names::is_packaged;
use stockade_policy::paths::is_missing;
use stockade_policy::project::{Baseline, Cover, Finding, Found, hard_links};

/// A command waits for this many directories to be watched. More are watched if it lasts.
const WATCHED_AT_ONCE: usize = 32;
const WATCHED_SOON: usize = 256;
/// How long a sandbox must live for each further directory to be watched, and for each to be
/// searched. That keeps the cost of either near 1% of its life.
const LIFE_PER_WATCH: Duration = Duration::from_millis(2);
const LIFE_PER_SEARCH: Duration = Duration::from_micros(200);
/// How long the opens of a new file are counted, in case it is renamed to a secret's name.
const REMEMBERED: Duration = Duration::from_secs(2);

/// A file's device, inode and time of birth.
type Identity = (u64, u64, i64);

pub struct Watcher {
    policy: Arc<Policy>,
    /// Absent until the sandbox is built.
    sandbox: Option<(Arc<SandboxHandle>, Arc<Journal>)>,
    events: Option<Events>,
    began: Instant,
    /// How many directories of each scope have been asked for, and whether that was all of them.
    watched: usize,
    watches_all: bool,
    arrivals: Arrivals,
    history: History,
    /// The last counters of a sandbox that has ended.
    ended: Option<Activity>,
    /// What is mounted at each path, and over which file.
    covers: HashMap<PathBuf, (Cover, Identity)>,
    /// Files that the run has made, and so may read.
    own: HashSet<Identity>,
    /// The host's files that could not be covered.
    exposed: HashSet<PathBuf>,
    baseline: Baseline,
    /// On what terms some paths are in `baseline.vouched`.
    trusted: HashMap<PathBuf, Trust>,
    /// Hazards that are the run's, whatever the host does to them later.
    condemned: HashSet<PathBuf>,
    links: Vec<Links>,
    /// How many names in packages had others at the last search.
    hard_links: usize,
    ledger: Option<(Arc<Guardian>, Entry)>,
    /// The sandbox has had no process since it was last swept.
    pub is_quiet: bool,
    /// Something may have changed since the tree was last searched.
    is_stale: bool,
    has_new_writes: bool,
    pub swept: Swept,
    /// Why the sandbox must end.
    pub breach: Option<String>,
}

impl Watcher {
    /// Begins before any command does. `guardian` is asked for if a run could leave anything.
    pub fn new(
        policy: Arc<Policy>,
        guardian: impl FnOnce() -> io::Result<Arc<Guardian>>,
    ) -> io::Result<Self> {
        let mut baseline = Baseline::default();
        let mut ledger = None;
        let homes = &policy.git.homes;
        if !policy.is_staged && (!policy.project.baseline.scopes.is_empty() || !homes.is_empty()) {
            baseline = Baseline {
                began: history::now(),
                homes: homes.clone(),
                ..policy.project.baseline.clone()
            };
            let guardian = guardian()?;
            ledger = Some((guardian.clone(), guardian.enter(&baseline)?));
        }
        let mut watcher = Self {
            links: homes.iter().map(Links::make).collect::<io::Result<_>>()?,
            hard_links: 0,
            events: if policy.project.scopes.is_empty() { None } else { Events::new() },
            policy,
            sandbox: None,
            began: Instant::now(),
            watched: 0,
            watches_all: false,
            arrivals: Arrivals::default(),
            history: History::new(),
            ended: None,
            covers: HashMap::new(),
            own: HashSet::new(),
            exposed: HashSet::new(),
            baseline,
            trusted: HashMap::new(),
            condemned: HashSet::new(),
            ledger,
            is_quiet: false,
            is_stale: true,
            has_new_writes: false,
            swept: Swept::default(),
            breach: None,
        };
        watcher.arrivals.moment = history::now();
        watcher.watch_first();
        Ok(watcher)
    }

    fn watch_first(&mut self) {
        let scopes = &self.policy.project.scopes;
        if self.directory_count() <= WATCHED_AT_ONCE {
            return self.watch_up_to(WATCHED_AT_ONCE);
        }
        let Some(events) = &mut self.events else { return };
        let mut dirs =
            Vec::from_iter(self.policy.files.covered().filter_map(|(path, _)| path.parent()));
        dirs.retain(|dir| scopes.iter().any(|scope| scope.contains(dir)));
        dirs.extend(scopes.iter().map(|scope| &*scope.root).chain([&*self.policy.cwd]));
        dirs.sort();
        dirs.dedup();
        for dir in dirs {
            events.watch_directory(dir);
        }
    }

    fn directory_count(&self) -> usize {
        self.policy.project.scopes.iter().map(|scope| scope.directory_count()).sum()
    }

    fn watch_up_to(&mut self, most: usize) {
        self.watched = most;
        self.is_stale = true;
        let Some(events) = &mut self.events else { return };
        self.watches_all = true;
        for scope in &self.policy.project.scopes {
            let watched =
                scope.shallowest(most).iter().filter(|dir| events.watch_directory(dir)).count();
            self.watches_all &= watched == scope.directory_count();
        }
    }

    /// Notes when the command opens a stand-in in the sandbox that has this `root`.
    pub fn watch_stand_ins(&mut self, root: &OwnedFd) {
        for path in self.policy.stand_ins() {
            if let Some(events) = &mut self.events {
                events.watch_stand_in(root, path);
            }
        }
    }

    pub fn attach(&mut self, handle: Arc<SandboxHandle>, journal: Arc<Journal>) {
        if handle.isolation() == Isolation::Namespaces {
            for (path, node, cover) in self.policy.covers() {
                self.covers.insert(path.clone(), (cover, node.identity()));
                self.trusted.insert(path.clone(), Trust::Covered(node.identity()));
            }
        }
        self.sandbox = Some((handle, journal));
    }

    pub fn events_fd(&self) -> Option<Arc<Instance>> {
        self.events.as_ref().map(|events| events.fd.clone())
    }

    fn activity(&self) -> Option<Activity> {
        self.ended.clone().or_else(|| self.sandbox.as_ref()?.0.activity())
    }

    fn read_counters(&mut self) {
        let began = Instant::now();
        if let Some(activity) = self.activity() {
            self.history.push(activity, began.elapsed());
        }
    }

    /// Acts on the events that have come.
    pub fn follow_events(&mut self) {
        let mut is_near_roots = self.take_events();
        self.cover_arrivals();
        // What the run has just written must not count against what the host makes next.
        if std::mem::take(&mut self.has_new_writes)
            && !self.is_quiet
            && self.history.can_afford_reading()
        {
            self.read_counters();
            is_near_roots |= self.take_events();
            self.cover_arrivals();
        }
        if is_near_roots && self.ended.is_none() {
            self.hold_at_roots();
        }
    }

    /// Returns whether any is about something that the host would act on at once.
    fn take_events(&mut self) -> bool {
        let mut is_near_roots = false;
        let began = history::now();
        for event in self.events.as_mut().map(Events::take).unwrap_or_default() {
            match event.change {
                Change::StandInOpened => self.note_stand_in(&event.path),
                Change::Overflow => {
                    self.arrivals.forget_older_than(Duration::ZERO);
                    (self.watched, self.watches_all) = (0, false);
                }
                Change::Opened | Change::ClosedAfterReading => self.note_use(&event),
                _ => {
                    self.is_stale = true;
                    self.has_new_writes |= event.change == Change::ClosedAfterWriting;
                    is_near_roots |= self.baseline.is_near_roots(&event.path);
                    self.note_change(&event);
                }
            }
        }
        self.arrivals.moment = began;
        is_near_roots
    }

    fn note_stand_in(&self, path: &Path) {
        if let Some((_, journal)) = &self.sandbox {
            journal.deny(self.policy.mask_denial(path));
        }
    }

    fn note_use(&mut self, event: &Event) {
        self.arrivals.note(event, false, |_| false);
        if self.exposed.contains(&event.path) {
            self.arrivals.pending.insert(event.path.clone());
        }
    }

    fn note_change(&mut self, event: &Event) {
        let is_uncovering = !matches!(event.change, Change::ClosedAfterWriting);
        let was_covered = is_uncovering && self.covers.remove(&event.path).is_some();
        if is_uncovering {
            self.exposed.remove(&event.path);
        }
        let needs_cover =
            |path: &Path| self.policy.may_need_cover(path) || self.trusted.contains_key(path);
        self.arrivals.note(event, was_covered, needs_cover);
        if event.is_directory && matches!(event.change, Change::Created | Change::MovedIn(_)) {
            self.enter(&event.path);
        }
    }

    /// Watches a new directory, and looks at what came into it before that.
    fn enter(&mut self, top: &Path) {
        let mut pending = vec![top.to_owned()];
        while let Some(dir) = pending.pop() {
            let is_searched = self.policy.project.scopes.iter().any(|it| it.contains(&dir));
            let is_wanted =
                is_searched && !is_packaged(dir.strip_prefix(&self.policy.cwd).unwrap_or(&dir));
            if !is_wanted
                || !self.events.as_mut().is_some_and(|events| events.watch_directory(&dir))
            {
                self.watches_all = false;
                continue;
            }
            for entry in dir.read_dir().into_iter().flatten().flatten() {
                let path = entry.path();
                if self.policy.may_need_cover(&path) {
                    self.arrivals.pending.insert(path.clone());
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(path);
                }
            }
        }
    }

    /// Whether the events tell of every change to the tree, and have told of none.
    fn is_as_searched(&self) -> bool {
        self.watches_all && !self.is_stale
    }

    /// Finds what the events have not told of. Returns what it found in the scopes that it searched.
    fn search(&mut self) -> Surveys {
        let policy = self.policy.clone();
        let mut surveys = Surveys { taken: Vec::new(), cache: policy.caller.cache };
        let scopes = if self.is_as_searched() { &[][..] } else { &policy.project.scopes };
        for scope in scopes {
            let Ok(findings) = scope.survey(policy.caller.cache) else { continue };
            for (path, _) in
                findings.iter().filter(|(_, it)| matches!(it, Found::Secret | Found::Mixed))
            {
                if self.has_changed(path) {
                    self.arrivals.pending.insert(path.clone());
                }
            }
            surveys.taken.push((scope.clone(), findings));
        }
        let covered = self.covers.keys().chain(policy.absent_in_sight());
        let changed = Vec::from_iter(covered.filter(|path| self.has_changed(path)).cloned());
        self.arrivals.pending.extend(changed);
        if !scopes.is_empty() && !policy.is_staged && self.ended.is_none() {
            self.unshare_new_packages(&surveys);
        }
        surveys
    }

    /// The host can install packages from its store during a run.
    fn unshare_new_packages(&mut self, surveys: &Surveys) {
        let findings = surveys.taken.iter().flat_map(|(_, findings)| findings);
        let is_linked =
            |(path, found): &&Finding| matches!(found, Found::HardLink { .. }) && is_packaged(path);
        let linked = Vec::from_iter(findings.filter(is_linked).cloned());
        if std::mem::replace(&mut self.hard_links, linked.len()) == linked.len() {
            return;
        }
        let Policy { project, files, caller, .. } = &*self.policy;
        for names in hard_links::find(&linked, &project.scopes, files, caller.cache).to_copy {
            if is_packaged(&names[0])
                && let Err(error) = super::unshare(&names)
                && !is_missing(&error)
            {
                self.breach.get_or_insert(format!(
                    "a file that is hard-linked from outside could not be copied ({error})"
                ));
            }
        }
    }

    /// Looks at the tree and at the run's counters. It is called from time to time.
    pub fn check(&mut self) {
        let life = self.began.elapsed();
        let affordable =
            (WATCHED_SOON + life.div_duration_f32(LIFE_PER_WATCH) as usize).min(MOST_DIRECTORIES);
        if !self.watches_all
            && (affordable >= 2 * self.watched
                || affordable == MOST_DIRECTORIES && self.watched < affordable)
        {
            self.watch_up_to(affordable);
        }
        if self.is_quiet {
            return;
        }
        self.read_counters();
        self.follow_events();
        if self.directory_count() <= WATCHED_SOON + life.div_duration_f32(LIFE_PER_SEARCH) as usize
        {
            let surveys = self.search();
            self.cover_arrivals();
            if !self.is_as_searched() {
                self.adopt_hosts_changes(surveys);
            }
        }
        self.hold_at_roots();
        self.arrivals.forget_older_than(REMEMBERED);
    }

    /// Deals with what the host has done since the sandbox fell quiet.
    pub fn wake(&mut self) {
        if !self.is_quiet {
            return;
        }
        self.follow_events();
        let surveys = self.search();
        self.cover_arrivals();
        if !self.is_as_searched() {
            self.adopt_hosts_changes(surveys);
            self.is_stale = false;
        }
        self.is_quiet = false;
    }

    /// Deals with all that has happened. If the sandbox `is_empty`, nothing more will.
    pub fn settle(&mut self, is_empty: bool) {
        self.take_events();
        if !self.is_quiet {
            let surveys = self.search();
            self.cover_arrivals();
            if !is_empty || !self.is_as_searched() {
                self.hold_all(surveys);
            }
        }
        self.is_stale &= !is_empty;
        self.is_quiet = is_empty;
    }

    /// Settles a sandbox that has ended with these counters, and lets go of it.
    pub fn finish(&mut self, last: Activity) {
        self.ended = Some(last);
        self.settle(true);
        if let Some(command) = self.links.drain(..).find_map(|links| links.unfinished())
            && let Some((_, journal)) = &self.sandbox
        {
            journal.warn(format!("git has not finished, and only a run can go on with it: stockade run -p git -- git {command}"));
        }
        self.sandbox = None;
        self.ledger = None;
    }
}
