//! Layers and facts about the host become one [`Policy`]. Enforcement, `check`, `why` and
//! `--explain` all read from it.

mod access;
pub mod cache;
mod caller;
mod ceiling;
mod dependencies;
#[warn(missing_docs)]
mod describe;
pub mod digest;
mod env;
pub mod exec;
mod files;
pub mod git;
pub mod globs;
mod grants;
pub mod home;
mod homes;
mod inspection;
pub mod installed;
mod judge;
pub mod links;
pub mod names;
mod network;
mod path_map;
pub mod paths;
pub mod patterns;
mod program;
pub mod project;
mod resolve_files;
pub mod secrets;
mod stand_ins;

pub use access::{TMP_DIRECTORIES, WriteAccess};
pub use caller::{Caller, Variables};
pub use dependencies::{Dependencies, Uncacheable};
pub use describe::Line;
pub use env::Environment;
pub use files::{Access, Files, Rule};
pub use home::Home;
pub use inspection::{Endpoint, Inspection};
pub(crate) use judge::GENERATED_FILES;
#[cfg(target_os = "linux")]
pub(crate) use judge::MACHINE_FACTS;
pub use judge::is_often_probed;
pub use network::Network;
pub use path_map::PathMap;
pub use program::Program;

use crate::error::{Context, ErrorKind, Result};
use crate::profile::{self, Digest, GitAccess, Guarantee, Layer, Limit, Origin, Reference};
use crate::text::quoted;
use paths::Recorder;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// The origin of the rules that keep a run from changing profiles, records and stockade itself.
pub const OWN_FILES: &str = "stockade's own files";

/// The origin of the rules that hide FIFOs, which a read-only mount would leave open to writers.
pub(crate) const READ_ONLY_FIFO: &str = "a FIFO in a read-only path";

/// Where stockade keeps the user's profiles, its cache and its state.
pub fn own_directories() -> [PathBuf; 3] {
    [profile::config_dir(), cache::directory(), project::used_profiles::state_dir()]
}

/// Where what runs have left in scratch is kept.
pub fn leftovers_directory(state: &Path) -> PathBuf {
    state.join("leftovers")
}

/// Everything that a policy is resolved from.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Request {
    pub profiles: Vec<Reference>,
    pub cwd: Option<PathBuf>,
    pub ceiling: Vec<Reference>,
    /// A person is at work in the directory, so `git.checkout` applies.
    pub is_interactive: bool,
    /// The project's root, if that is not the working directory.
    pub root: Option<PathBuf>,
    /// The command's program, and the digest that it must have.
    pub pin: Option<(OsString, Digest)>,
    /// stockade's own files, how far they are kept from the run, and what to call them.
    pub reserved: Vec<(PathBuf, Access, &'static str)>,
}

#[derive(Debug, Clone, Default)]
pub struct Syscalls {
    pub allow: Vec<(String, Origin)>,
    pub deny: Vec<(String, Origin)>,
}

/// What a command may do on this host, with every path real and every rule's origin known.
#[derive(Debug, Clone)]
pub struct Policy {
    pub caller: Arc<Caller>,
    pub cwd: PathBuf,
    /// The working directory as the caller names it, links and all.
    pub cwd_as_entered: PathBuf,
    /// The supervisor's.
    pub(crate) own_program: Option<PathBuf>,
    pub files: Files,
    pub home: Home,
    pub git: git::Git,
    pub project: Arc<project::Project>,
    pub exec: exec::Exec,
    pub env: Environment,
    pub network: Network,
    pub inspection: Inspection,
    pub limits: BTreeMap<Limit, (u64, Origin)>,
    pub syscalls: Syscalls,
    pub waived: BTreeMap<Guarantee, Origin>,
    pub discards_writes: bool,
    /// Writes go to a layer, kept or discarded, and not to the host.
    pub is_staged: bool,
    /// Nothing of scratch is kept, and a kept home is left as it is.
    pub is_ephemeral: bool,
    /// Where `PATH` picks another program inside than outside.
    pub shadowed: Vec<String>,
    pub(crate) public: Option<Arc<installed::public::Public>>,
    given_files: Vec<stand_ins::GivenFile>,
    hidden_settings: OnceLock<Vec<(PathBuf, String)>>,
    /// The directories of the run's `PATH`.
    search_path: Vec<(PathBuf, paths::Resolved)>,
    has_mounts: bool,
    ceiling: Option<Arc<Policy>>,
}

impl Policy {
    pub fn resolve(request: &Request, caller: &Arc<Caller>, recorder: &Recorder) -> Result<Self> {
        Self::resolve_with(request, caller, recorder, profile::stack)
    }

    /// Like [`Self::resolve`], where `stack` gives the layers that profiles stand for.
    pub fn resolve_with(
        request: &Request,
        caller: &Arc<Caller>,
        recorder: &Recorder,
        stack: impl Fn(&[Reference]) -> Result<Vec<Arc<Layer>>>,
    ) -> Result<Self> {
        let layers = stack(&request.profiles)?;
        let mut ceiling = None;
        if !request.ceiling.is_empty() {
            // The ceiling's relative paths must not follow a working directory that is asked for.
            let fixed = Request { reserved: request.reserved.clone(), ..Request::default() };
            let mut bound =
                Self::resolve_layers(&stack(&request.ceiling)?, &fixed, caller, recorder)?;
            bound.check_working_directory(&bound.files, recorder)?;
            bound.admit_named_programs(&layers, request, recorder)?;
            bound.settle_inspection(recorder)?;
            ceiling = Some(bound);
        }
        let mut policy = Self::resolve_layers(&layers, request, caller, recorder)?;
        if let Some(ceiling) = &ceiling {
            policy.hold_under(ceiling)?;
        }
        policy.check_working_directory(&policy.files, recorder)?;
        policy.check_git_config()?;
        policy.settle_inspection(recorder)?;
        policy.shadowed = installed::search_path::shadowed(
            caller,
            &policy.files,
            &std::mem::take(&mut policy.search_path),
        );
        Ok(Self { ceiling: ceiling.map(Arc::new), ..policy })
    }

    /// The default policy in `dir`, unless that cannot be a workspace, as /tmp cannot.
    pub fn of_workspace(dir: &Path, caller: &Arc<Caller>) -> Result<Option<Self>> {
        let request = Request { cwd: Some(dir.into()), ..Request::default() };
        let recorder = Recorder::default();
        let policy = Self::resolve_layers(&profile::stack(&[])?, &request, caller, &recorder)?;
        Ok(policy.check_working_directory(&policy.files, &recorder).is_ok().then_some(policy))
    }

    /// A policy that can write `paths` and nothing else, for whoever writes them for a run.
    pub fn of_writing(paths: Vec<PathBuf>, caller: &Arc<Caller>) -> Result<Self> {
        let mut rules = profile::Profile::default();
        rules.filesystem.optional.write = paths;
        let request = Request { cwd: Some("/".into()), ..Request::default() };
        Self::resolve_layers(
            &[Layer::of("the stage", rules).into()],
            &request,
            caller,
            &Recorder::default(),
        )
    }

    /// This policy with one more layer, which sets only limits and variables other than `PATH`.
    /// Those change nothing about files, so the host is not looked at again.
    pub fn topped_with(&self, layer: &Layer) -> Result<Self> {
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
        recorder: &Recorder,
    ) -> Result<Self> {
        let cwd = links::working_directory(caller, request.cwd.as_deref(), recorder)?;
        let env = Environment::resolve(layers, caller)?;
        let mut exec = exec::Exec::resolve(layers, caller, &cwd, &env)?;
        if let Some((name, digest)) = &request.pin {
            let path = exec::find(name, &cwd, &env)?;
            path.metadata().or_refuse(ErrorKind::NotFound, quoted(name))?;
            exec.pin(path, *digest, Origin::implied("--sha256"), caller.cache)?;
        }
        for file in layers.iter().flat_map(|layer| &layer.file) {
            recorder.reading(&caller.cwd.join(file));
        }
        if !exec.named.is_empty() {
            recorder.give_up();
        }
        let inspection = Inspection::resolve(layers, &env)?;
        let mut policy = Self {
            caller: caller.clone(),
            home: Home::resolve(layers, caller, request.root.as_ref().unwrap_or(&cwd))?,
            cwd_as_entered: cwd.clone(),
            cwd,
            own_program: std::env::current_exe().ok(),
            files: Files::default(),
            git: git::Git::default(),
            project: Arc::default(),
            exec,
            network: Network::resolve(layers, &env, &inspection)?,
            inspection,
            env,
            limits: BTreeMap::new(),
            syscalls: Syscalls::default(),
            waived: BTreeMap::new(),
            discards_writes: false,
            is_staged: false,
            is_ephemeral: false,
            shadowed: Vec::new(),
            public: None,
            given_files: Vec::new(),
            hidden_settings: OnceLock::new(),
            search_path: Vec::new(),
            has_mounts: true,
            ceiling: None,
        };
        for layer in layers {
            policy.add_settings(layer);
        }
        policy.resolve_files(layers, request, recorder)?;
        Ok(policy)
    }

    fn add_settings(&mut self, layer: &Layer) {
        let profile = &layer.profile;
        for (limit, value) in profile.limits.values(stockade_jail::sys::physical_memory()) {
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
        self.is_ephemeral = profile.filesystem.ephemeral.unwrap_or(self.is_ephemeral);
    }

    fn check_working_directory(&self, files: &Files, recorder: &Recorder) -> Result<()> {
        let Some((at, rule)) = files.governing(&self.cwd) else { return Ok(()) };
        let by_default =
            at == self.cwd && rule.origin.is_built_in() && !self.waives(Guarantee::Files);
        let cause = match rule.access {
            Access::Deny => format!("it is denied by {}", rule.origin),
            Access::Scratch if by_default && at != self.caller.home => {
                "it is a scratch path, which starts empty".into()
            }
            access
                if access.is_readable()
                    && by_default
                    && (!self.caller.can_be_workspace(&self.cwd)
                        || self.is_in_a_home(files, recorder)) =>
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
    fn is_in_a_home(&self, files: &Files, recorder: &Recorder) -> bool {
        files.below(&self.cwd).any(|(_, rule)| rule.origin.is_from("credentials"))
            && homes::looks_lived_in(&self.cwd, &mut recorder.resolver())
    }

    /// Lowers the output limit to `most`, for whoever must hold all of the output.
    pub fn hold_output_within(&mut self, most: Option<u64>) {
        if let Some(most) = most
            && self.limit(Limit::Output).is_none_or(|own| own > most)
        {
            self.limits
                .insert(Limit::Output, (most, Origin::implied("the most output that is held")));
        }
    }

    /// Whether there is a repository that the command may commit to.
    pub fn commits(&self) -> bool {
        self.git.access == GitAccess::Commit && !self.git.dirs.is_empty()
    }

    /// Readies the policy for a run whose writes go to a layer. Nothing in a layer reaches the host
    /// unless it is applied, and `apply` takes of a git directory only what a commit writes. So
    /// there git can be given the directory, less its hooks.
    pub fn stage(&mut self) {
        self.is_staged = true;
        self.git.homes.clear();
        if self.git.access != GitAccess::Commit {
            return;
        }
        for dir in self.git.dirs.iter().rev() {
            let Some(rule) = self.files.governing(&dir.path).map(|(_, rule)| rule.clone()) else {
                continue;
            };
            for (name, access) in [("", Access::Write), ("hooks", Access::Protect)] {
                let path: PathBuf = dir.path.join(name).components().collect();
                if let Ok(meta) = path.symlink_metadata()
                    && !meta.is_symlink()
                    && self.files.is_readable(&path)
                {
                    let node = Some((&meta).into());
                    self.files.rules.insert(path, Rule { access, node, ..rule.clone() });
                }
            }
        }
    }

    /// Whether the policy runs without `guarantee`.
    pub fn waives(&self, guarantee: Guarantee) -> bool {
        self.waived.contains_key(&guarantee)
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.limit(Limit::Timeout).map(Duration::from_millis)
    }

    /// The value of `limit` in milliseconds, bytes or units, if it is set.
    pub fn limit(&self, limit: Limit) -> Option<u64> {
        self.limits.get(&limit).map(|(value, _)| *value)
    }
}
