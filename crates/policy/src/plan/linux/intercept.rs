//! Which calls go to the supervisor, because the kernel's walls cannot decide them on this host.

use super::host::{ABI_SCOPES, ABI_TRUNCATE, ABI_UNIX_PATHS, Host};
use super::landlock;
use crate::plan::Setup;
use crate::policy::{Access, Policy};
use crate::profile::Guarantee;

bitflags::bitflags! {
    /// What the supervisor does for a sandbox, beyond watching it run.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Intercept: u32 {
        /// See each `connect`, to list refusals and to carry allowed connections out.
        const CONNECT = 1;
        /// Judge and make unix connections, where Landlock cannot.
        const UNIX = 1 << 1;
        /// Judge and make IP connections, where there is no network namespace.
        const IP = 1 << 2;
        /// Make the writes that the policy allows but the kernel's walls cannot express.
        const WRITES = 1 << 3;
        /// Judge and make changes of mode, owner, times and xattrs.
        const METADATA = 1 << 4;
        /// Judge calls that name another process, where there is no PID namespace.
        const PROCESSES = 1 << 5;
        /// Judge signals too, where Landlock cannot.
        const SIGNALS = 1 << 6;
        /// Keep the dynamic loader from being run as a program.
        const LOADER = 1 << 7;
        /// Rename directories in a layer, which overlayfs does not.
        const RENAMES = 1 << 8;
        /// See every use of a path and every refused call.
        const EXPLAIN = 1 << 9;
        /// Give stand-ins for masked files, where there are no mounts.
        const MASKS = 1 << 10;
        /// Judge and make every open for reading, where Landlock cannot hide a file.
        const READS = 1 << 11;
        /// Make git's changes of mode and times in the git directory.
        const COMMITS = 1 << 12;
        /// Show git its private files, where there are no mounts.
        const PRIVATE = 1 << 13;
        /// Open what the sandbox has of its own, where there are no mounts: its part of `/proc`, and
        /// the files that have other contents for it.
        const OWN_FILES = 1 << 14;
        /// Let a process stop its parent's threads and read their registers, as LeakSanitizer does.
        const LEAK_CHECKS = 1 << 15;
        /// Give files a group that the namespace cannot name.
        const GROUPS = 1 << 16;
        /// Let root give the set-group-id bit to directories alone.
        const SET_GID = 1 << 17;
        /// Lead paths in `/tmp` to the run's own directory, where there are no mounts.
        const TMP = 1 << 18;
        /// Judge and make every open of a directory, where Landlock cannot hide one.
        const LISTINGS = 1 << 19;
        /// Judge what each exec loads, where Landlock cannot hide a program.
        const HIDDEN_PROGRAMS = 1 << 20;
    }
}

/// Whether some destination outside the sandbox can be reached.
pub(super) fn has_gateway(policy: &Policy, setup: &Setup) -> bool {
    policy.network.leads_out() || setup.can_approve
}

pub(super) fn choose(policy: &Policy, setup: &Setup, host: &Host) -> Intercept {
    let keeps = |guarantee| !policy.waives(guarantee);
    let abi = host.landlock;
    let no_namespaces = !host.has_namespaces();
    let mut chosen = Intercept::empty();

    let sees_connections = has_gateway(policy, setup) || !host.no_listener;
    chosen.set(
        Intercept::CONNECT,
        keeps(Guarantee::Network) && sees_connections || setup.explain || policy.git.signs,
    );
    let makes_connections = no_namespaces && keeps(Guarantee::Network);
    chosen.set(Intercept::IP, makes_connections);
    // Landlock cannot judge a connection that the supervisor makes.
    let landlock_judges_sockets = abi >= ABI_UNIX_PATHS && !makes_connections;
    chosen.set(Intercept::UNIX, keeps(Guarantee::Sockets) && !landlock_judges_sockets);

    let does_without_writes =
        host.no_listener && policy.waives(Guarantee::Metadata) && abi >= ABI_TRUNCATE;
    let writes_beside_protected = no_namespaces && abi > 0 && !does_without_writes;
    chosen.set(Intercept::WRITES, writes_beside_protected || policy.commits() && !policy.is_staged);
    chosen.set(Intercept::COMMITS, !policy.git.homes.is_empty());
    chosen.set(Intercept::PRIVATE, no_namespaces && !policy.git.homes.is_empty());

    if no_namespaces && abi > 0 && !host.no_listener {
        chosen.set(
            Intercept::MASKS,
            policy.files.with(Access::Mask).any(|it| !policy.is_copied_into_home(it)),
        );
        chosen.set(Intercept::OWN_FILES, true);
        chosen.set(Intercept::TMP, policy.files.with(Access::Scratch).next().is_some());
        chosen.set(Intercept::LISTINGS, landlock::closes_a_listing(policy));
        for (path, rule) in landlock::inexpressible(policy) {
            chosen |= Intercept::READS;
            if rule.is_directory() {
                chosen |= Intercept::LISTINGS;
            }
            if landlock::may_hold_a_program(path) {
                chosen |= Intercept::HIDDEN_PROGRAMS;
            }
        }
    }

    // A script can name `/proc/self/exe`, which is this program on the host's writable mount.
    let lists_own_program = match (&policy.exec.allow, &policy.own_program) {
        (Some(listed), Some(own)) => listed.contains_key(own),
        _ => false,
    };
    let reaches_hosts_mounts =
        no_namespaces || abi == 0 || lists_own_program || !setup.guarded_streams.is_empty();
    chosen.set(Intercept::METADATA, keeps(Guarantee::Metadata) && reaches_hosts_mounts);

    let sees_hosts_processes = no_namespaces && keeps(Guarantee::Processes);
    chosen.set(Intercept::PROCESSES, sees_hosts_processes);
    chosen.set(Intercept::SIGNALS, sees_hosts_processes && abi < ABI_SCOPES);

    chosen.set(Intercept::LOADER, policy.exec.allow.is_some() && keeps(Guarantee::Files));
    chosen.set(Intercept::RENAMES, !setup.overlays.is_empty() && !host.no_listener);
    let lists_ptrace =
        policy.syscalls.allow.iter().chain(&policy.syscalls.deny).any(|it| it.0 == "ptrace");
    let has_listener = !host.no_listener && !chosen.is_empty();
    chosen.set(Intercept::LEAK_CHECKS, has_listener && keeps(Guarantee::Syscalls) && !lists_ptrace);
    chosen.set(Intercept::GROUPS, !host.no_listener && !no_namespaces && host.has_other_groups);
    chosen.set(Intercept::SET_GID, host.is_root && keeps(Guarantee::Syscalls) && !host.no_listener);
    chosen.set(Intercept::EXPLAIN, setup.explain);
    chosen
}
