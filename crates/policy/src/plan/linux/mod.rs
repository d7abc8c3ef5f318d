//! Choosing, for each guarantee, the mechanism that keeps it on this kernel.

pub mod cgroup;
mod etc;
mod host;
mod intercept;
mod landlock;
mod limits;
mod root;
mod seccomp;
#[cfg(test)]
mod snapshots;
mod support;

pub use etc::EtcCopy;
pub use host::{ABI_TRUNCATE, ENABLE_LANDLOCK, GET_A_LISTENER, Host, OVERFLOW_GID};
pub use intercept::Intercept;
pub use root::PINNED_SCRIPTS;
pub use seccomp::{IS_INSIDE, check_syscall_names};

use super::home::{HomePlan, OWN_TMP};
use super::{BUNDLE, Enforcer, Setup};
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
    /// What the supervisor must have on the host before the sandbox can use it.
    pub etc: Option<EtcCopy>,
    pub home: Option<HomePlan>,
    /// Each scratch path, and where its files are in the sandbox's tmpfs.
    pub scratch: Vec<(PathBuf, PathBuf)>,
    /// Files of the host that the supervisor shows with other contents, where there are no mounts.
    pub replaced_files: Vec<(PathBuf, Vec<u8>)>,
    /// Where the run has its trust files, if it has an inspector.
    pub trust_directory: Option<PathBuf>,
    /// The host's directory that those are mounted from. It is needed only until they are.
    pub trust_source: Option<PathBuf>,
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
        let is_inspected = !setup.trust_files.is_empty();
        let mut namespaces = None;
        let mut scratch_directory = None;
        let (mut etc, mut home, mut scratch) = (None, None, Vec::new());
        let mut trust_source = None;
        if host.has_namespaces() {
            trust_source = is_inspected.then(new_temporary_path).transpose()?;
            let root;
            root::Root { steps: root, etc, home, scratch } =
                root::plan(policy, setup, host, trust_source.as_deref());
            let (tmpfs_bytes, tmpfs_inodes) = limits::tmpfs_capacity(policy, &root);
            let network = match (policy.waives(Guarantee::Network), has_gateway) {
                (true, _) => Network::Host,
                (false, false) => Network::Private,
                (false, true) => Network::PrivateWithAddress,
            };
            let process_ids = limits.process_ids;
            namespaces = Some(Namespaces { root, tmpfs_bytes, tmpfs_inodes, network, process_ids });
        } else if policy.files.with(Access::Scratch).next().is_some() || is_inspected {
            home = HomePlan::of_links(policy, scratch_directory.insert(new_temporary_path()?));
        }
        let mut replaced_files = Vec::new();
        if !host.has_namespaces() {
            replaced_files =
                policy.replaced_files(home.as_ref().map_or(&policy.caller.home, |it| &it.dir));
        }
        let trust_directory = match &scratch_directory {
            Some(scratch) => scratch.join("trust"),
            None => root::TRUST_FILES.into(),
        };
        if is_inspected && !host.has_namespaces() {
            let bundle = setup.trust_files.iter().find(|(name, _)| *name == BUNDLE);
            replaced_files.extend(setup.system_bundle.clone().zip(bundle.map(|it| it.1.clone())));
        }
        if intercept.contains(Intercept::IP) && intercept::has_gateway(policy, setup) {
            replaced_files.extend(resolver_settings());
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
        Ok(Self {
            host: host.clone(),
            spec,
            intercept,
            has_gateway,
            etc,
            home,
            scratch,
            replaced_files,
            trust_directory: is_inspected.then_some(trust_directory),
            trust_source,
        })
    }

    pub fn enforcer(&self, limit: Limit) -> Enforcer {
        limits::enforcer(limit, &self.spec, &self.host)
    }

    /// The host directory that stands in for scratch paths without namespaces.
    pub fn scratch_directory(&self) -> Option<&Path> {
        self.spec.scratch_directory.as_deref()
    }

    /// The directory that a sandbox with no mounts has for its home.
    pub fn moved_home(&self) -> Option<&Path> {
        self.home.as_ref().filter(|_| self.spec.namespaces.is_none()).map(|home| &*home.dir)
    }

    /// Where such a sandbox has `path`, if that is in its own `/tmp` or `/var/tmp`.
    pub fn in_own_tmp(&self, policy: &Policy, path: &Path) -> Option<PathBuf> {
        let (top, rest) = policy.in_private_tmp(path)?;
        let scratch = self.scratch_directory()?;
        let first = path.strip_prefix(top).ok()?.iter().next();
        let is_on_the_way = first.is_some_and(|name| scratch.starts_with(top.join(name)));
        let mut moved = scratch.join(OWN_TMP).into_os_string();
        moved.push(rest);
        (!is_on_the_way).then(|| moved.into())
    }

    /// Whether the host's real path `path` is in the scratch or the home of such a sandbox.
    pub fn is_own(&self, path: &Path) -> bool {
        self.scratch_directory()
            .into_iter()
            .chain(self.moved_home())
            .any(|dir| path.starts_with(dir))
    }
}

fn new_temporary_path() -> Result<PathBuf> {
    let parent = std::env::temp_dir().canonicalize().or_refuse(ErrorKind::Setup, "TMPDIR")?;
    Ok(parent.join(stockade_jail::unique_name()))
}

/// Without namespaces the gateway cannot be sent a datagram, so resolvers are told to use TCP.
fn resolver_settings() -> impl Iterator<Item = (PathBuf, Vec<u8>)> {
    let path = PathBuf::from("/etc/resolv.conf");
    let text = format!("nameserver {}\noptions use-vc\n", stockade_jail::GATEWAY);
    let real = path.canonicalize().ok().filter(|real| *real != path);
    real.into_iter().chain([path]).map(move |path| (path, text.clone().into()))
}
