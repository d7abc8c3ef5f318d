//! One client: reading its messages, answering them, and ending its runs when it goes.
//!
//! Threads take turns to read. The one that reads a request serves it, so no hand-over stands
//! between a request and its run.

use super::capacity::{Capacity, Slot};
use super::messages::{self, Call, Failure, INVALID_REQUEST, Incoming};
use crate::launch::CommandHandle;
use crate::{Sandbox, Session};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, SyncSender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use stockade_jail::sys::lock;

const MAX_REQUEST: u64 = 16 << 20;
const PIECE: usize = 64 << 10;
const MAX_IDLE_THREADS: usize = 4;
/// How long runs may go on for a client that has closed its end but is still reading.
const GRACE: Duration = Duration::from_secs(3);

/// How long a question about a host waits for its answer.
pub const APPROVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// What all clients share.
pub struct Server {
    /// Every request's sandbox starts as this.
    pub base: Sandbox,
    /// The ceiling as a policy of its own.
    pub ceiling: Sandbox,
    pub capacity: Capacity,
}

/// A request that has been read and admitted.
struct Admitted {
    /// Its key in `in_flight`.
    key: String,
    id: Option<Value>,
    call: Call,
    slot: Slot,
}

/// A request that is being served.
#[derive(Default)]
pub struct InFlight {
    pub handle: Option<CommandHandle>,
    pub is_cancelled: bool,
    /// Each message lets one more piece of output be sent. Dropping it lets all the rest go.
    pub credit: Option<SyncSender<()>>,
}

pub struct Connection {
    pub server: Arc<Server>,
    /// Absent once it has ended.
    input: Mutex<Option<BufReader<File>>>,
    output: File,
    writing: Mutex<()>,
    idle_threads: AtomicUsize,
    next_number: AtomicU64,
    /// By the request's id, as JSON.
    pub in_flight: Mutex<HashMap<String, InFlight>>,
    pub sessions: Mutex<HashMap<u64, (Arc<Session>, Slot)>>,
    questions: Mutex<HashMap<String, Sender<bool>>>,
    /// Dropped when the input ends.
    is_open: Mutex<Option<Sender<()>>>,
    /// Its runs have been killed, and nothing would kill a later one.
    is_over: AtomicBool,
}

impl Connection {
    /// Returns once the client has gone and nothing of it is running.
    pub fn serve(server: Arc<Server>, input: File, output: File) {
        let (is_open, closed) = channel();
        let connection = Arc::new(Self {
            server,
            input: Mutex::new(Some(BufReader::new(input))),
            output,
            writing: Mutex::default(),
            idle_threads: AtomicUsize::new(0),
            next_number: AtomicU64::new(0),
            in_flight: Mutex::default(),
            sessions: Mutex::default(),
            questions: Mutex::default(),
            is_open: Mutex::new(Some(is_open)),
            is_over: AtomicBool::new(false),
        });
        connection.add_thread();
        let _ = closed.recv();
        let closed_at = Instant::now();
        let tick = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };
        let is_busy = || !lock(&connection.in_flight).is_empty();
        let is_listening = || {
            poll(&mut [PollFd::new(&connection.output, PollFlags::empty())], Some(&tick)) == Ok(0)
        };
        while is_busy() && closed_at.elapsed() < GRACE && is_listening() {}
        connection.is_over.store(true, SeqCst);
        lock(&connection.questions).clear();
        let keys: Vec<_> = lock(&connection.in_flight).keys().cloned().collect();
        for key in &keys {
            connection.cancel(key);
        }
        drop(std::mem::take(&mut *lock(&connection.sessions)));
        // Their audit records are still to be written. A client that has stopped reading is not waited for.
        while is_busy() && closed_at.elapsed() < 2 * GRACE {
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn add_thread(self: &Arc<Self>) {
        self.idle_threads.fetch_add(1, SeqCst);
        let connection = self.clone();
        if std::thread::Builder::new().spawn(move || connection.take_turns()).is_err() {
            self.idle_threads.fetch_sub(1, SeqCst);
        }
    }

    fn take_turns(self: Arc<Self>) {
        while let Some(Admitted { key, id, call, slot }) = self.next_request() {
            if self.idle_threads.fetch_sub(1, SeqCst) == 1 {
                self.add_thread();
            }
            let (result, cleanup) = self.call(&key, id.as_ref(), call);
            // Its id is free again by the time that the client has the answer.
            let answered = format!("answering {}", self.new_number());
            let served = {
                let mut in_flight = lock(&self.in_flight);
                in_flight.insert(answered.clone(), InFlight::default());
                in_flight.remove(&key)
            };
            self.respond(id, &result);
            drop((served, cleanup));
            lock(&self.in_flight).remove(&answered);
            drop(slot);
            let was_last = self.server.capacity.is_idle();
            let one_more = |idle| (idle < MAX_IDLE_THREADS).then_some(idle + 1);
            if self.idle_threads.try_update(SeqCst, SeqCst, one_more).is_err() {
                // A burst has ended. What it used would stay resident, and be copied at each fork.
                if was_last {
                    crate::sys::release_free_memory();
                }
                return;
            }
        }
    }

    /// Reads up to the next request that takes time, and notes it, so that a `cancel` finds it.
    fn next_request(&self) -> Option<Admitted> {
        let mut input = lock(&self.input);
        loop {
            let reader = input.as_mut()?;
            let mut line = Vec::new();
            let read = reader.by_ref().take(MAX_REQUEST + 1).read_until(b'\n', &mut line);
            if !matches!(read, Ok(1..)) {
                *input = None;
                *lock(&self.is_open) = None;
                return None;
            }
            if line.len() as u64 > MAX_REQUEST {
                let failure = Failure::new(INVALID_REQUEST, "a message can be at most 16 MiB");
                self.refuse(Some(Value::Null), failure);
                if !line.ends_with(b"\n") {
                    let _ = reader.skip_until(b'\n');
                }
                continue;
            }
            if line.trim_ascii().is_empty() {
                continue;
            }
            match messages::parse(&line) {
                Err((id, failure)) => self.refuse(id, failure),
                Ok(Incoming::Answer { id, is_yes }) => {
                    if let Some(asker) = lock(&self.questions).remove(&id.to_string()) {
                        let _ = asker.send(is_yes);
                    }
                }
                Ok(Incoming::Request { id, call: Call::Cancel(cancel) }) => {
                    let cancelled = self.cancel(&cancel.id.to_string());
                    self.respond(id, &Ok(json!({ "cancelled": cancelled })));
                }
                Ok(Incoming::Request { id, call: Call::OutputTaken(run) }) => {
                    let credit = lock(&self.in_flight)
                        .get(&run.id.to_string())
                        .and_then(|it| it.credit.clone());
                    if let Some(credit) = credit {
                        let _ = credit.try_send(());
                    }
                    self.respond(id, &Ok(json!({})));
                }
                Ok(Incoming::Request { id, call }) => match self.admit(id.as_ref()) {
                    Ok((key, slot)) => return Some(Admitted { key, id, call, slot }),
                    Err(failure) => self.refuse(id, failure),
                },
            }
        }
    }

    fn admit(&self, id: Option<&Value>) -> Result<(String, Slot), Failure> {
        let key = id.map_or_else(|| format!("unnamed {}", self.new_number()), Value::to_string);
        let mut in_flight = lock(&self.in_flight);
        if self.is_over.load(SeqCst) {
            return Err(Failure::new(INVALID_REQUEST, "the connection is closing"));
        }
        if in_flight.contains_key(&key) {
            return Err(Failure::new(INVALID_REQUEST, "a request with this id is still running"));
        }
        let slot = self.server.capacity.take_request()?;
        in_flight.insert(key.clone(), InFlight::default());
        Ok((key, slot))
    }

    fn cancel(&self, key: &str) -> bool {
        let mut in_flight = lock(&self.in_flight);
        let Some(request) = in_flight.get_mut(key) else { return false };
        request.is_cancelled = true;
        request.credit = None;
        if let Some(handle) = &request.handle {
            handle.kill();
        }
        true
    }

    pub fn new_number(&self) -> u64 {
        self.next_number.fetch_add(1, SeqCst) + 1
    }

    /// Blocks while the client is not reading, so nothing piles up for it.
    pub fn send(&self, message: &impl Serialize) -> std::io::Result<()> {
        let _one_at_a_time = lock(&self.writing);
        // In pieces, so that the client reads a long answer while the rest is being encoded.
        let mut output = BufWriter::with_capacity(PIECE, &self.output);
        let mut write = || {
            serde_json::to_writer(&mut output, message)?;
            output.write_all(b"\n").and_then(|()| output.flush())
        };
        write().inspect_err(|_| *lock(&self.is_open) = None)
    }

    fn refuse(&self, id: Option<Value>, failure: Failure) {
        self.respond::<()>(id, &Err(failure));
    }

    /// A notification, which has no `id`, is never answered.
    fn respond<T: Serialize>(&self, id: Option<Value>, result: &Result<T, Failure>) {
        #[derive(Serialize)]
        struct Response<'a, T> {
            jsonrpc: &'static str,
            id: Value,
            #[serde(skip_serializing_if = "Option::is_none")]
            result: Option<&'a T>,
            #[serde(skip_serializing_if = "Option::is_none")]
            error: Option<&'a Failure>,
        }
        let Some(id) = id else { return };
        let _ = self.send(&Response {
            jsonrpc: "2.0",
            id,
            result: result.as_ref().ok(),
            error: result.as_ref().err(),
        });
    }

    /// Asks the client whether the request `asker` may connect to `target`. Silence means no.
    pub fn ask(&self, asker: &Value, target: &str) -> bool {
        let id = json!(format!("approve-{}", self.new_number()));
        let (answer, answered) = channel();
        lock(&self.questions).insert(id.to_string(), answer);
        let question = json!({ "jsonrpc": "2.0", "id": id, "method": "approve", "params": { "id": asker, "target": target } });
        let is_yes =
            self.send(&question).is_ok() && answered.recv_timeout(APPROVAL_TIMEOUT) == Ok(true);
        lock(&self.questions).remove(&id.to_string());
        is_yes
    }
}
