//! What the supervisor saw of a sandbox while it ran, kept within bounds for its report.

use crate::verdict::{Denial, Operation};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use stockade_jail::sys::lock;

/// Of probes, and of other denials: a flood of the one cannot push out the other.
const MAX_DENIALS: usize = 1000;
/// Of notes, and of warnings.
const MAX_NOTES: usize = 8;

/// Told of each refused destination and each masked file that is opened, once, as it happens.
pub type Listener = Arc<dyn Fn(&Denial) + Send + Sync>;

#[derive(PartialEq)]
struct Note {
    text: String,
    /// It matters even if the command succeeds.
    is_warning: bool,
}

#[derive(Default)]
struct Entries {
    /// Each with the number of its latest occurrence.
    denials: HashMap<(Operation, String), (u64, Denial)>,
    occurrences: u64,
    /// How many are kept of other denials, and of probes.
    kept: [usize; 2],
    overflowed: bool,
    notes: Vec<Note>,
    failure: Option<String>,
}

pub struct Journal {
    entries: Mutex<Entries>,
    listener: Option<Listener>,
    /// How many calls the supervisor is making for the run, and when it last finished one.
    calls: Mutex<(usize, SystemTime)>,
    covering: Mutex<()>,
}

impl Journal {
    pub fn new(listener: Option<Listener>) -> Self {
        let calls = (0, UNIX_EPOCH).into();
        Self { entries: Mutex::default(), listener, calls, covering: Mutex::default() }
    }

    /// Held from reading or writing a file until its cover is in place. Two threads cover files,
    /// and one could otherwise put older contents over the other's.
    pub fn turn_to_cover(&self) -> MutexGuard<'_, ()> {
        lock(&self.covering)
    }

    /// Makes a call that may change a file for the run, which uses no processor time meanwhile.
    pub fn on_behalf<T>(&self, call: impl FnOnce() -> T) -> T {
        lock(&self.calls).0 += 1;
        let result = call();
        let mut calls = lock(&self.calls);
        *calls = (calls.0 - 1, SystemTime::now());
        result
    }

    /// Whether there has been such a call since `moment`, in nanoseconds.
    pub fn has_acted_since(&self, moment: i64) -> bool {
        let moment = UNIX_EPOCH + Duration::from_nanos(moment.max(0) as u64);
        let (unfinished, last) = *lock(&self.calls);
        unfinished > 0 || last > moment
    }

    pub fn deny(&self, denial: Denial) {
        let mut entries = lock(&self.entries);
        entries.occurrences += 1;
        let occurrence = entries.occurrences;
        let mut key = (denial.operation, denial.target.clone());
        // Every push to a repository has the same URL.
        if denial.operation == Operation::Request {
            key.1 += &denial.rule;
        }
        if let Some((latest, known)) = entries.denials.get_mut(&key) {
            *latest = occurrence;
            known.probe &= denial.probe;
        } else if entries.kept[usize::from(denial.probe)] == MAX_DENIALS {
            entries.overflowed = true;
        } else {
            entries.kept[usize::from(denial.probe)] += 1;
            entries.denials.insert(key, (occurrence, denial.clone()));
            drop(entries);
            if let Some(tell) = &self.listener
                && denial.is_told_at_once()
                && !denial.probe
            {
                tell(&denial);
            }
        }
    }

    /// Keeps a likely reason for the command to fail.
    pub fn note(&self, note: String) {
        self.keep(Note { text: note, is_warning: false });
    }

    /// Keeps a failure that the command could not have seen.
    pub fn warn(&self, warning: String) {
        self.keep(Note { text: warning, is_warning: true });
    }

    /// Keeps a reason for the run to fail, whatever the command says.
    pub fn fail(&self, cause: String) {
        lock(&self.entries).failure.get_or_insert(cause);
    }

    pub fn take_failure(&self) -> Option<String> {
        lock(&self.entries).failure.take()
    }

    fn keep(&self, note: Note) {
        let notes = &mut lock(&self.entries).notes;
        let alike = notes.iter().filter(|kept| kept.is_warning == note.is_warning).count();
        if alike < MAX_NOTES && !notes.contains(&note) {
            notes.push(note);
        }
    }

    /// Takes the denials, the warnings, and the notes if the command `failed`. Probes come last;
    /// among the rest, what was refused just before the end is the likeliest to matter.
    pub fn take(&self, failed: bool) -> (Vec<Denial>, Vec<String>) {
        let Entries { denials, overflowed, notes, .. } = std::mem::take(&mut *lock(&self.entries));
        let mut denials: Vec<_> = denials.into_values().collect();
        denials.sort_by_key(|(latest, denial)| (denial.probe, std::cmp::Reverse(*latest)));
        let shown = notes.into_iter().filter(|note| failed || note.is_warning);
        let mut notes = Vec::from_iter(shown.map(|note| note.text));
        if overflowed {
            notes.push(format!("only the first {MAX_DENIALS} denials are listed"));
        }
        (denials.into_iter().map(|(_, denial)| denial).collect(), notes)
    }
}
