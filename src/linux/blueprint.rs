//! Everything that init will need, made ready for it, because it cannot allocate.

use super::cgroup::Cgroup;
use super::foundation::Ground;
use super::landlock::Ruleset;
use super::protocol::{Walls, list};
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::plan::linux::{Host, Plan, tmpfs_size};
use crate::job::Job;
use stockade_jail::Stream;
use stockade_policy::plan::{Setup, bpf, c_path};
use stockade_policy::{Access, Policy};
use stockade_policy::profile::Limit;
use stockade_policy::plan::Enforcer;
use rustix::process::{Resource, Rlimit};
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The lowest process id that is used again, and the highest `pid_max`.
const FIRST_PID: u64 = 300;
const MOST_PIDS: u64 = 4 << 20;

#[derive(Debug)]
pub struct Blueprint {
    pub host: Host,
    pub plan: Plan,
    pub ground: Ground,
    pub ruleset: Option<Ruleset>,
    /// The encoded [`Walls`].
    pub walls: Vec<u8>,
    has_pid_max: bool,
}

fn unique_name() -> String {
    format!("stockade-{:016x}", RandomState::new().hash_one(std::process::id()))
}

impl Blueprint {
    pub fn new(
        policy: &Policy,
        setup: &Setup,
        host: &Host,
        may_use_cgroup: bool,
        first: Option<&Job>,
    ) -> Result<Self> {
        let mut scratch = None;
        if !host.has_namespaces() && policy.files.with(Access::Scratch).next().is_some() {
            let base = std::env::temp_dir().canonicalize().or_refuse(ErrorKind::Setup, "TMPDIR")?;
            scratch = Some(base.join(unique_name()));
        }
        let entries = |dir: &Path| dir.read_dir()?.map(|entry| Ok(entry?.path())).collect();
        let plan = Plan::new(policy, setup, host, scratch.as_deref(), &entries)?;
        let ruleset = plan
            .landlock
            .map(Ruleset::new)
            .transpose()
            .or_refuse(ErrorKind::Setup, "Landlock")?
            .flatten();
        if plan.landlock.is_some() && ruleset.is_none() {
            return Err(ErrorKind::Setup.because("Landlock: the kernel made no ruleset"));
        }
        for stream in first.iter().flat_map(|job| &job.streams).filter_map(Stream::descriptor) {
            ruleset
                .iter()
                .try_for_each(|it| it.allow_stream(stream))
                .or_refuse(ErrorKind::Setup, "Landlock")?;
        }
        let (memory, processes) = (policy.limit(Limit::Memory), policy.limit(Limit::Processes));
        // The kernel allows one process more than the limit: that one shows that it was passed.
        let most = processes.map(|limit| (limit + 1).min(MOST_PIDS - FIRST_PID - 1));
        let is_capped = if host.is_root { host.has_own_pid_max() } else { host.has_namespaces() };
        let wants_cgroup =
            may_use_cgroup && (memory.is_some() || processes.is_some() && !is_capped);
        let cgroup = wants_cgroup
            .then(|| Cgroup::plan(&unique_name(), memory, most.map(|it| it + 1)))
            .flatten();
        let steps = plan.root.as_deref().unwrap_or_default();
        let size = tmpfs_size(policy, steps);
        // Empty files take no space, but each takes about a kilobyte of the kernel's memory.
        let files = if size == 0 { 0 } else { size / 4096 + 4096 + steps.len() as u64 };
        let pid_max =
            most.filter(|_| host.is_root && is_capped).map(|most| (FIRST_PID + most).to_string());
        let rlimits = rlimits(policy, host, most).into_iter();
        let rlimits =
            rlimits.map(|(resource, it)| (resource as u32, it.maximum.unwrap_or(u64::MAX)));
        let command_filter = plan.command_program.as_deref().map(bpf::bytes);
        let walls = Walls {
            steps: &list(steps),
            capacity: [size, files].map(|number| c_path(number.to_string())),
            pid_max: pid_max.as_deref(),
            has_gateway: plan.has_gateway,
            has_terminal: setup.terminal.is_some(),
            measures_memory: memory.is_some() && cgroup.is_none(),
            landlock: ruleset.as_ref().map(|ruleset| ruleset.handled),
            grants: &list(&plan.grants),
            filter: &bpf::bytes(&plan.program),
            traps_killably: plan.traps.any().then_some(host.release >= (5, 19)),
            command_filter: command_filter.as_deref(),
            rlimits: &list(rlimits),
            is_for_one_command: !setup.is_for_session,
        };
        let ground = Ground {
            has_namespaces: host.has_namespaces(),
            has_own_network: plan.has_own_network,
            scratch: scratch.map(|path| (*c_path(path)).into()),
            cgroup,
            ..Ground::usual()
        };
        let (walls, has_pid_max) = (list([walls]), pid_max.is_some());
        Ok(Self { host: host.clone(), plan, ground, ruleset, walls, has_pid_max })
    }

    pub fn scratch_directory(&self) -> Option<&Path> {
        self.ground.scratch.as_ref().map(|path| Path::new(OsStr::from_bytes(path.as_bytes())))
    }

    pub fn enforcer(&self, limit: Limit) -> Enforcer {
        match limit {
            Limit::Timeout | Limit::Output | Limit::Connections => Enforcer::Supervisor,
            Limit::FileSize | Limit::OpenFiles => Enforcer::Rlimit,
            Limit::Memory | Limit::Processes if self.ground.cgroup.is_some() => Enforcer::Cgroup,
            Limit::Processes if self.has_pid_max => Enforcer::PidMax,
            Limit::Processes if self.host.has_namespaces() && !self.host.is_root => {
                Enforcer::Rlimit
            }
            Limit::ScratchSize if self.host.has_namespaces() => Enforcer::Tmpfs,
            Limit::Memory | Limit::Processes | Limit::ScratchSize | Limit::Cpu => {
                Enforcer::Sampling
            }
        }
    }
}

fn rlimits(policy: &Policy, host: &Host, most_processes: Option<u64>) -> Vec<(Resource, Rlimit)> {
    // Init counts too. Outside a user namespace so does all else that the user runs, of which the
    // machine's total is the cheap upper bound.
    let others =
        if host.has_namespaces() { 1 } else { 2 * u64::from(rustix::system::sysinfo().procs) };
    // One byte is too small for a core file, and is the value that keeps a core from being piped
    // to the host's crash handler.
    stockade_policy::plan::rlimits(policy, 1, most_processes.map(|most| most + others))
}
