//! Choosing, for each guarantee, the mechanism that keeps it on this kernel.

use super::filter::{Arch, Filter};
use super::rights::{self, Grant, List};
use super::step::Step;
use super::traps::{
    ATTRIBUTES_BY_PATH, HIDING_FROM_METERS, HUGE_PAGES, SET_UID_FILES, TRUNCATING_READS, Traps,
};
use super::{Setup, bpf, cannot_keep, root};
use crate::error::{ErrorKind, Result};
use crate::policy::Policy;
use crate::profile::{Guarantee, Limit};
use crate::text::quoted;
use libc::sock_filter;
use std::path::Path;

pub const ENABLE_NAMESPACES: &str = "allow user namespaces (`stockade doctor` says how)";
pub const ENABLE_LANDLOCK: &str =
    "use Linux 5.19 or later with landlock in the lsm= boot parameter";

/// The Landlock ABI that first had each feature.
pub const ABI_TRUNCATE: u8 = 3;
const ABI_SCOPES: u8 = 6;
const ABI_UNIX_PATHS: u8 = 9;

/// What this host offers.
#[derive(Debug, Clone, Default)]
pub struct Host {
    /// Why namespaces cannot be used, once that has been found out.
    pub no_namespaces: Option<String>,
    /// Zero for none, and for ABI 1, which would forbid every rename across directories.
    pub landlock: u8,
    /// A container's manager already holds the one seccomp listener that a process can have.
    pub no_listener: bool,
    pub release: (u32, u32),
    pub is_root: bool,
}

impl Host {
    pub fn has_namespaces(&self) -> bool {
        self.no_namespaces.is_none()
    }

    /// Before Linux 6.14, `pid_max` is the whole machine's.
    pub fn has_own_pid_max(&self) -> bool {
        self.has_namespaces() && self.release >= (6, 14)
    }
}

/// What Landlock is to enforce.
#[derive(Debug, Clone, Copy)]
pub struct Landlock {
    pub abi: u8,
    pub unix_paths: bool,
    pub abstract_sockets: bool,
    pub signals: bool,
}

#[derive(Debug)]
pub struct Plan {
    /// Absent without namespaces.
    pub root: Option<Vec<Step<'static>>>,
    pub has_own_network: bool,
    /// Some destination outside can be reached, so resolvers must see an address besides 127.0.0.1.
    pub has_gateway: bool,
    pub landlock: Option<Landlock>,
    /// Rules besides those that come with the mounts.
    pub grants: Vec<Grant<'static>>,
    pub traps: Traps,
    pub filter: Filter,
    pub program: Vec<sock_filter>,
    pub command_program: Option<Vec<sock_filter>>,
}

impl Plan {
    /// `scratch` is the host directory that stands in for scratch paths without namespaces.
    pub fn new(
        policy: &Policy,
        setup: &Setup,
        host: &Host,
        scratch: Option<&Path>,
        list: List,
    ) -> Result<Self> {
        let keeps = |guarantee| !policy.waives(guarantee);
        let (abi, bare) = (host.landlock, !host.has_namespaces());
        let network = &policy.network;
        let has_gateway =
            !(network.allow.is_empty() && network.host_ports.is_empty()) || setup.can_approve;
        // A script can name `/proc/self/exe`, which is this program on the host's writable mount.
        let lists_own_program = policy.exec.allow.as_ref().zip(policy.own_program.as_ref());
        let shows_own_program =
            abi == 0 || lists_own_program.is_some_and(|(listed, own)| listed.contains_key(own));
        let has_unmounted_files = bare || shows_own_program || !setup.guarded_streams.is_empty();
        let traps = Traps {
            connect: keeps(Guarantee::Network) && (has_gateway || !host.no_listener)
                || setup.explain,
            // Without namespaces the supervisor makes every connection, which Landlock cannot judge.
            unix: keeps(Guarantee::Sockets)
                && (abi < ABI_UNIX_PATHS || bare && keeps(Guarantee::Network)),
            ip: bare && keeps(Guarantee::Network),
            writes: bare
                && abi > 0
                && !(host.no_listener && policy.waives(Guarantee::Metadata) && abi >= ABI_TRUNCATE)
                || policy.commits() && !policy.is_staged,
            metadata: keeps(Guarantee::Metadata) && has_unmounted_files,
            processes: bare && keeps(Guarantee::Processes),
            signals: bare && keeps(Guarantee::Processes) && abi < ABI_SCOPES,
            loader: policy.exec.allow.is_some() && keeps(Guarantee::Files),
            renames: !setup.layers.is_empty() && !host.no_listener,
            explain: setup.explain,
        };
        check(policy, setup, host, traps)?;

        let hides_by_landlock = bare && keeps(Guarantee::Files);
        let has_limit = |limit| policy.limit(limit).is_some();
        let is_metered = has_limit(Limit::Memory)
            || has_limit(Limit::Cpu)
            || bare && has_limit(Limit::ScratchSize);
        let side_doors = [
            (hides_by_landlock && abi < ABI_TRUNCATE, TRUNCATING_READS),
            (hides_by_landlock, ATTRIBUTES_BY_PATH),
            (host.is_root && keeps(Guarantee::Syscalls), SET_UID_FILES),
            (is_metered, HIDING_FROM_METERS),
            (has_limit(Limit::Memory), HUGE_PAGES),
        ];
        let guards =
            traps.clauses().chain(side_doors.into_iter().filter(|it| it.0).flat_map(|it| it.1));
        let (filter, for_command) =
            Filter::new(Arch::NATIVE, &policy.syscalls, keeps(Guarantee::Syscalls), guards)?;
        let grants = if bare {
            rights::without_mounts(policy, scratch, list)
        } else {
            rights::behind_mounts(policy)
        };
        Ok(Self {
            root: (!bare).then(|| root::steps(policy, setup, host.is_root)),
            has_own_network: !bare && keeps(Guarantee::Network),
            has_gateway,
            landlock: (abi > 0).then(|| Landlock {
                abi,
                unix_paths: abi >= ABI_UNIX_PATHS && keeps(Guarantee::Sockets),
                abstract_sockets: abi >= ABI_SCOPES && keeps(Guarantee::Sockets),
                signals: abi >= ABI_SCOPES && keeps(Guarantee::Processes),
            }),
            grants,
            traps,
            program: bpf::compile(&filter, setup.explain),
            command_program: for_command.map(|filter| bpf::compile(&filter, false)),
            filter,
        })
    }
}

/// Refuses a policy that needs more than `host` has.
fn check(policy: &Policy, setup: &Setup, host: &Host, traps: Traps) -> Result<()> {
    let require = |guarantee, holds: bool, cause: &dyn std::fmt::Display, cure: &str| match holds
        || policy.waives(guarantee)
    {
        true => Ok(()),
        false => Err(cannot_keep(guarantee, cause, cure)),
    };
    let has_landlock = host.landlock > 0;
    if let Some(why) = &host.no_namespaces {
        if !setup.layers.is_empty() {
            let cause =
                format!("staging writes needs namespaces ({why}). To cure it, {ENABLE_NAMESPACES}");
            return Err(ErrorKind::Unsupported.because(cause));
        }
        let neither = format!("it has no Landlock, and no namespaces ({why})");
        for guarantee in [Guarantee::Files, Guarantee::Protect, Guarantee::Processes] {
            require(guarantee, has_landlock, &neither, ENABLE_NAMESPACES)?;
        }
        if let Some((path, rule)) = rights::inexpressible(policy) {
            let cause = format!(
                "without namespaces ({why}), {} ({}) cannot be hidden inside a writable grant",
                quoted(path),
                rule.origin
            );
            let cure = format!(
                "move it out of the grant, grant it by its own path, or {ENABLE_NAMESPACES}"
            );
            require(Guarantee::Protect, false, &cause, &cure)?;
        }
    }
    require(
        Guarantee::Files,
        has_landlock || policy.exec.allow.is_none(),
        &"exec.allow needs Landlock",
        ENABLE_LANDLOCK,
    )?;
    let cause =
        "without Landlock, a device given as a standard stream could be opened again for writing";
    require(
        Guarantee::Files,
        has_landlock || setup.guarded_streams.is_empty(),
        &cause,
        "use a pipe",
    )?;
    if setup.layers.values().any(|layer| layer.directory.is_none()) && host.release < (6, 6) {
        return Err(ErrorKind::Unsupported
            .because("discard_writes needs Linux 6.6; use --stage DIR instead"));
    }
    if host.no_listener {
        let cause = "it needs a seccomp listener, and an outer sandbox holds the only one";
        for (guarantee, needed) in [
            (Guarantee::Network, traps.ip || traps.connect && !traps.explain),
            (Guarantee::Sockets, traps.unix),
            (Guarantee::Metadata, traps.metadata),
            (Guarantee::Processes, traps.processes),
            (Guarantee::Files, traps.loader || traps.writes),
        ] {
            require(guarantee, !needed, &cause, "run stockade outside that sandbox")?;
        }
        if traps.any() {
            return Err(
                ErrorKind::Unsupported.because(format!("this run cannot be watched: {cause}"))
            );
        }
    }
    Ok(())
}

/// The size of the tmpfs that holds scratch, in bytes: the limit, and room for the root itself.
pub fn tmpfs_size(policy: &Policy, steps: &[Step]) -> u64 {
    let page = rustix::param::page_size() as u64;
    let pages = steps.iter().map(|step| match step {
        Step::File { contents, .. } => (contents.len() as u64).div_ceil(page),
        Step::Link { target, .. } => target.count_bytes() as u64 / 127,
        _ => 0,
    });
    // One page more, so that a full filesystem means that the limit was passed.
    policy
        .limit(Limit::ScratchSize)
        .map_or(0, |limit| (limit.div_ceil(page) + pages.sum::<u64>() + 1) * page)
}
