//! Layers and facts about the host become one [`Policy`]. Enforcement, `check`, `why` and
//! `--explain` all read from it.

pub(crate) mod cache;
mod ceiling;
mod describe;
pub(crate) mod digest;
mod env;
pub(crate) mod exec;
mod files;
pub(crate) mod git;
pub(crate) mod globs;
mod grants;
mod homes;
mod judge;
pub(crate) mod links;
mod network;
mod path_map;
pub(crate) mod paths;
pub(crate) mod patterns;
mod program;
mod question;
mod witness;

pub use describe::Line;
pub(crate) use env::Environment;
pub(crate) use files::{Access, Files, Rule};
pub(crate) use judge::{GENERATED_FILES, MACHINE_FACTS, is_often_probed};
pub use judge::{Operation, Verdict};
pub(crate) use network::Network;
pub(crate) use path_map::PathMap;
pub(crate) use program::Program;
pub(crate) use question::Question;
pub(crate) use witness::{Evidence, Lack, SETTLING};

use crate::error::{Context, ErrorKind, Result};
use crate::profile::{self, Digest, GitAccess, Guarantee, Layer, Limit, Origin, Reference};
use crate::text::quoted;
use grants::Grants;
use homes::Homes;
use links::{Suspicion, WritableTrees};
use paths::{Kind, Resolver};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The origin of the rules that keep a run from changing profiles, records and stockade itself.
pub(crate) const OWN_FILES: &str = "stockade's own files";

/// Where stockade keeps the user's profiles, and its cache.
fn own_directories() -> [PathBuf; 2] {
    [profile::config_dir(), cache::directory()]
}

pub(crate) type Variables = BTreeMap<OsString, OsString>;

/// Facts about the process that asks for a sandbox.
#[derive(Debug, PartialEq)]
pub(crate) struct Caller {
    /// Empty if it has been deleted.
    pub cwd: PathBuf,
    pub home: PathBuf,
    home_links: Vec<(PathBuf, PathBuf)>,
    homes: Homes,
    /// The real home, when `home` is a decoy. Toolchains are found in both.
    real_home: Option<PathBuf>,
    pub env: Arc<Variables>,
    memory: u64,
}

impl Caller {
    /// The calling process, on a host with `memory` bytes. Its variables are read unless given.
    pub fn current(memory: u64, env: Option<Arc<Variables>>) -> Result<Self> {
        let home = crate::accounts::home_dir();
        if !home.is_absolute() {
            return Err(ErrorKind::Policy.because("HOME is not an absolute path"));
        }
        let found = Resolver::default().resolve(&home);
        let (home, home_links) =
            found.map_or((home, Vec::new()), |found| (found.path, found.links));
        let cwd = std::env::current_dir().unwrap_or_default();
        Ok(Self {
            cwd,
            homes: Homes::of_host(&home),
            home,
            home_links,
            real_home: None,
            env: env.unwrap_or_else(|| Arc::new(std::env::vars_os().collect())),
            memory,
        })
    }

    /// The same caller with another home and working directory, both real paths.
    pub fn moved_to(mut self, home: &Path, cwd: &Path) -> Self {
        Arc::make_mut(&mut self.env).insert("HOME".into(), home.into());
        self.homes.add(home);
        Self {
            cwd: cwd.into(),
            home: home.into(),
            home_links: Vec::new(),
            real_home: Some(self.home),
            ..self
        }
    }

    /// False for `/`, anyone's home directory and its ancestors.
    pub fn can_be_workspace(&self, dir: &Path) -> bool {
        !self.homes.holds_one(dir)
    }

    /// A profile's `path` as a directory to start from, and the rest.
    fn split<'a>(&'a self, path: &'a Path, cwd: &'a Path) -> (&'a Path, &'a Path) {
        let in_home = path
            .as_os_str()
            .as_encoded_bytes()
            .starts_with(b"~")
            .then(|| path.strip_prefix("~").ok());
        in_home.flatten().map_or((cwd, path), |rest| (&self.home, rest))
    }

    fn absolute(&self, path: &Path, cwd: &Path) -> PathBuf {
        let (base, rest) = self.split(path, cwd);
        base.join(rest)
    }

    fn working_directory(&self, wanted: Option<&Path>) -> Result<PathBuf> {
        let path = self.absolute(wanted.unwrap_or(Path::new(".")), &self.cwd);
        if !path.is_absolute() {
            return Err(ErrorKind::Policy.because("the current directory has been deleted"));
        }
        let cannot = format!("cannot work in {}", quoted(wanted.unwrap_or(&self.cwd)));
        let found = Resolver::default().resolve(&path).or_refuse(ErrorKind::Policy, &cannot)?;
        let cause = match WritableTrees::new(self).planted_link(&found, Suspicion::Checkouts) {
            Some(link) if found.node.is_some() => format!("it {}", links::explain(link, &found)),
            _ if found.node.is_some_and(|node| node.kind == Kind::Directory) => {
                return Ok(found.path);
            }
            _ => "there is no such directory".into(),
        };
        Err(ErrorKind::Policy.because(format!("{cannot}: {cause}")))
    }
}

/// Everything that a policy is resolved from.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Request {
    pub profiles: Vec<Reference>,
    pub cwd: Option<PathBuf>,
    pub ceiling: Vec<Reference>,
    /// The command's program, and the digest that it must have.
    pub pin: Option<(OsString, Digest)>,
    /// stockade's own files, how far they are kept from the run, and what to call them.
    pub reserved: Vec<(PathBuf, Access, &'static str)>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Syscalls {
    pub allow: Vec<(String, Origin)>,
    pub deny: Vec<(String, Origin)>,
}

/// What a command may do on this host, with every path real and every rule's origin known.
#[derive(Debug, Clone)]
pub struct Policy {
    pub(crate) caller: Arc<Caller>,
    pub(crate) cwd: PathBuf,
    /// The supervisor's.
    pub(crate) own_program: Option<PathBuf>,
    pub(crate) files: Files,
    pub(crate) git: git::Git,
    pub(crate) exec: exec::Exec,
    pub(crate) env: Environment,
    pub(crate) network: Network,
    pub(crate) limits: BTreeMap<Limit, (u64, Origin)>,
    pub(crate) syscalls: Syscalls,
    pub(crate) waived: BTreeMap<Guarantee, Origin>,
    pub(crate) discards_writes: bool,
    /// Writes go to a layer, kept or discarded, and not to the host.
    pub(crate) is_staged: bool,
    has_mounts: bool,
    ceiling: Option<Arc<Policy>>,
}

impl Policy {
    pub(crate) fn resolve(request: &Request, caller: &Arc<Caller>) -> Result<Self> {
        Self::resolve_with(request, caller, profile::stack)
    }

    /// Like [`Self::resolve`], where `stack` gives the layers that profiles stand for.
    pub(crate) fn resolve_with(
        request: &Request,
        caller: &Arc<Caller>,
        stack: impl Fn(&[Reference]) -> Result<Vec<Arc<Layer>>>,
    ) -> Result<Self> {
        let (layers, mut ceiling) = (stack(&request.profiles)?, None);
        if !request.ceiling.is_empty() {
            // The ceiling's relative paths must not follow a working directory that is asked for.
            let fixed = Request { reserved: request.reserved.clone(), ..Request::default() };
            let bound = Self::resolve_layers(&stack(&request.ceiling)?, &fixed, caller)?;
            bound.check_working_directory()?;
            bound.admit_named_programs(&layers, request)?;
            ceiling = Some(bound);
        }
        let mut policy = Self::resolve_layers(&layers, request, caller)?;
        ceiling.iter().try_for_each(|ceiling| policy.hold_under(ceiling))?;
        policy.check_working_directory()?;
        Ok(Self { ceiling: ceiling.map(Arc::new), ..policy })
    }

    /// The default policy in `dir`, unless that cannot be a workspace, as /tmp cannot.
    pub(crate) fn of_workspace(dir: &Path, caller: &Arc<Caller>) -> Result<Option<Self>> {
        let request = Request { cwd: Some(dir.into()), ..Request::default() };
        let policy = Self::resolve_layers(&profile::stack(&[])?, &request, caller)?;
        Ok(policy.check_working_directory().is_ok().then_some(policy))
    }

    /// This policy with one more layer, which sets only limits and variables other than `PATH`.
    /// Those change nothing about files, so the host is not looked at again.
    pub(crate) fn topped_with(&self, layer: &Layer) -> Result<Self> {
        let mut policy = self.clone();
        policy.env.add_layer(layer, &self.caller)?;
        policy.add_settings(layer);
        if let Some(ceiling) = &self.ceiling {
            policy.hold_environment(ceiling)?;
            policy.hold_limits(ceiling)?;
        }
        Ok(policy)
    }

    fn resolve_layers(
        layers: &[Arc<Layer>],
        request: &Request,
        caller: &Arc<Caller>,
    ) -> Result<Self> {
        let cwd = caller.working_directory(request.cwd.as_deref())?;
        let env = Environment::resolve(layers, caller)?;
        let mut exec = exec::Exec::resolve(layers, caller, &cwd, &env)?;
        if let Some((name, digest)) = &request.pin {
            let path = exec::find(name, &cwd, &env)?;
            path.metadata().or_refuse(ErrorKind::NotFound, quoted(name))?;
            exec.pin(path, *digest, Origin::implied("--sha256"))?;
        }
        layers
            .iter()
            .flat_map(|it| &it.file)
            .for_each(|file| _ = witness::reading(&caller.cwd.join(file)));
        if !exec.named.is_empty() {
            witness::give_up();
        }
        let mut policy = Self {
            caller: caller.clone(),
            cwd,
            own_program: std::env::current_exe().ok(),
            files: Files::default(),
            git: git::Git::default(),
            exec,
            env,
            network: Network::resolve(layers),
            limits: BTreeMap::new(),
            syscalls: Syscalls::default(),
            waived: BTreeMap::new(),
            discards_writes: false,
            is_staged: false,
            has_mounts: true,
            ceiling: None,
        };
        layers.iter().for_each(|layer| policy.add_settings(layer));
        policy.resolve_files(layers, request)?;
        Ok(policy)
    }

    fn add_settings(&mut self, layer: &Layer) {
        let profile = &layer.profile;
        for (limit, value) in profile.limits.values(self.caller.memory) {
            self.limits.insert(limit, (value, layer.origin(limit.key(), 0, limit.spell(value))));
        }
        for (index, &guarantee) in profile.without.iter().enumerate() {
            self.waived.insert(guarantee, layer.origin("without", index, guarantee.name()));
        }
        if self.waives(Guarantee::Limits) {
            self.limits.clear();
        }
        let names = |key, names: &[String]| -> Vec<_> {
            let with_origin =
                |(index, name): (_, &String)| (name.clone(), layer.origin(key, index, name));
            names.iter().enumerate().map(with_origin).collect()
        };
        self.syscalls.allow.extend(names("syscalls.allow", &profile.syscalls.allow));
        self.syscalls.deny.extend(names("syscalls.deny", &profile.syscalls.deny));
        self.git.access = profile.git.access.unwrap_or(self.git.access);
        self.discards_writes = profile.filesystem.discard_writes.unwrap_or(self.discards_writes);
    }

    fn resolve_files(&mut self, layers: &[Arc<Layer>], request: &Request) -> Result<()> {
        let mut grants = Grants::new(&self.caller, &self.cwd);
        for layer in layers {
            grants.add_layer(layer)?;
        }
        self.git = git::Git::discover(self.git.access, &self.cwd, &self.caller.home, &mut grants)?;
        if let Some(origin) = self.waived.get(&Guarantee::Files) {
            grants.add(Path::new("/"), Access::Write, origin.clone(), false)?;
        }
        if self.waives(Guarantee::Network) {
            for file in GENERATED_FILES {
                grants.add(
                    Path::new(file),
                    Access::Read,
                    Origin::implied("the host's network"),
                    true,
                )?;
            }
        }
        if self.waives(Guarantee::Protect) {
            grants.drop_restrictions();
            self.git.access = self.git.access.min(GitAccess::Read);
        } else {
            grants.deny_other_homes_credentials(layers)?;
            let profiles = layers.iter().filter_map(|layer| layer.file.clone());
            for path in profiles.chain(self.own_program.clone()) {
                grants.reserve(&self.caller.cwd.join(path), Access::Protect, OWN_FILES)?;
            }
            for dir in own_directories() {
                grants.reserve(&dir, Access::Protect, OWN_FILES)?;
            }
            for path in &self.exec.named {
                grants.reserve(path, Access::Protect, "an allowed or pinned program")?;
            }
            for (path, access, reason) in &request.reserved {
                grants.reserve(&self.caller.cwd.join(path), *access, reason)?;
            }
        }
        self.files = grants.settle()?;
        Ok(())
    }

    fn check_working_directory(&self) -> Result<()> {
        let Some((at, rule)) = self.files.governing(&self.cwd) else { return Ok(()) };
        let by_default =
            at == self.cwd && rule.origin.is_built_in() && !self.waives(Guarantee::Files);
        let cause = match rule.access {
            Access::Deny => format!("it is denied by {}", rule.origin),
            Access::Scratch if by_default => "it is a scratch path, which starts empty".into(),
            access
                if access.is_readable()
                    && by_default
                    && (!self.caller.can_be_workspace(&self.cwd) || self.is_in_a_home()) =>
            {
                "that would open the whole home directory".into()
            }
            _ => return Ok(()),
        };
        Err(ErrorKind::Policy.because(format!(
            "{} cannot be the workspace: {cause}. Change to a project's directory or pass --cwd DIR",
            quoted(&self.cwd)
        )))
    }

    /// Whether the working directory is a home that no account names. If it is one, its
    /// credential stores have rules by now, so most directories need no closer look.
    fn is_in_a_home(&self) -> bool {
        self.files.below(&self.cwd).any(|(_, rule)| rule.origin.is_from("credentials"))
            && homes::looks_lived_in(&self.cwd, &mut Resolver::default())
    }

    /// Makes those of stockade's own files that a run could otherwise make first. Returns whether
    /// there were any: the policy must then be resolved again.
    pub(crate) fn make_own_files(&self) -> Result<bool> {
        let mut resolver = Resolver::default();
        for path in &self.files.unmade {
            let is_this = |dir: &PathBuf| resolver.resolve(dir).is_ok_and(|at| at.path == *path);
            let made = if own_directories().iter().any(is_this) {
                std::fs::create_dir_all(path)
            } else {
                std::fs::File::options().append(true).create(true).open(path).map(drop)
            };
            made.or_refuse(ErrorKind::Setup, format_args!("cannot make {}", quoted(path)))?;
        }
        Ok(!self.files.unmade.is_empty())
    }

    /// Whether there is a repository that the command may commit to.
    pub(crate) fn commits(&self) -> bool {
        self.git.access == GitAccess::Commit && !self.git.dirs.is_empty()
    }

    /// Readies the policy for a run whose writes go to a layer. Nothing in a layer reaches the host
    /// unless it is applied, and `apply` takes of a git directory only what a commit writes. So
    /// there git can be given the directory, less its config, hooks and reftable.
    pub(crate) fn stage(&mut self) {
        self.is_staged = true;
        for dir in self.git.dirs.iter().rev().filter(|_| self.git.access == GitAccess::Commit) {
            let Some(rule) = self.files.governing(&dir.path).map(|(_, rule)| rule.clone()) else {
                continue;
            };
            for (name, access) in [
                ("", Access::Write),
                ("config", Access::Protect),
                ("hooks", Access::Protect),
                ("reftable", Access::Protect),
            ] {
                let path: PathBuf = dir.path.join(name).components().collect();
                let meta = path
                    .symlink_metadata()
                    .ok()
                    .filter(|meta| !meta.is_symlink() && self.files.is_readable(&path));
                meta.into_iter().for_each(|meta| {
                    self.files.rules.insert(
                        path.clone(),
                        Rule { access, node: Some((&meta).into()), ..rule.clone() },
                    )
                });
            }
        }
    }

    /// The real path of the directory that the command starts in.
    pub fn working_directory(&self) -> &Path {
        &self.cwd
    }

    /// Whether the policy runs without `guarantee`.
    pub fn waives(&self, guarantee: Guarantee) -> bool {
        self.waived.contains_key(&guarantee)
    }

    pub(crate) fn timeout(&self) -> Option<std::time::Duration> {
        self.limit(Limit::Timeout).map(std::time::Duration::from_millis)
    }

    /// The value of `limit` in milliseconds, bytes or units, if it is set.
    pub fn limit(&self, limit: Limit) -> Option<u64> {
        self.limits.get(&limit).map(|(value, _)| *value)
    }
}
