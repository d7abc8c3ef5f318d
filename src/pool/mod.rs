//! Sandboxes built ahead of time, each used once.
//!
//! A command's policy is resolved afresh, unless nothing that it was last resolved from has changed.
//! A waiting sandbox is used only if it was built from the same rules on the very same files, so it
//! confines exactly as a new one would.

mod answers;
mod mounts;

use crate::error::Result;
use crate::plan::Setup;
use crate::platform::{Enclosure, HeadStart, Outlets};
use crate::policy::paths::Node;
use crate::policy::{Access, OWN_FILES, Policy, Question, Rule};
use crate::report::Isolation;
use crate::sync::lock;
use answers::Answers;
use mounts::Mounts;
use std::collections::VecDeque;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

/// A few sandboxes that are built ahead, for [`Sandbox::pool`](crate::Sandbox::pool). Clones share them.
#[derive(Clone)]
pub struct Pool {
    shelf: Arc<Shelf>,
    /// `None` is the last.
    orders: SyncSender<Option<Order>>,
    builder: Arc<Mutex<Option<JoinHandle<()>>>>,
}

struct Order {
    policy: Arc<Policy>,
    setup: Arc<Setup>,
    /// A used sandbox, to be waited for off the caller's time.
    spent: Option<Arc<Enclosure>>,
}

struct Waiting {
    policy: Arc<Policy>,
    setup: Arc<Setup>,
    anchors: Vec<Option<Node>>,
    /// Of the host's mounts.
    generation: u64,
    built: (Enclosure, Outlets),
}

struct Shelf {
    size: usize,
    waiting: Mutex<VecDeque<Waiting>>,
    answers: Answers,
    mounts: Mounts,
    head_start: Arc<HeadStart>,
}

impl Pool {
    /// Keeps up to `size` sandboxes waiting, for the policies most recently used.
    ///
    /// Sandboxes that use the pool, waiting or not, may be forked from a copy of this thread as it is
    /// now. So make the pool while the process is small, but after it has settled its groups, umask,
    /// limits, cgroup, namespaces and any confinement of its own.
    pub fn new(size: usize) -> std::io::Result<Self> {
        let (head_start, (waiting, answers)) = (HeadStart::for_many().into(), Default::default());
        let shelf = Arc::new(Shelf { size, waiting, answers, mounts: Mounts::watch(), head_start });
        let ((orders, received), theirs) = (sync_channel(size), shelf.clone());
        let builder = std::thread::Builder::new().spawn(move || {
            theirs.keep_stocked(received);
            lock(&theirs.waiting).clear();
            theirs.head_start.close();
        })?;
        Ok(Self { shelf, orders, builder: Mutex::new(Some(builder)).into() })
    }

    pub(crate) fn head_start(&self) -> Arc<HeadStart> {
        self.shelf.head_start.clone()
    }

    /// Ends the processes that the pool keeps and waits for them, so that none is left an orphan.
    pub(crate) fn close(&self) {
        let _ = self.orders.send(None);
        lock(&self.builder).take().into_iter().for_each(|builder| _ = builder.join());
    }

    /// Whether a sandbox with this policy and set-up can be built before its command is known.
    pub(crate) fn can_hold(policy: &Policy, setup: &Setup) -> bool {
        let is_particular =
            setup.explain || setup.terminal.is_some() || setup.pinned_script.is_some();
        !is_particular && !policy.is_staged && policy.network.publish.is_empty()
    }

    pub(crate) fn policy(&self, question: Question) -> Result<Arc<Policy>> {
        self.shelf.answers.get(question, &self.shelf.mounts)
    }

    pub(crate) fn take(&self, policy: &Policy, setup: &Setup) -> Option<(Enclosure, Outlets)> {
        let (anchors, mut waiting) = (anchors(policy), lock(&self.shelf.waiting));
        let generation = self.shelf.mounts.generation();
        // One that was built before the host's mounts changed shows the old ones.
        waiting.retain(|it| it.generation == generation);
        let fits = |it: &Waiting| {
            it.anchors == anchors
                && (it.setup.can_approve, &it.setup.replaced_files)
                    == (setup.can_approve, &setup.replaced_files)
                && (std::ptr::eq(&*it.policy, policy) || have_same_walls(&it.policy, policy))
        };
        let at = waiting.iter().position(fits)?;
        waiting.remove(at).map(|it| it.built)
    }

    /// Asks for a sandbox like the one just used. If the builder is behind, none is built.
    pub(crate) fn restock(
        &self,
        policy: Arc<Policy>,
        setup: Arc<Setup>,
        spent: Option<Arc<Enclosure>>,
    ) {
        let _ = self.orders.try_send(Some(Order { policy, setup, spent }));
    }
}

impl Shelf {
    fn keep_stocked(&self, orders: Receiver<Option<Order>>) {
        loop {
            let Order { policy, setup, spent } =
                match orders.recv_timeout(self.answers.catch_up(&self.mounts)) {
                    Ok(Some(order)) => order,
                    Err(RecvTimeoutError::Timeout) => continue,
                    Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
                };
            drop(spent);
            let (generation, anchors) = (self.mounts.generation(), anchors(&policy));
            let Ok(built) = Enclosure::build(&policy, &setup, None, &self.head_start) else {
                continue;
            };
            // Without mounts, the rules are on whatever files there were at this moment.
            if built.0.isolation() != Isolation::Namespaces {
                continue;
            }
            let mut waiting = lock(&self.waiting);
            waiting.push_back(Waiting { policy, setup, anchors, generation, built });
            let oldest = (waiting.len() > self.size).then(|| waiting.pop_front());
            drop((waiting, oldest));
        }
    }
}

/// What is now at each name that a mount holds in place. If the host replaces one, the mount is gone.
fn anchors(policy: &Policy) -> Vec<Option<Node>> {
    let files = &policy.files;
    let mut names: Vec<&Path> = Vec::new();
    for root in files.writable_roots() {
        let held = files.below(root).map(|(path, _)| path).chain(&files.fixed_links).chain([root]);
        names.extend(held.flat_map(|path| path.ancestors().take_while(|it| it.starts_with(root))));
    }
    names.sort_unstable();
    names.dedup();
    let look =
        |path: &Path| Some(comparable(policy, path, (&path.symlink_metadata().ok()?).into()));
    names.into_iter().map(look).collect()
}

/// The audit log is written between any two runs, which must not count as its being replaced.
fn comparable(policy: &Policy, path: &Path, node: Node) -> Node {
    let is_record =
        |rule: &Rule| rule.access == Access::Protect && rule.origin.is_implied_by(OWN_FILES);
    if policy.files.rules.get(path).is_some_and(is_record) {
        Node { stamp: 0, ..node }
    } else {
        node
    }
}

fn have_same_walls(a: &Policy, b: &Policy) -> bool {
    fn rules(policy: &Policy) -> impl Iterator<Item = impl PartialEq> {
        let node = |path, rule: &Rule| {
            rule.node.map(|it| {
                if rule.access == Access::Protect { comparable(policy, path, it) } else { it }
            })
        };
        policy.files.rules.iter().map(move |(path, rule)| {
            (path.as_os_str(), rule.access, node(path, rule), rule.origin.is_from("system"))
        })
    }
    fn settings(policy: &Policy) -> impl PartialEq {
        let names =
            |listed: &[(String, _)]| Vec::from_iter(listed.iter().map(|(name, _)| name.clone()));
        (
            (&policy.cwd, &policy.files.links, &policy.files.fixed_links, &policy.git),
            policy.exec.allow.as_ref().map(|allow| Vec::from_iter(allow.keys())),
            Vec::from_iter(
                policy
                    .limits
                    .iter()
                    .filter(|(limit, _)| !limit.is_counted_by_supervisor())
                    .map(|(limit, (value, _))| (limit, value)),
            ),
            [names(&policy.syscalls.allow), names(&policy.syscalls.deny)],
            Vec::from_iter(policy.waived.keys()),
            policy.network.allow.is_empty() && policy.network.host_ports.is_empty(),
        )
    }
    rules(a).eq(rules(b)) && settings(a) == settings(b)
}
