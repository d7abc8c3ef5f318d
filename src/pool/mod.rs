//! Sandboxes built ahead of time, each used once.
//!
//! A command's policy is resolved afresh, unless nothing that it was last resolved from has changed.
//! A waiting sandbox is used only if it was built from the same plan on the very same files, so it
//! confines exactly as a new one would.

mod mounts;
mod policies;

pub use policies::PolicyKey;

use crate::platform::{Prefork, SandboxFds, SandboxHandle};
use crate::project::Guardian;
use crate::report::Isolation;
use mounts::Mounts;
use policies::PolicyCache;
use std::collections::VecDeque;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use stockade_jail::sys::lock;
use stockade_policy::error::Result;
use stockade_policy::paths::Node;
use stockade_policy::plan::Setup;
use stockade_policy::{Access, OWN_FILES, Policy, Rule};

/// A few sandboxes that are built ahead, for [`Sandbox::pool`](crate::Sandbox::pool). Clones share them.
///
/// ```
/// let pool = stockade::Pool::new(2)?;
/// let mut sandbox = stockade::Sandbox::new();
/// sandbox.pool(&pool).warm_up(2)?;
/// assert_eq!(sandbox.command("echo").arg("warm").output().stdout, b"warm\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    shared: Arc<Shared>,
    /// `None` is the last.
    requests: SyncSender<Option<BuildRequest>>,
    builder: Arc<Mutex<Option<JoinHandle<()>>>>,
}

struct BuildRequest {
    policy: Arc<Policy>,
    setup: Arc<Setup>,
    /// A used sandbox, to be waited for off the caller's time.
    spent: Option<Arc<SandboxHandle>>,
}

struct Waiting {
    policy: Arc<Policy>,
    setup: Arc<Setup>,
    anchors: Vec<Option<Node>>,
    /// Of the host's mounts.
    generation: u64,
    built: (SandboxHandle, SandboxFds),
}

struct Shared {
    size: usize,
    waiting: Mutex<VecDeque<Waiting>>,
    policies: PolicyCache,
    mounts: Mounts,
    prefork: Arc<Prefork>,
    guardian: Arc<Guardian>,
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool").field("size", &self.shared.size).finish_non_exhaustive()
    }
}

impl Pool {
    /// Keeps up to `size` sandboxes waiting, for the policies most recently used.
    ///
    /// Sandboxes that use the pool, waiting or not, may be forked from a copy of this thread as it is
    /// now. So make the pool while the process is small, but after it has settled its groups, umask,
    /// limits, cgroup, namespaces and any confinement of its own.
    pub fn new(size: usize) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            size,
            prefork: Prefork::many().into(),
            guardian: Guardian::start()?,
            waiting: Mutex::default(),
            policies: PolicyCache::default(),
            mounts: Mounts::watch(),
        });
        let (requests, received) = sync_channel(size);
        let theirs = shared.clone();
        let builder = std::thread::Builder::new().spawn(move || {
            theirs.keep_stocked(received);
            lock(&theirs.waiting).clear();
            theirs.prefork.close();
        })?;
        Ok(Self { shared, requests, builder: Mutex::new(Some(builder)).into() })
    }

    pub(crate) fn prefork(&self) -> Arc<Prefork> {
        self.shared.prefork.clone()
    }

    pub(crate) fn guardian(&self) -> Arc<Guardian> {
        self.shared.guardian.clone()
    }

    /// Ends the processes that the pool keeps and waits for them, so that none is left an orphan.
    pub(crate) fn close(&self) {
        let _ = self.requests.send(None);
        if let Some(builder) = lock(&self.builder).take() {
            let _ = builder.join();
        }
        self.shared.guardian.close();
    }

    /// Whether a sandbox with this policy and set-up can be built before its command is known.
    pub(crate) fn can_hold(policy: &Policy, setup: &Setup) -> bool {
        let is_particular = setup.explain || setup.has_terminal || setup.pinned_script.is_some();
        !is_particular
            && !policy.is_staged
            && !policy.inspects(setup.can_approve)
            && policy.network.publish.is_empty()
            && policy.home.kept.is_none()
    }

    pub(crate) fn policy(&self, key: PolicyKey) -> Result<Arc<Policy>> {
        self.shared.policies.get(key, &self.shared.mounts)
    }

    pub(crate) fn take(
        &self,
        policy: &Policy,
        setup: &Setup,
    ) -> Option<(SandboxHandle, SandboxFds)> {
        let anchors = anchors(policy);
        let mut waiting = lock(&self.shared.waiting);
        let generation = self.shared.mounts.generation();
        // One that was built before the host's mounts changed shows the old ones.
        waiting.retain(|it| it.generation == generation);
        let fits = |it: &Waiting| {
            let has_same_inputs = std::ptr::eq(&*it.policy, policy) && *it.setup == *setup;
            it.anchors == anchors
                && (has_same_inputs
                    || nodes(&it.policy).eq(nodes(policy)) && it.built.0.has_plan_of(policy, setup))
        };
        let at = waiting.iter().position(fits)?;
        waiting.remove(at).map(|it| it.built)
    }

    /// Asks for a sandbox like the one just used. If the builder is behind, none is built.
    pub(crate) fn restock(
        &self,
        policy: Arc<Policy>,
        setup: Arc<Setup>,
        spent: Option<Arc<SandboxHandle>>,
    ) {
        let _ = self.requests.try_send(Some(BuildRequest { policy, setup, spent }));
    }
}

impl Shared {
    fn keep_stocked(&self, requests: Receiver<Option<BuildRequest>>) {
        loop {
            let BuildRequest { policy, setup, spent } =
                match requests.recv_timeout(self.policies.catch_up(&self.mounts)) {
                    Ok(Some(request)) => request,
                    Err(RecvTimeoutError::Timeout) => continue,
                    Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
                };
            drop(spent);
            let generation = self.mounts.generation();
            let anchors = anchors(&policy);
            let Ok(built) = SandboxHandle::build(&policy, &setup, None, &self.prefork) else {
                continue;
            };
            // Without mounts, the rules are on whatever files there were at this moment.
            if built.0.isolation() != Isolation::Namespaces {
                continue;
            }
            let mut waiting = lock(&self.waiting);
            waiting.push_back(Waiting { policy, setup, anchors, generation, built });
            if waiting.len() > self.size {
                let oldest = waiting.pop_front();
                // Ending a sandbox takes time, so the lock goes first.
                drop(waiting);
                drop(oldest);
            }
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
    let node_at =
        |path: &Path| Some(comparable(policy, path, (&path.symlink_metadata().ok()?).into()));
    names.into_iter().map(node_at).collect()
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

/// The file that was at each rule's path when `policy` was resolved. A plan has only the paths.
fn nodes(policy: &Policy) -> impl Iterator<Item = Option<Node>> {
    policy.files.rules.iter().map(|(path, rule)| match rule.access {
        Access::Protect => rule.node.map(|node| comparable(policy, path, node)),
        _ => rule.node,
    })
}
