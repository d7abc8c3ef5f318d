//! What Seatbelt can promise, and what it must refuse.

use crate::error::{ErrorKind, Result};
use crate::plan::{Setup, cannot_keep};
use crate::policy::Policy;
use crate::profile::{Guarantee, Limit};

pub(crate) fn check(policy: &Policy, setup: &Setup) -> Result<()> {
    let only_on_linux = |what: &str, why: &str| {
        Err(ErrorKind::Unsupported.because(format!("{what} needs Linux: {why}")))
    };
    if setup.explain {
        return only_on_linux("--explain", "Seatbelt does not tell a supervisor what it refuses");
    }
    if policy.is_staged || policy.discards_writes || !setup.overlays.is_empty() {
        return only_on_linux("staging or discarding writes", "macOS has no overlay mounts");
    }
    if policy.inspects(setup.can_approve) {
        return only_on_linux("a secret or a request rule", "its process is confined by seccomp");
    }
    let mut listed = policy.syscalls.deny.iter().chain(&policy.syscalls.allow);
    if let Some((_, origin)) = listed.next().filter(|_| !policy.waives(Guarantee::Syscalls)) {
        let cause = format!("macOS has no seccomp filter to apply {origin} to");
        return Err(cannot_keep(Guarantee::Syscalls, cause, "remove the [syscalls] table"));
    }
    if policy.commits() {
        let cause = "on macOS nothing can check the HEAD and index that a commit writes";
        return Err(cannot_keep(Guarantee::Protect, cause, "commit outside the sandbox"));
    }
    if let Some((_, origin)) = policy.network.host_ports.first()
        && policy.limit(Limit::Connections).is_some()
    {
        let cause = format!("on macOS connections to {origin} are direct, and so are not counted");
        return Err(cannot_keep(Guarantee::Limits, cause, "remove limits.connections"));
    }
    Ok(())
}

/// The guarantees that hold in full. Of the others, docs/macos.md says which part does.
#[cfg(target_os = "macos")]
pub fn kept(policy: &Policy, setup: &Setup) -> Vec<Guarantee> {
    let holds = |guarantee: &Guarantee| match guarantee {
        Guarantee::Files | Guarantee::Metadata | Guarantee::Protect | Guarantee::Limits => true,
        // The trust daemon fetches what a certificate names, and a listener can take any address.
        Guarantee::Network => {
            !super::needs_proxy(policy, setup) && policy.network.publish.is_empty()
        }
        // A socket of the host's can be moved from a writable grant into scratch.
        Guarantee::Sockets => {
            !super::needs_scratch(policy) || policy.files.writable_roots().next().is_none()
        }
        // Processes are ended one by one, which one that keeps forking can outrun.
        Guarantee::Processes | Guarantee::Syscalls => false,
    };
    Guarantee::ALL.iter().copied().filter(holds).collect()
}
