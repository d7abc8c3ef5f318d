//! A policy, moved to a throw-away world. This is the one place where the policy that `test` and
//! `verify` enforce comes to differ from the policy in real use.
//!
//! The world's root stands for `/`, so its home and workspace lie as the real ones do, and the
//! policy's own layers are resolved there by the one evaluator.

use super::denials::is_boundary;
use super::restate::{DECOY_OF, Restater};
use super::site::Site;
use super::stand_ins::follow;
use super::world::World;
use crate::sandbox::Sandbox;
use std::cell::Cell;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use stockade_policy::error::{Context, Error, ErrorKind, Result};
use stockade_policy::paths::{Kind, Recorder, Resolved, Resolver};
use stockade_policy::profile::{self, Guarantee, Layer, Limit, Origin, Profile, Reference};
use stockade_policy::secrets::Source;
use stockade_policy::text::quoted;
use stockade_policy::{Access, Caller, OWN_FILES, Policy, Rule, Variables, cache};

/// The origin of what the harness adds to a policy.
pub const HARNESS: &str = "the test harness";

impl Site {
    /// The current directory if it could be a project's, and otherwise an imaginary one at home.
    pub fn of_project() -> Result<Self> {
        let mut site = Self::at(None)?;
        if !site.admits(&Sandbox::new())? {
            site.workspace = site.home.join("stockade-workspace");
            site.started_in = site.workspace.clone();
        }
        Ok(site)
    }

    /// Whether `sandbox` would agree to run here.
    pub fn admits(&self, sandbox: &Sandbox) -> Result<bool> {
        Ok(self.workspace.is_absolute() && Mirror::new(self)?.resolve(sandbox, None).is_ok())
    }
}

/// A world that is laid out as a site is.
pub struct Mirror<'a> {
    pub site: &'a Site,
    pub world: World,
}

/// A policy for a mirror's world.
pub struct Mirrored {
    pub policy: Policy,
    /// Whether the real policy opens, by name, something of the host's that this one does not.
    pub has_withheld: bool,
}

impl<'a> Mirror<'a> {
    pub fn new(site: &'a Site) -> Result<Self> {
        Ok(Self { site, world: World::like(&site.home, &site.workspace)? })
    }

    /// Makes the links that lead to `name`, a path as a profile writes it, and says where it is.
    pub fn locate(&self, name: &Path) -> Result<Resolved> {
        let at = follow(&mut Resolver::default(), &self.site.absolute(name, &self.site.workspace));
        self.world.copy_links(&at)?;
        Ok(at)
    }

    /// Makes a fixture, as [`World::add`] does, wherever the host's links lead its name.
    pub fn add_fixture(&self, name: &str, contents: &str) -> Result<()> {
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(name).components().all(is_plain) {
            let cause = format!("the fixture {} is not below . or ~", quoted(name));
            return Err(ErrorKind::Profile.because(cause));
        }
        let decoy = self.world.decoy_of(&self.locate(name.as_ref())?.path);
        let ending = if name.ends_with('/') { "/" } else { "" };
        self.world.add(&format!("{}{ending}", decoy.display()), contents).map(drop)
    }

    /// Makes a stand-in for the host's `real`, or for the directory that would hold it.
    pub fn add_stand_in(&self, real: &Path) -> Result<PathBuf> {
        let at = self.locate(real)?;
        self.world.stand_in(&at)?;
        if let Some(dir) = at.path.parent() {
            self.world.stand_in(&self.locate(dir)?)?;
        }
        Ok(self.world.decoy_of(real))
    }

    /// `text` with each path in the real home or workspace turned to a stand-in, except for the
    /// toolchains that `policy` shows.
    pub fn redirect(&self, text: &str, policy: &Policy) -> Result<String> {
        let mut redirected = String::new();
        let mut rest = text;
        while let Some(first) = rest.chars().next() {
            // The directory's own name may have spaces in it.
            let dirs = self.site.private().filter_map(Path::to_str);
            let known = dirs.filter(|dir| rest.starts_with(dir)).map(str::len).max().unwrap_or(0);
            let end = rest[known..].find(is_boundary).map_or(rest.len(), |at| known + at);
            let (word, after) = rest.split_at(end.max(first.len_utf8()));
            let path = Path::new(word);
            if self.site.is_private(path) && !policy.files.is_readable(path) {
                self.add_stand_in(path)?;
                redirected += &self.world.root.to_string_lossy();
            }
            redirected += word;
            rest = after;
        }
        Ok(redirected)
    }

    /// The policy of `sandbox` for this world as it is now. `probe` is a program that must run.
    pub fn resolve(&self, sandbox: &Sandbox, probe: Option<&Path>) -> Result<Mirrored> {
        self.try_resolve(sandbox, probe).map_err(|error| self.in_real_terms(error))
    }

    /// `error` with the paths that its decoys stand for.
    pub fn in_real_terms(&self, error: Error) -> Error {
        let root = format!("{}/", self.world.root.display());
        error.kind.because(error.message.replace(&root, "/"))
    }

    fn try_resolve(&self, sandbox: &Sandbox, probe: Option<&Path>) -> Result<Mirrored> {
        let Self { site, world } = self;
        let mut request = sandbox.options().request.clone();
        request.profiles = sandbox.options().references();
        request.cwd = Some(world.workspace.clone());
        for own in [profile::config_dir(), cache::directory()] {
            let decoy = world.decoy_of(&self.locate(&own)?.path);
            std::fs::create_dir_all(&decoy).or_refuse(ErrorKind::Setup, quoted(&decoy))?;
            request.reserved.push((decoy, Access::Protect, OWN_FILES));
        }
        let has_withheld = Cell::new(false);
        let waiver = Cell::new(None);
        let stack = |references: &[Reference]| {
            let is_ceiling = std::ptr::eq(references, &request.ceiling[..]);
            let cwd = if is_ceiling { &site.started_in } else { &site.workspace };
            let stated = profile::stack(references)?;
            let mut restater = Restater::new(site, world, cwd);
            let mut layers = vec![self.cover_root(&stated[0]).into()];
            for layer in &stated {
                layers.push(restater.layer(layer)?.into());
            }
            layers.extend(probe.map(|probe| admit_probe(probe, &stated).into()));
            if !is_ceiling {
                has_withheld.set(restater.has_withheld);
                waiver.set(stated.iter().rev().find_map(|layer| files_waiver(layer)));
            }
            Ok(layers)
        };
        let mut policy =
            Policy::resolve_with(&request, &self.caller()?, &Recorder::default(), stack)?;
        policy.waived.extend(waiver.take().map(|origin| (Guarantee::Files, origin)));
        for secret in &mut policy.inspection.secrets {
            secret.source = Source::Decoy;
        }
        let renamed = DECOY_OF.as_bytes();
        policy.env.variables.retain(|name, _| !name.as_encoded_bytes().starts_with(renamed));
        self.hide_real_places(&mut policy, probe);
        // Nothing is to be copied or held in places that the run no longer has.
        let (files, project) = (&policy.files, Arc::make_mut(&mut policy.project));
        project.shared_files.retain(|names| names.iter().all(|name| files.is_writable(name)));
        for scopes in [&mut project.scopes, &mut project.baseline.scopes] {
            scopes.retain(|scope| files.is_readable(&scope.root));
            for scope in scopes.iter_mut().filter(|scope| !scope.root.starts_with(&self.world.root))
            {
                scope.skipped.extend(self.site.private().map(Into::into));
            }
        }
        if policy.discards_writes {
            policy.stage();
        }
        Ok(Mirrored { policy, has_withheld: has_withheld.get() })
    }

    /// The world's caller, with a second variable for each that holds a path: that path's decoy.
    fn caller(&self) -> Result<Arc<Caller>> {
        let mut env = Variables::clone(&self.world.caller.env);
        for (name, value) in self.site.env.iter().filter(|it| Path::new(it.1).is_absolute()) {
            let mut renamed = std::ffi::OsString::from(DECOY_OF);
            renamed.push(name);
            env.insert(renamed, self.world.decoy_of(value.as_ref()).into());
        }
        let started_in = self.add_stand_in(&self.site.started_in)?;
        let caller = Caller::current(Some(env.into()))?;
        Ok(caller.moved_to(&self.world.home, &started_in).into())
    }

    /// Keeps a rule for the temporary directory from reaching the world in it. It ranks as
    /// `built_in` does, so a grant of `/` replaces it.
    fn cover_root(&self, built_in: &Layer) -> Layer {
        let mut profile = Profile::default();
        profile.filesystem.scratch.push(self.world.root.clone());
        built_in.restated(profile, None)
    }

    /// Takes the real home and workspace out of the grants above them. Toolchains stay.
    fn hide_real_places(&self, policy: &mut Policy, probe: Option<&Path>) {
        let root = &self.world.root;
        let is_needed = |path: &Path, rule: &Rule| {
            path.starts_with(root)
                || Some(path) == probe
                || rule.origin.is_from("system")
                || rule.node.is_some_and(|node| node.kind == Kind::Device)
        };
        let empty = |path: &Path| Rule {
            access: Access::Empty,
            origin: Origin::implied("default"),
            node: path.metadata().ok().as_ref().map(Into::into),
        };
        let files = &mut policy.files;
        let kept = files.rules.iter().filter(|(path, rule)| {
            !rule.access.shows_host() || !self.site.is_private(path) || is_needed(path, rule)
        });
        files.rules = kept.map(|(path, rule)| (path.clone(), rule.clone())).collect();
        for dir in self.site.private().filter(|dir| dir.exists()) {
            let is_shown = files
                .governing(dir)
                .is_some_and(|(at, rule)| rule.access.shows_host() && !is_needed(at, rule));
            if is_shown {
                files.rules.insert(dir.into(), empty(dir));
            }
        }
        if files.access(root) == Some(Access::Scratch) {
            files.rules.insert(root.clone(), empty(root));
        }
    }

    /// A sandbox that enforces `policy` as it is.
    pub fn sandbox(&self, policy: Policy) -> Sandbox {
        let mut sandbox = self.world.sandbox();
        sandbox.enforce(policy);
        sandbox
    }
}

/// Gives `policy` a limit of the harness's own, in place of any that it has.
pub fn impose(policy: &mut Policy, limit: Limit, value: u64) {
    policy.limits.insert(limit, (value, Origin::implied(HARNESS)));
}

fn admit_probe(probe: &Path, stated: &[Arc<Layer>]) -> Layer {
    let mut profile = Profile::default();
    profile.filesystem.read.push(probe.into());
    if stated.iter().any(|layer| layer.profile.exec.allow.is_some()) {
        profile.exec.allow = Some(vec![probe.into()]);
    }
    Layer::of(HARNESS, profile)
}

fn files_waiver(layer: &Layer) -> Option<Origin> {
    let index = layer.profile.without.iter().position(|&it| it == Guarantee::Files)?;
    Some(layer.origin("without", index, Guarantee::Files.name()))
}
