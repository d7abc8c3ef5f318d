//! Counting requests, for the report and for `limits.requests`.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use stockade_jail::sys::lock;
use stockade_policy::HttpRequest;

const MAX_LISTED: usize = 1000;
const MAX_TEXT: usize = 1000;

#[derive(Default)]
pub struct Log {
    /// Each with a count of 0, and its count.
    listed: Mutex<BTreeMap<HttpRequest, u64>>,
    admitted: AtomicU64,
}

pub fn shortened(text: &str) -> String {
    match text.floor_char_boundary(MAX_TEXT) {
        end if end < text.len() => format!("{}...", &text[..end]),
        _ => text.into(),
    }
}

impl Log {
    /// Counts one more request, unless there have been `most`.
    pub fn admit(&self, most: u64) -> bool {
        self.admitted.fetch_add(1, Relaxed) < most
    }

    /// Lists `request`, and takes it off the list with the status that it had, if it `was` on it.
    pub fn record(&self, request: &HttpRequest, was: Option<Option<u16>>) {
        let mut listed = lock(&self.listed);
        let mut key = request.clone();
        if let Some(status) = was {
            key.status = status;
            match listed.get_mut(&key) {
                Some(1) => drop(listed.remove(&key)),
                Some(count) => *count -= 1,
                // It is among the others, or has been reported.
                None => return,
            }
            key.status = request.status;
        }
        if listed.len() >= MAX_LISTED && !listed.contains_key(&key) {
            key = HttpRequest::new("*", "others");
            key.refused = request.refused;
        }
        *listed.entry(key).or_default() += 1;
    }

    pub fn take(&self) -> Vec<HttpRequest> {
        let mut requests = Vec::new();
        for (mut request, count) in std::mem::take(&mut *lock(&self.listed)) {
            request.count = count;
            requests.push(request);
        }
        requests
    }
}
