//! The secrets' real values, and keeping them fresh.

use crate::process::Inspector;
use crate::protocol::Event;
use crate::redact::Replacement;
use std::fs::File;
use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use stockade_jail::sys::lock;
use stockade_policy::Policy;
use stockade_policy::secrets::{DECOY, MAX_VALUE_BYTES, Secret, Source, value_in};
use tokio::sync::Notify;

/// How many of a secret's values are taken out of replies. An old one may still be valid.
const REMEMBERED: usize = 4;
const FILE_REFRESH: Duration = Duration::from_secs(1);
/// However often a server refuses a value, it is fetched again no more often than this.
const AFTER_REFUSAL: Duration = Duration::from_secs(1);

struct Slot {
    placeholder: String,
    /// The newest comes first.
    values: Vec<Vec<u8>>,
    loaded: Instant,
    was_refused: bool,
    is_loading: bool,
}

pub struct Values {
    slots: Mutex<Vec<Slot>>,
    replacements: Mutex<Option<Arc<[Replacement]>>>,
    has_loaded: Notify,
}

impl Slot {
    fn is_stale(&self, secret: &Secret) -> bool {
        let most = match secret.source {
            Source::Variable | Source::Decoy => return false,
            Source::File(_) => secret.refresh.unwrap_or(FILE_REFRESH),
            Source::Command(_) => secret.refresh.unwrap_or(Duration::MAX),
        };
        self.loaded.elapsed() >= if self.was_refused { most.min(AFTER_REFUSAL) } else { most }
    }
}

impl Values {
    pub fn new(policy: &Policy) -> Self {
        let slot = |secret: &Secret| {
            let value = match secret.source {
                Source::Variable => {
                    secret.variable(&policy.caller).and_then(|it| value_in(it).ok())
                }
                Source::Decoy => Some(DECOY.as_bytes()),
                Source::File(_) | Source::Command(_) => None,
            };
            Slot {
                placeholder: secret.placeholder(),
                values: Vec::from_iter(value.map(<[u8]>::to_vec)),
                loaded: Instant::now(),
                was_refused: false,
                is_loading: false,
            }
        };
        let slots = Mutex::new(policy.inspection.secrets.iter().map(slot).collect());
        Self { slots, replacements: Mutex::default(), has_loaded: Notify::new() }
    }

    /// Takes a value from `file`, if there is one, and says how that went.
    pub fn load(&self, index: usize, file: Option<File>) -> Option<Result<(), String>> {
        let mut slots = lock(&self.slots);
        let slot = slots.get_mut(index)?;
        (slot.loaded, slot.was_refused, slot.is_loading) = (Instant::now(), false, false);
        self.has_loaded.notify_waiters();
        let mut text = Vec::new();
        let value = match file?.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut text) {
            // Something that the command started still has the pipe.
            Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => {
                Err(format!("cannot be read: {error}"))
            }
            _ => value_in(&text).map_err(String::from),
        };
        Some(value.map(|value| {
            if slot.values.first().is_none_or(|newest| newest != value) {
                slot.values.insert(0, value.into());
                slot.values.truncate(REMEMBERED);
                *lock(&self.replacements) = None;
            }
        }))
    }

    /// The index of the secret whose placeholder `text` starts with, and that placeholder's length.
    pub fn placeholder_at(&self, text: &[u8]) -> Option<(usize, usize)> {
        let slots = lock(&self.slots);
        let index = slots.iter().position(|slot| text.starts_with(slot.placeholder.as_bytes()))?;
        Some((index, slots[index].placeholder.len()))
    }

    /// Notes that a server has answered 401 to this secret.
    pub fn note_refusal(&self, index: usize) {
        lock(&self.slots)[index].was_refused = true;
    }

    /// What to take out of replies.
    pub fn replacements(&self) -> Arc<[Replacement]> {
        let make = || {
            let mut all = Vec::new();
            for slot in lock(&self.slots).iter() {
                all.extend(
                    slot.values.iter().flat_map(|it| Replacement::spellings(it, &slot.placeholder)),
                );
            }
            all.into()
        };
        lock(&self.replacements).get_or_insert_with(make).clone()
    }
}

impl Inspector {
    /// A secret's value, fetched again first if it is stale.
    pub async fn value_of(&self, index: usize) -> Vec<u8> {
        let mut has_asked = false;
        loop {
            let loaded = self.values.has_loaded.notified();
            {
                let slot = &mut lock(&self.values.slots)[index];
                if !slot.is_loading {
                    if has_asked || !slot.is_stale(&self.policy.inspection.secrets[index]) {
                        return slot.values.first().cloned().unwrap_or_default();
                    }
                    slot.is_loading = true;
                    self.tell(Event::Stale { secret: index });
                }
                has_asked = true;
            }
            loaded.await;
        }
    }
}
