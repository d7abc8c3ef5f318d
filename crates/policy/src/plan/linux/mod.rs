//! Choosing, for each guarantee, the mechanism that keeps it on this kernel.

mod cgroup;
mod host;
mod intercept;
mod landlock;
mod limits;
mod root;
mod seccomp;
#[cfg(test)]
mod snapshots;
mod support;

pub use host::{ABI_TRUNCATE, ENABLE_LANDLOCK, Host};
pub use intercept::Intercept;
pub use root::PINNED_SCRIPTS;
pub use seccomp::check_syscall_names;

use super::{Enforcer, Setup};
use crate::error::{Context, ErrorKind, Result};
use crate::policy::{Access, Policy};
use crate::profile::{Guarantee, Limit};
use std::path::{Path, PathBuf};
use stockade_jail::Spec;
use stockade_jail::seccomp::Rule;
use stockade_jail::spec::{Namespaces, Network};

/// How one policy is enforced on one host.
#[derive(Debug, PartialEq)]
pub struct Plan {
    pub host: Host,
    /// The kernel's part.
    pub spec: Spec,
    /// The supervisor's part.
    pub intercept: Intercept,
    /// Some destination outside can be reached.
    pub has_gateway: bool,
}

impl Plan {
    /// `notify_rules` gives the seccomp rules that the supervisor's part needs.
    pub fn new(
        policy: &Policy,
        setup: &Setup,
        host: &Host,
        notify_rules: fn(Intercept) -> Vec<Rule>,
    ) -> Result<Self> {
        let intercept = intercept::choose(policy, setup, host);
        support::check(policy, setup, host, intercept)?;
        let has_gateway = intercept::has_gateway(policy, setup);
        let limits = limits::plan(policy, host);
        let mut namespaces = None;
        let mut scratch_directory = None;
        if host.has_namespaces() {
            let root = root::steps(policy, setup, host.is_root);
            let (tmpfs_bytes, tmpfs_inodes) = limits::tmpfs_capacity(policy, &root);
            let network = match (policy.waives(Guarantee::Network), has_gateway) {
                (true, _) => Network::Host,
                (false, false) => Network::Private,
                (false, true) => Network::PrivateWithAddress,
            };
            let process_ids = limits.process_ids;
            namespaces = Some(Namespaces { root, tmpfs_bytes, tmpfs_inodes, network, process_ids });
        } else if policy.files.with(Access::Scratch).next().is_some() {
            scratch_directory = Some(new_temporary_path()?);
        }
        let spec = Spec {
            namespaces,
            landlock: landlock::plan(policy, host, scratch_directory.as_deref()),
            seccomp: seccomp::plan(policy, setup, host, notify_rules(intercept))?,
            rlimits: limits.rlimits,
            measures_memory: policy.limit(Limit::Memory).is_some() && limits.cgroup.is_none(),
            cgroup: limits.cgroup,
            scratch_directory,
            has_terminal: setup.has_terminal,
            is_for_one_command: !setup.is_for_session,
        };
        Ok(Self { host: host.clone(), spec, intercept, has_gateway })
    }

    pub fn enforcer(&self, limit: Limit) -> Enforcer {
        limits::enforcer(limit, &self.spec, &self.host)
    }

    /// The host directory that stands in for scratch paths without namespaces.
    pub fn scratch_directory(&self) -> Option<&Path> {
        self.spec.scratch_directory.as_deref()
    }
}

fn new_temporary_path() -> Result<PathBuf> {
    let parent = std::env::temp_dir().canonicalize().or_refuse(ErrorKind::Setup, "TMPDIR")?;
    Ok(parent.join(stockade_jail::unique_name()))
}
