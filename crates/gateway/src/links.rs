//! The connections that are open, and the totals of those that have ended.

use super::MAX_LISTED;
use super::relay::Link;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use stockade_jail::sys::lock;

/// Each takes two threads and two descriptors.
pub(crate) const MAX_OPEN: usize = 2048;
/// How long data that a command sent just before it ended may sit still before it is dropped.
const LINGER: Duration = Duration::from_secs(5);

/// The totals of a run's connections to one destination.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Connection {
    /// The host and port, as the command named them.
    pub target: String,
    /// How many connections there were.
    pub count: u64,
    /// From the command.
    pub bytes_sent: u64,
    /// To the command.
    pub bytes_received: u64,
}

#[derive(Default)]
pub(crate) struct Links(Mutex<Table>);

#[derive(Default)]
struct Table {
    open: HashMap<u64, Arc<Link>>,
    next: u64,
    totals: BTreeMap<String, Connection>,
    is_closed: bool,
}

impl Links {
    /// The number by which `link` is to be retired, if there is room for it.
    pub(crate) fn admit(&self, link: &Arc<Link>) -> Option<u64> {
        let mut table = lock(&self.0);
        if table.is_closed || table.open.len() >= MAX_OPEN {
            return None;
        }
        let id = table.next;
        table.next += 1;
        table.open.insert(id, link.clone());
        Some(id)
    }

    pub(crate) fn retire(&self, id: u64) {
        let mut table = lock(&self.0);
        let Some(link) = table.open.remove(&id) else { return };
        let Some(target) = link.target().filter(|_| link.is_connected()) else { return };
        let is_listed = table.totals.len() < MAX_LISTED || table.totals.contains_key(target);
        let target = if is_listed { target } else { "others" };
        let total = table
            .totals
            .entry(target.into())
            .or_insert_with(|| Connection { target: target.into(), ..Connection::default() });
        total.count += 1;
        total.bytes_sent += link.sent.load(Relaxed);
        total.bytes_received += link.received.load(Relaxed);
    }

    pub(crate) fn take_totals(&self) -> Vec<Connection> {
        std::mem::take(&mut lock(&self.0).totals).into_values().collect()
    }

    /// Delivers what the command sent, until `deadline` at the latest, and closes every connection.
    /// Returns the targets that did not get everything.
    pub(crate) fn close(&self, deadline: Option<Instant>) -> Vec<String> {
        let open = {
            let mut table = lock(&self.0);
            table.is_closed = true;
            table.open.clone()
        };
        let mut sending = Vec::from_iter(open.values());
        let began = Instant::now();
        let mut progress = Vec::new();
        let mut moved = began;
        loop {
            sending.retain(|link| link.has_undelivered_data());
            let latest = Vec::from_iter(sending.iter().map(|link| link.progress()));
            if latest != progress {
                progress = latest;
                moved = Instant::now();
            }
            let is_late = deadline.is_some_and(|deadline| deadline <= Instant::now());
            if sending.is_empty() || is_late || moved.elapsed() > LINGER {
                break;
            }
            let pause = began.elapsed() / 4;
            std::thread::sleep(pause.clamp(Duration::from_micros(100), Duration::from_millis(20)));
        }
        for link in &sending {
            link.abort();
        }
        for (&id, link) in &open {
            link.shut_down();
            self.retire(id);
        }
        sending.iter().filter_map(|link| link.target().map(String::from)).collect()
    }
}
