//! Rewriting one layer of a policy, so that it says of a world what it said of the host.
//!
//! Every path has a decoy, and every rule applies to the decoy of its path. A rule also keeps its
//! real path where programs need that (`/usr`), but never opens the real home or workspace.

use super::site::Site;
use super::stand_ins::follow;
use super::world::World;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use stockade_policy::Access;
use stockade_policy::error::Result;
use stockade_policy::globs::Globber;
use stockade_policy::paths::{Kind, Resolved, Resolver, is_glob};
use stockade_policy::patterns::{expand_braces, split_variable};
use stockade_policy::profile::{Guarantee, Layer, Profile};

/// Put before a variable's name, it names the decoy of the variable's path.
pub const DECOY_OF: &str = "DECOY_OF_";

pub struct Restater<'a> {
    site: &'a Site,
    world: &'a World,
    /// Where the layer's relative paths really start.
    cwd: &'a Path,
    resolver: Resolver,
    is_built_in: bool,
    /// Rules besides the layer's own, which keep their places and so their line numbers.
    added: Vec<(Access, PathBuf)>,
    /// Whether the user granted something of the host's, by its own path, that the run is not given.
    pub has_withheld: bool,
}

impl<'a> Restater<'a> {
    pub fn new(site: &'a Site, world: &'a World, cwd: &'a Path) -> Self {
        Self {
            site,
            world,
            cwd,
            resolver: Resolver::default(),
            is_built_in: false,
            added: Vec::new(),
            has_withheld: false,
        }
    }

    pub fn layer(&mut self, layer: &Layer) -> Result<Layer> {
        self.is_built_in = layer.origin("", 0, "").is_built_in();
        let mut profile = layer.profile.clone();
        // The waiver would grant the real `/`. It is put back once the paths are settled.
        if profile.without.contains(&Guarantee::Files) {
            profile.without.retain(|&guarantee| guarantee != Guarantee::Files);
            profile.filesystem.write.push("/".into());
        }
        let listed = &mut profile.filesystem;
        for (access, takes_patterns, entries) in [
            (Access::Read, false, &mut listed.read),
            (Access::Write, false, &mut listed.write),
            (Access::Protect, true, &mut listed.protect),
            (Access::Deny, true, &mut listed.deny),
            (Access::Mask, true, &mut listed.mask),
            (Access::Scratch, false, &mut listed.scratch),
            (Access::Device, false, &mut listed.devices),
            (Access::Socket, false, &mut listed.sockets),
            (Access::Read, true, &mut listed.optional.read),
            (Access::Write, true, &mut listed.optional.write),
            (Access::Scratch, true, &mut listed.optional.scratch),
            (Access::Device, true, &mut listed.optional.devices),
            (Access::Socket, true, &mut listed.optional.sockets),
        ] {
            for entry in entries {
                // A pattern that cannot be expanded is reported when its decoy is.
                let alternatives = expand_braces(entry.as_os_str()).ok();
                if let Some(all) = alternatives.filter(|all| takes_patterns && all.len() > 1) {
                    for alternative in all {
                        let restated = self.entry(alternative.as_ref(), access, true)?;
                        self.added.push((access, restated));
                    }
                }
                *entry = self.entry(entry, access, takes_patterns)?;
            }
        }
        for secret in profile.secrets.values_mut() {
            secret.command = None;
            if let Some(file) = &mut secret.file {
                *file = self.entry(file, Access::Deny, false)?;
            }
        }
        self.append_added(&mut profile);
        for entry in profile.exec.allow.iter_mut().flatten() {
            *entry = self.program(entry);
        }
        let pins = profile.exec.pins.iter().map(|(entry, &digest)| (self.program(entry), digest));
        profile.exec.pins = BTreeMap::from_iter(pins);
        let file = layer.file.as_ref().map(|file| self.profile_file(file)).transpose()?;
        Ok(layer.restated(profile, file))
    }

    fn append_added(&mut self, profile: &mut Profile) {
        let listed = &mut profile.filesystem;
        for (access, path) in self.added.drain(..) {
            match access {
                Access::Read => listed.optional.read.push(path),
                Access::Write => listed.optional.write.push(path),
                Access::Scratch => listed.optional.scratch.push(path),
                Access::Device => listed.optional.devices.push(path),
                Access::Socket => listed.optional.sockets.push(path),
                Access::Protect => listed.protect.push(path),
                Access::Mask => listed.mask.push(path),
                Access::Deny | Access::Empty => listed.deny.push(path),
            }
        }
    }

    /// What takes the place of one entry of a list.
    fn entry(&mut self, entry: &Path, access: Access, takes_patterns: bool) -> Result<PathBuf> {
        let variable = split_variable(entry).filter(|_| takes_patterns);
        let real = match variable {
            Some((name, rest)) => match self.site.env.get(name).map(Path::new) {
                Some(dir) if dir.is_absolute() => dir.join(rest),
                _ => return Ok(entry.into()),
            },
            None => self.site.absolute(entry, self.cwd),
        };
        let is_relative = variable.is_none() && entry.is_relative();
        let is_pattern = takes_patterns && is_glob(entry.as_os_str());
        let restricts = access.restricts();
        let at = follow(&mut self.resolver, &real);
        let decoy = match variable {
            Some((name, rest)) => {
                let mut renamed = std::ffi::OsString::from(format!("${DECOY_OF}"));
                renamed.push(name);
                Path::new(&renamed).join(rest)
            }
            None if has_dots(entry) => self.world.decoy_of(&at.path),
            None if is_relative => entry.into(),
            None => self.world.decoy_of(&real),
        };

        if is_pattern && !restricts && !self.is_built_in {
            self.grant_matches(&real, access, is_relative)?;
            return Ok(decoy);
        }

        let is_device = at.node.is_some_and(|node| node.kind == Kind::Device);
        if is_device && access == Access::Device {
            return Ok(real);
        }
        if !is_relative && !self.site.is_near(&at) {
            if is_pattern || self.world.decoy_of(&at.path).exists() {
                self.added.push((access, decoy));
            }
            return Ok(entry.into());
        }
        self.copy(&at)?;
        let is_toolchain = self.is_built_in && access == Access::Read;
        let stays = match access {
            // The real toolchains can be read, so what is denied in them must be there too.
            Access::Deny | Access::Mask => !is_pattern && (!is_relative || entry.starts_with("~")),
            Access::Scratch => !is_relative && !self.site.is_private(&at.path),
            _ => is_toolchain && !is_relative,
        };
        if stays {
            self.added.push((access, if is_relative { real } else { entry.into() }));
        } else if !restricts {
            self.withhold(&at, access, is_relative, entry);
        }
        Ok(decoy)
    }

    /// Restates a grant of `pattern` match by match: each may be a link, and only some private.
    fn grant_matches(&mut self, pattern: &Path, access: Access, is_relative: bool) -> Result<()> {
        // A pattern that cannot be expanded is reported when its decoy is.
        let matches = Globber::new(self.resolver.recorder())
            .expand("/".as_ref(), pattern)
            .unwrap_or_default();
        for path in matches {
            let at = follow(&mut self.resolver, &path);
            if is_relative || self.site.is_near(&at) {
                self.copy(&at)?;
                self.withhold(&at, access, is_relative, &path);
            } else {
                self.added.push((access, path));
            }
        }
        Ok(())
    }

    /// Gives the world what a rule for `at` needs in order to mean what it does on the host.
    fn copy(&self, at: &Resolved) -> Result<()> {
        self.world.copy_links(at)?;
        if !self.is_built_in {
            self.world.stand_in(at)?;
        }
        Ok(())
    }

    /// Notes that the grant `entry` goes to the decoy. What else is in a directory above the home
    /// or the workspace stays readable, since programs may be there.
    fn withhold(&mut self, at: &Resolved, access: Access, is_relative: bool, entry: &Path) {
        let is_private = self.site.is_private(&at.path);
        let is_meant_as_decoy = is_relative && is_private;
        self.has_withheld |= !self.is_built_in && !is_meant_as_decoy;
        if access.is_readable() && !is_relative && !is_private {
            self.added.push((Access::Read, entry.into()));
        }
    }

    /// A listed program is the fixture of that name, or else the real one.
    fn program(&mut self, entry: &Path) -> PathBuf {
        let real = self.site.absolute(entry, self.cwd);
        let at = follow(&mut self.resolver, &real);
        let decoy = self.world.decoy_of(&at.path);
        let is_moved = entry.is_relative() || self.site.is_near(&at);
        if is_moved && decoy.is_file() { decoy } else { real }
    }

    /// A run cannot change the profile that it runs under.
    fn profile_file(&mut self, file: &Path) -> Result<PathBuf> {
        let at = follow(&mut self.resolver, &self.site.started_in.join(file));
        if !self.site.is_private(&at.path) {
            return Ok(at.path);
        }
        self.world.stand_in(&at)?;
        Ok(self.world.decoy_of(&at.path))
    }
}

fn has_dots(path: &Path) -> bool {
    path.components().any(|component| component == Component::ParentDir)
}
