//! A sandbox's watcher, and the thread that runs it. A short run that touches nothing needs no thread.

use super::events::Instance;
use super::guardian::Guardian;
use super::sweep::Swept;
use super::watcher::Watcher;
use crate::platform::SandboxHandle;
use crate::sample::Activity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use stockade_jail::sys::lock;
use stockade_policy::Policy;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::journal::Journal;
use stockade_policy::profile::Guarantee;

/// The tree is first checked after this long, and then at twice the interval each time.
const SOONEST: Duration = Duration::from_millis(10);
const LATEST: Duration = Duration::from_millis(250);
/// A large tree is checked less often, to use no more than one part in this of a processor.
const RESTING: u32 = 100;
/// After this many wake-ups in quick succession, events are left to gather for [`GATHERING`].
const BURST: u32 = 16;
const GATHERING: Duration = Duration::from_millis(2);

const CANNOT: &str = "cannot guard the workspace";

/// The guarantee that could no longer be kept, and why.
pub type Breach = Arc<OnceLock<(Guarantee, String)>>;

/// A guard whose sandbox is still being built.
pub struct PendingGuard {
    policy: Arc<Policy>,
    shared: Option<Arc<Guardian>>,
    own: Option<Arc<Guardian>>,
    watcher: Option<Watcher>,
    stop: Option<Stop>,
}

/// A pipe that tells the guard's thread to finish.
type Stop = (PipeReader, PipeWriter);

impl PendingGuard {
    /// Without a `shared` guardian, it starts its own if it needs one.
    pub fn new(policy: Arc<Policy>, shared: Option<Arc<Guardian>>) -> Self {
        Self { policy, shared, own: None, watcher: None, stop: None }
    }

    /// Must come before any command starts, and again with the sandbox's `root` if that has stand-ins.
    pub fn prepare(&mut self, root: Option<&OwnedFd>) -> Result<()> {
        let watcher = match self.watcher.take() {
            Some(watcher) => watcher,
            None => {
                // Now, because once the command has started it is too late to refuse.
                self.stop = Some(io::pipe().or_refuse(ErrorKind::Setup, CANNOT)?);
                let guardian = || match &self.shared {
                    Some(shared) => Ok(shared.clone()),
                    None => Ok(self.own.insert(Guardian::start()?).clone()),
                };
                Watcher::new(self.policy.clone(), guardian).or_refuse(ErrorKind::Setup, CANNOT)?
            }
        };
        let watcher = self.watcher.insert(watcher);
        if let Some(root) = root {
            watcher.watch_stand_ins(root);
        }
        Ok(())
    }

    pub fn attach(
        mut self,
        handle: Arc<SandboxHandle>,
        journal: Arc<Journal>,
        breach: Breach,
    ) -> Result<Guard> {
        self.prepare(None)?;
        let mut watcher = self.watcher.take().expect("it has been prepared");
        watcher.attach(handle.clone(), journal);
        let is_needed =
            !self.policy.project.scopes.is_empty() || self.policy.files.covered().next().is_some();
        Ok(Guard {
            events: watcher.events_fd(),
            shared: Arc::new(Shared {
                watcher: watcher.into(),
                handle: Some(handle).into(),
                breach,
            }),
            began: Instant::now(),
            is_attended: (!is_needed).into(),
            stop: self.stop.into(),
            thread: Mutex::default(),
            commands: Mutex::default(),
            guardian: self.own,
        })
    }
}

pub struct Guard {
    shared: Arc<Shared>,
    events: Option<Arc<Instance>>,
    began: Instant,
    is_attended: AtomicBool,
    /// Until the thread has been started.
    stop: Mutex<Option<Stop>>,
    thread: Mutex<Option<(PipeWriter, JoinHandle<()>)>>,
    /// How many of a session's commands are running.
    commands: Mutex<usize>,
    guardian: Option<Arc<Guardian>>,
}

struct Shared {
    watcher: Mutex<Watcher>,
    /// Absent once it has been swept for the last time.
    handle: Mutex<Option<Arc<SandboxHandle>>>,
    breach: Breach,
}

impl Shared {
    /// Ends the sandbox if `step` finds that it must.
    fn with_watcher<T>(&self, step: impl FnOnce(&mut Watcher) -> T) -> T {
        let mut watcher = lock(&self.watcher);
        let result = step(&mut watcher);
        if let Some(cause) = watcher.breach.take().or(watcher.swept.failure.take()) {
            self.fail(cause);
        }
        result
    }

    fn fail(&self, cause: String) {
        self.breach.get_or_init(|| (Guarantee::Protect, cause));
        if let Some(handle) = &*lock(&self.handle) {
            handle.kill();
        }
    }

    fn run(&self, events: Option<&Instance>, stop: &PipeReader, began: Instant) {
        let mut interval = SOONEST;
        let mut due = began + interval;
        let mut burst = 0;
        loop {
            let mut fds = vec![PollFd::new(stop, PollFlags::IN)];
            let mut wait = due.saturating_duration_since(Instant::now());
            if burst < BURST {
                fds.extend(events.map(|fd| PollFd::new(fd, PollFlags::IN)));
            } else {
                wait = wait.min(GATHERING);
            }
            let slept = Instant::now();
            let _ = poll(&mut fds, Timespec::try_from(wait).ok().as_ref());
            if !fds[0].revents().is_empty() {
                return;
            }
            let woke = Instant::now();
            burst = match burst {
                BURST => BURST - 2,
                _ if woke - slept < GATHERING => burst + 1,
                _ => 0,
            };
            self.with_watcher(if woke < due { Watcher::follow_events } else { Watcher::check });
            if woke >= due {
                interval = (interval * 2).min(LATEST);
                due =
                    Instant::now() + interval.max(woke.elapsed() * RESTING).min(interval * RESTING);
            }
        }
    }
}

impl Guard {
    /// Until [`Self::attend`] has been called: when it must be, and what makes that sooner by being readable.
    pub fn unattended(&self) -> Option<(Instant, Option<&Instance>)> {
        (!self.is_attended.load(Relaxed)).then(|| (self.began + SOONEST, self.events.as_deref()))
    }

    /// Starts its thread, if that has not been done.
    pub fn attend(&self) {
        if self.is_attended.swap(true, Relaxed) {
            return;
        }
        let (shared, events, began) = (self.shared.clone(), self.events.clone(), self.began);
        let Some((stopped, stop)) = lock(&self.stop).take() else { return };
        let run = move || shared.run(events.as_deref(), &stopped, began);
        match std::thread::Builder::new().spawn(run) {
            Ok(thread) => *lock(&self.thread) = Some((stop, thread)),
            Err(error) => self.shared.fail(format!("the workspace could not be watched ({error})")),
        }
    }

    /// For a session that has just been opened.
    pub fn await_commands(&self) {
        lock(&self.shared.watcher).is_quiet = true;
        self.attend();
    }

    /// Must come before each of a session's commands.
    pub fn begin_command(&self) {
        let mut commands = lock(&self.commands);
        *commands += 1;
        self.shared.with_watcher(Watcher::wake);
    }

    pub fn end_command(&self) {
        let mut commands = lock(&self.commands);
        *commands -= 1;
        let handle = lock(&self.shared.handle).clone();
        if let Some(handle) = handle {
            let is_empty = *commands == 0 && !handle.has_processes();
            self.shared.with_watcher(|watcher| watcher.settle(is_empty));
        }
    }

    /// Must come once the sandbox has no process left. `last` is what they did in all.
    pub fn finish(&self, last: Activity) {
        self.is_attended.store(true, Relaxed);
        if let Some((stop, thread)) = lock(&self.thread).take() {
            // By a write, since a child that another thread has forked may hold the pipe open.
            let _ = rustix::io::write(&stop, &[0]);
            drop(stop);
            let _ = thread.join();
        }
        // A command that ends meanwhile waits, to report what is held.
        let _commands = lock(&self.commands);
        if lock(&self.shared.handle).take().is_some() {
            self.shared.with_watcher(|watcher| watcher.finish(last));
        }
        if let Some(guardian) = &self.guardian {
            guardian.dismiss();
        }
    }

    /// What has been held since this was last asked.
    pub fn take_held(&self) -> Swept {
        std::mem::take(&mut lock(&self.shared.watcher).swept)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let handle = lock(&self.shared.handle).clone();
        if let Some(handle) = handle {
            handle.close();
            self.finish(Activity::UNKNOWN);
        }
    }
}
