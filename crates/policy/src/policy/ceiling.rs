//! Holding a policy under a ceiling. Defaults are lowered to fit; what was asked for is refused.

use super::Policy;
use super::files::{Access, Rule};
use super::git::GitDir;
use super::stand_ins::GivenFile;
use crate::error::{Error, ErrorKind, Result};
use crate::profile::{GitAccess, Guarantee, Origin};
use crate::text::quoted;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

pub(super) fn exceeds(asked: impl Display, bound: impl Display) -> Error {
    ErrorKind::Ceiling.because(format!("{asked} is wider than the ceiling allows ({bound})"))
}

pub(super) fn all_within<T>(
    asked: &[(T, Origin)],
    key: &str,
    within: impl Fn(&T) -> bool,
) -> Result<()> {
    match asked.iter().find(|(entry, _)| !within(entry)) {
        Some((_, origin)) => Err(exceeds(origin, format_args!("not in its {key}"))),
        None => Ok(()),
    }
}

impl Policy {
    /// Makes this policy allow nothing that `ceiling` does not.
    pub(super) fn hold_under(&mut self, ceiling: &Policy) -> Result<()> {
        if let Some((_, origin)) = self.waived.iter().find(|(it, _)| !ceiling.waives(**it)) {
            return Err(exceeds(origin, "it keeps that guarantee"));
        }
        self.discards_writes |= ceiling.discards_writes;
        self.is_ephemeral |= ceiling.is_ephemeral;
        self.hold_home(ceiling)?;
        self.hold_files(ceiling)?;
        self.hold_git(ceiling)?;
        self.hold_programs(ceiling)?;
        self.hold_environment(ceiling)?;
        self.hold_inspection(ceiling)?;
        self.hold_network(ceiling)?;
        self.hold_limits(ceiling)?;
        let allows =
            |name: &String| ceiling.syscalls.allow.iter().any(|(theirs, _)| theirs == name);
        all_within(&self.syscalls.allow, "syscalls.allow", |name| {
            allows(name) || ceiling.waives(Guarantee::Syscalls)
        })?;
        self.syscalls.deny.extend(ceiling.syscalls.deny.iter().cloned());
        Ok(())
    }

    fn hold_home(&mut self, ceiling: &Policy) -> Result<()> {
        if let Some((name, origin)) = self.home.wanted.as_ref().filter(|_| self.home.kept.is_some())
            && ceiling.home.wanted.as_ref().is_none_or(|(theirs, _)| theirs != name)
        {
            return Err(exceeds(origin, "it does not have that filesystem.home"));
        }
        let is_theirs = |mine: &&GivenFile| {
            ceiling.given_files.iter().any(|it| (&it.path, &it.text) == (&mine.path, &mine.text))
        };
        // Another text for a file of the system's could load code that `exec.allow` omits.
        match self.given_files.iter().find(|it| !it.origin.is_built_in() && !is_theirs(it)) {
            Some(mine) => Err(exceeds(&mine.origin, "not in its filesystem.files")),
            None => Ok(()),
        }
    }

    fn hold_files(&mut self, ceiling: &Policy) -> Result<()> {
        let bound = |path: &Path| ceiling.files.governing(path).map(|(_, rule)| rule);
        let is_blank = |rule: &Rule| {
            rule.access == Access::Empty
                || rule.access == Access::Scratch && rule.origin.is_built_in()
        };
        let name = |rule: Option<&Rule>| match rule.filter(|rule| !is_blank(rule)) {
            Some(rule) => rule.origin.to_string(),
            None => "it does not grant that path".to_owned(),
        };
        if self.cwd != ceiling.cwd && !ceiling.files.is_readable(&self.cwd) {
            let asked = format!("the working directory {}", quoted(&self.cwd));
            return Err(exceeds(asked, name(bound(&self.cwd))));
        }
        for (path, rule) in self.files.rules.iter_mut() {
            let limit = bound(path);
            let fits = match (rule.access, limit.map(|limit| limit.access)) {
                (Access::Scratch, _) if *path == self.caller.home => true,
                // Scratch over the host's files would put the run's own in their place.
                (Access::Scratch, Some(Access::Read | Access::Protect)) => false,
                // What is left of a file of settings is still the host's.
                (Access::Mask, Some(Access::Deny)) => false,
                (Access::Mask, None | Some(Access::Scratch | Access::Empty)) => {
                    !rule.origin.is_installed()
                }
                (access, limit) => limit.unwrap_or(Access::Empty).includes(access),
            };
            if fits {
                continue;
            }
            if !rule.origin.is_built_in() && rule.access != Access::Mask {
                return Err(exceeds(&rule.origin, name(limit)));
            }
            let is_readable = limit.is_some_and(|limit| limit.access.is_readable());
            rule.access = if is_readable { Access::Read } else { Access::Deny };
            rule.origin =
                limit.map_or(Origin::implied("the ceiling"), |limit| limit.origin.clone());
        }
        // The ceiling's narrower rules inside what was granted.
        for (path, limit) in ceiling.files.rules.iter() {
            if self.files.access(path).is_some_and(|mine| !limit.access.includes(mine)) {
                let access = match limit.access {
                    Access::Mask => Access::Mask,
                    access if access.is_readable() => Access::Protect,
                    _ => Access::Deny,
                };
                self.files
                    .redacted
                    .extend(ceiling.files.redacted.get(path).map(|it| (path.clone(), it.clone())));
                self.files.rules.insert(path.clone(), Rule { access, ..limit.clone() });
            }
        }
        // A stage must not bring these into being.
        let absent = ceiling.files.absent.iter().filter(|(_, rule)| !rule.origin.is_built_in());
        self.files.absent.extend(absent.cloned());
        self.files.patterns.extend(ceiling.files.patterns.iter().cloned());
        let project = Arc::make_mut(&mut self.project);
        project.new_profiles.extend(ceiling.project.new_profiles.iter().cloned());
        project.baseline.absent.extend(ceiling.project.baseline.absent.iter().cloned());
        self.files.fixed_links.extend(ceiling.files.fixed_links.iter().cloned());
        Ok(())
    }

    fn hold_git(&mut self, ceiling: &Policy) -> Result<()> {
        if self.git.signs && !ceiling.git.signs {
            return Err(exceeds("git.sign", "it does not sign"));
        }
        self.git.lfs_caches.retain(|dir| self.files.is_readable(dir));
        if self.git.access != GitAccess::Commit {
            return Ok(());
        }
        let may_commit =
            |dir| ceiling.git.access == GitAccess::Commit && ceiling.git.dirs.contains(dir);
        let is_open = |dir: &GitDir| {
            ceiling.files.is_writable(&dir.path) && ceiling.files.below(&dir.path).next().is_none()
        };
        if !self.git.dirs.iter().all(|dir| may_commit(dir) || is_open(dir)) {
            return Err(exceeds("git.access \"commit\"", "it keeps the git directory read-only"));
        }
        for dir in &self.git.dirs {
            let narrower = ceiling.files.below(&dir.path).filter(|it| it.1.access > Access::Write);
            for (path, limit) in narrower {
                self.files.add(path.clone(), limit.clone());
            }
        }
        Ok(())
    }

    fn hold_programs(&mut self, ceiling: &Policy) -> Result<()> {
        if let Some(theirs) = &ceiling.exec.allow {
            for (path, mine) in self.exec.allow.get_or_insert_with(|| theirs.clone()) {
                if !theirs.get(path).is_some_and(|theirs| mine.is_loader || !theirs.is_loader) {
                    return Err(exceeds(&mine.origin, "not in its exec.allow"));
                }
            }
        }
        self.exec.pins.extend(ceiling.exec.pins.clone());
        Ok(())
    }

    pub(super) fn hold_environment(&mut self, ceiling: &Policy) -> Result<()> {
        let passes =
            |name: &str| ceiling.env.patterns.iter().any(|(theirs, _)| theirs.matches(name));
        self.env.patterns.retain(|(_, origin)| !origin.is_built_in());
        all_within(&self.env.patterns, "env.pass", |mine| passes(mine.as_str()))?;
        self.env.scratch.retain(|name| ceiling.env.scratch.contains(name));
        self.env.variables.retain(|name, it| !it.is_passed || passes(&name.to_string_lossy()));
        for (name, mine) in self.env.variables.iter().filter(|(_, it)| !it.origin.is_built_in()) {
            ceiling.admit_variable(name, &mine.value, &mine.origin)?;
        }
        let fixed = ceiling
            .env
            .variables
            .iter()
            .filter(|(_, it)| !it.is_passed && !it.origin.is_built_in());
        self.env.variables.extend(fixed.map(|(name, it)| (name.clone(), it.clone())));
        Ok(())
    }

    /// A session's policy, which is under its ceiling, is the ceiling of its commands' variables.
    pub fn admit_session_variables(&self, variables: &BTreeMap<String, String>) -> Result<()> {
        for (name, value) in variables {
            if name.is_empty() || name.contains('=') {
                return Err(ErrorKind::Usage.because("a variable's name is empty or has = in it"));
            }
            self.admit_variable(name.as_ref(), value.as_ref(), format!("env {name}"))?;
        }
        Ok(())
    }

    /// Fails unless this policy, as a ceiling, lets the rule `asked` set `name` to `value`.
    fn admit_variable(&self, name: &OsStr, value: &OsStr, asked: impl Display) -> Result<()> {
        let own = self.env.variables.get(name);
        if own.is_some_and(|it| it.value == value) {
            return Ok(());
        }
        if let Some(fixed) = own.filter(|it| !it.is_passed && !it.origin.is_built_in()) {
            return Err(exceeds(asked, &fixed.origin));
        }
        let loads_code =
            ["LD_", "DYLD_", "GCONV_"].iter().any(|it| name.to_string_lossy().starts_with(it));
        if loads_code && self.exec.allow.is_some() {
            return Err(exceeds(asked, "it would load code that its exec.allow omits"));
        }
        Ok(())
    }

    fn hold_network(&mut self, ceiling: &Policy) -> Result<()> {
        if ceiling.waives(Guarantee::Network) {
            return Ok(());
        }
        let mine = &mut self.network;
        let theirs = &ceiling.network;
        let hosts = || theirs.allow.iter().map(|(rule, _)| rule);
        all_within(&mine.allow, "network.allow", |rule| rule.is_within(hosts()))?;
        let open =
            || theirs.allow.iter().filter(|it| !it.1.is_under("network.http")).map(|it| &it.0);
        let mut whole = mine.allow.iter().filter(|(_, origin)| origin.is_under("network.allow"));
        if let Some((_, origin)) = whole.find(|(rule, _)| !rule.is_within(open())) {
            return Err(exceeds(origin, "it allows only the requests in its network.http"));
        }
        mine.deny.extend(theirs.deny.iter().cloned());
        all_within(&mine.private, "network.private", |range| {
            theirs.private.iter().any(|(wider, _)| wider.0.contains(&range.0))
        })?;
        all_within(&mine.host_ports, "network.host_ports", |port| theirs.is_host_port(port.get()))?;
        all_within(&mine.publish, "network.publish", |port| {
            theirs.publish.iter().any(|it| it.0 == *port)
        })?;
        mine.approvable = hosts().cloned().collect();
        Ok(())
    }

    pub(super) fn hold_limits(&mut self, ceiling: &Policy) -> Result<()> {
        for (&limit, theirs) in &ceiling.limits {
            match self.limits.get(&limit) {
                Some((value, _)) if *value <= theirs.0 => {}
                Some((_, origin)) if !origin.is_built_in() => {
                    return Err(exceeds(origin, &theirs.1));
                }
                _ => {
                    self.limits.insert(limit, theirs.clone());
                }
            }
        }
        Ok(())
    }
}
