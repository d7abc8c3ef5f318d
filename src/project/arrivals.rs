//! What the events say of each file that has lately come to a name: how it came, and whether
//! anyone but its maker has opened it.

use super::events::{Change, Event};
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A file that comes back within this long of its removal has been saved.
const SAVE: Duration = Duration::from_secs(1);
const MOST_REMEMBERED: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// It was found by a search, so nobody knows who has opened it.
    Unseen,
    Written,
    /// By a rename from a directory that is not watched.
    FromOutside,
    /// It took the place of a covered file that had just been deleted, as git does it.
    Restored,
    /// It took the place of a covered file by a rename, or after one, as editors do it.
    Saved,
}

#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub way: Way,
    /// Not counting its maker's.
    pub opens: i32,
    pub was_read: bool,
    pub writes: i32,
    /// It has been renamed from a name that needs a cover, before it could be given one.
    pub has_fled: bool,
    /// It came after this, which is finer than a file's own times.
    pub moment: i64,
    pub was_created: bool,
}

impl Arrival {
    fn new(way: Way, moment: i64) -> Self {
        Self {
            way,
            opens: 0,
            was_read: false,
            writes: 0,
            has_fled: false,
            moment,
            was_created: false,
        }
    }
}

#[derive(Default)]
pub struct Arrivals {
    recent: HashMap<PathBuf, Arrival>,
    /// The first half of each rename whose second has not come.
    moving: HashMap<u32, Option<Arrival>>,
    /// Covered names that the host has emptied, when, and how a file that comes there has come.
    vacated: HashMap<PathBuf, (Instant, Way)>,
    /// The names that are still to be examined.
    pub pending: BTreeSet<PathBuf>,
    /// Every event that is still to be noted is later than this.
    pub moment: i64,
}

impl Arrivals {
    pub fn get(&self, path: &Path) -> Arrival {
        self.recent.get(path).copied().unwrap_or(Arrival::new(Way::Unseen, 0))
    }

    /// Counts opens of `path` from now on.
    pub fn restart(&mut self, path: &Path) {
        self.recent.insert(path.into(), Arrival::new(Way::Written, self.moment));
    }

    pub fn forget(&mut self, path: &Path) {
        self.recent.remove(path);
    }

    /// `was_covered` says that a mount was on the name until this event. `needs_cover` is asked
    /// about names that get a new file or new contents.
    pub fn note(&mut self, event: &Event, was_covered: bool, needs_cover: impl Fn(&Path) -> bool) {
        let path = &event.path;
        match event.change {
            Change::Created => self.arrive(
                path,
                Arrival {
                    opens: -1,
                    writes: -1,
                    was_created: true,
                    ..Arrival::new(Way::Written, self.moment)
                },
            ),
            Change::MovedIn(cookie) => {
                let from = self.moving.remove(&cookie);
                let arrival = match from {
                    Some(known) => known.unwrap_or(Arrival::new(Way::Written, self.moment)),
                    None => Arrival::new(Way::FromOutside, self.moment),
                };
                // The run cannot rename over a mount.
                self.arrive(
                    path,
                    if was_covered { Arrival { way: Way::Saved, ..arrival } } else { arrival },
                );
            }
            Change::MovedOut(_) | Change::Deleted if was_covered => {
                let way = if event.change == Change::Deleted { Way::Restored } else { Way::Saved };
                self.vacated.insert(path.clone(), (Instant::now(), way));
                if let Change::MovedOut(cookie) = event.change {
                    self.moving.insert(cookie, None);
                }
                return;
            }
            Change::MovedOut(cookie) => {
                let has_fled = self.pending.remove(path);
                self.moving
                    .insert(cookie, self.recent.remove(path).map(|it| Arrival { has_fled, ..it }));
                return;
            }
            Change::ClosedAfterWriting => match self.recent.get_mut(path) {
                Some(arrival) => arrival.writes += 1,
                None if needs_cover(path) => self.restart(path),
                None => return,
            },
            Change::Opened | Change::ClosedAfterReading => {
                if let Some(arrival) = self.recent.get_mut(path) {
                    arrival.opens += i32::from(event.change == Change::Opened);
                    arrival.was_read |= event.change == Change::ClosedAfterReading;
                }
                return;
            }
            Change::Deleted | Change::StandInOpened | Change::Overflow => return,
        }
        if needs_cover(path) || self.recent.get(path).is_some_and(|it| it.has_fled) {
            self.pending.insert(path.clone());
        }
    }

    fn arrive(&mut self, path: &Path, mut arrival: Arrival) {
        if let Some((_, way)) = self.vacated.remove(path).filter(|(when, _)| when.elapsed() < SAVE)
        {
            arrival.way = way;
        }
        // What was done to the one that it replaces has not been judged yet.
        if let Some(earlier) = self.recent.get(path).filter(|_| self.pending.contains(path)) {
            arrival.opens += earlier.opens.max(0);
            arrival.was_read |= earlier.was_read;
            if earlier.way == Way::Saved {
                arrival.way = Way::Restored;
            }
        }
        if self.recent.len() >= MOST_REMEMBERED {
            self.forget_older_than(Duration::ZERO);
        }
        self.recent.insert(path.into(), arrival);
    }

    pub fn forget_older_than(&mut self, age: Duration) {
        let oldest = super::history::now() - age.as_nanos() as i64;
        self.recent.retain(|path, arrival| arrival.moment > oldest || self.pending.contains(path));
        self.moving.clear();
        self.vacated.retain(|_, (when, _)| when.elapsed() < SAVE);
    }
}
