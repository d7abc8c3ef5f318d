//! Choosing what holds each limit: the kernel where it can, and otherwise sampling.

use super::cgroup;
use super::host::Host;
use crate::plan::{self, Enforcer};
use crate::policy::Policy;
use crate::profile::Limit;
use rustix::process::Resource;
use stockade_jail::Spec;
use stockade_jail::spec::{Cgroup, Step};

/// The highest `pid_max`, less the ids that the kernel never uses again.
const MOST_PROCESSES: u64 = (4 << 20) - 301;

pub(crate) struct KernelLimits {
    pub rlimits: Vec<(Resource, u64)>,
    pub cgroup: Option<Cgroup>,
    pub process_ids: Option<u64>,
}

pub(crate) fn plan(policy: &Policy, host: &Host) -> KernelLimits {
    let memory_bytes = policy.limit(Limit::Memory);
    // The kernel allows one process more than the limit: that one shows that it was exceeded.
    let processes = policy.limit(Limit::Processes).map(|limit| (limit + 1).min(MOST_PROCESSES));
    // RLIMIT_NPROC does not bind root, and before Linux 6.14 `pid_max` is the whole machine's.
    let uses_pid_max =
        host.has_namespaces() && host.is_root && host.release >= (6, 14) && !host.no_pid_max;
    let caps_processes = uses_pid_max || host.has_namespaces() && !host.is_root;
    let wants_cgroup = memory_bytes.is_some() || processes.is_some() && !caps_processes;
    let parent = if wants_cgroup && !host.no_cgroup { cgroup::delegated_parent() } else { None };
    // Init counts too. Outside a user namespace so does all else that the user runs, of which the
    // machine's total is the cheap upper bound.
    let others =
        if host.has_namespaces() { 1 } else { 2 * u64::from(rustix::system::sysinfo().procs) };
    // One byte is too small for a core file, and is the value that keeps a core from being piped
    // to the host's crash handler.
    let core = 1;
    KernelLimits {
        rlimits: plan::rlimits(policy, core, processes.map(|most| most + others)),
        cgroup: parent.map(|(parent, tasks_left)| Cgroup {
            parent,
            memory_bytes,
            tasks: processes.map(|it| it + 1).into_iter().chain(tasks_left).min(),
        }),
        process_ids: processes.filter(|_| uses_pid_max),
    }
}

/// The bytes and inodes of the tmpfs that holds scratch: the limit, and what the root itself takes.
pub(crate) fn tmpfs_capacity(policy: &Policy, steps: &[Step]) -> (u64, u64) {
    let Some(limit) = policy.limit(Limit::ScratchSize) else { return (0, 0) };
    let page = rustix::param::page_size() as u64;
    // One page more, so that a full filesystem means that the limit was exceeded.
    let mut pages = limit.div_ceil(page) + 1;
    for step in steps {
        match step {
            Step::File { contents, .. } => pages += (contents.len() as u64).div_ceil(page),
            Step::Link { target, .. } => pages += target.count_bytes() as u64 / 127,
            _ => {}
        }
    }
    let bytes = pages * page;
    // Empty files take no space, but each takes about a kilobyte of the kernel's memory.
    (bytes, bytes / 4096 + 4096 + steps.len() as u64)
}

pub(crate) fn enforcer(limit: Limit, spec: &Spec, host: &Host) -> Enforcer {
    match (limit, &spec.namespaces) {
        (Limit::Memory | Limit::Processes, _) if spec.cgroup.is_some() => Enforcer::Cgroup,
        (Limit::Processes, Some(it)) if it.process_ids.is_some() => Enforcer::PidMax,
        (Limit::Processes, Some(_)) if !host.is_root => Enforcer::Rlimit,
        (Limit::ScratchSize, Some(_)) => Enforcer::Tmpfs,
        _ => Enforcer::portable(limit),
    }
}
