//! The command's environment.

use super::caller::Caller;
use super::project::without_url_credentials;
use crate::error::{Context, ErrorKind, Result};
use crate::profile::{Layer, Origin};
use glob::Pattern;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Bound::{Included, Unbounded};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Arc;
use zeroize::Zeroize;

#[derive(Debug, Clone)]
pub struct Variable {
    pub value: OsString,
    pub origin: Origin,
    /// Taken from the caller rather than set by a profile.
    pub is_passed: bool,
}

/// A secret's variable is passed before its placeholder takes its place.
impl Drop for Variable {
    fn drop(&mut self) {
        std::mem::take(&mut self.value).into_encoded_bytes().zeroize();
    }
}

#[derive(Debug, Clone, Default)]
pub struct Environment {
    pub variables: BTreeMap<OsString, Variable>,
    /// To be pointed at the directory that stands in for scratch, where there is one.
    pub scratch: Vec<String>,
    pub patterns: Vec<(Pattern, Origin)>,
}

impl Environment {
    pub(super) fn resolve(layers: &[Arc<Layer>], caller: &Caller) -> Result<Self> {
        let mut env = Self::default();
        let home = caller.env.get(OsStr::new("HOME")).cloned();
        let value = home.unwrap_or_else(|| caller.home.clone().into());
        let origin = Origin::implied("default");
        env.variables.insert("HOME".into(), Variable { value, origin, is_passed: false });
        for layer in layers {
            env.add_layer(layer, caller)?;
        }
        Ok(env)
    }

    pub(super) fn add_layer(&mut self, layer: &Layer, caller: &Caller) -> Result<()> {
        for (index, name) in layer.profile.env.pass.iter().enumerate() {
            let origin = layer.origin("env.pass", index, name);
            check_name(name, &origin)?;
            if name.contains([',', '{']) {
                return Err(
                    ErrorKind::Profile.because(format!("{origin}: give each name by itself"))
                );
            }
            let pattern = Pattern::new(name).or_refuse(ErrorKind::Profile, &origin)?;
            let prefix = name.split(['*', '?', '[']).next().unwrap_or_default();
            let candidates =
                caller.env.range::<OsStr, _>((Included(OsStr::new(prefix)), Unbounded));
            for (name, value) in candidates
                .take_while(|(name, _)| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
                .filter(|(name, _)| pattern.matches(&name.to_string_lossy()))
            {
                // Only those that the user names are passed whole.
                let has_url = memchr::memmem::find(value.as_bytes(), b"://").is_some();
                let value = match origin.is_built_in() && has_url {
                    true => OsString::from_vec(without_url_credentials(value.as_bytes())),
                    false => value.clone(),
                };
                let variable = Variable { value, origin: origin.clone(), is_passed: true };
                self.variables.insert(name.clone(), variable);
            }
            self.patterns.push((pattern, origin));
        }
        for (index, name) in layer.profile.env.scratch.iter().enumerate() {
            check_name(name, &layer.origin("env.scratch", index, name))?;
            self.scratch.push(name.clone());
        }
        for (index, (name, value)) in layer.profile.env.set.iter().enumerate() {
            let origin = layer.origin("env.set", index, name);
            check_name(name, &origin)?;
            if value.contains('\0') {
                return Err(ErrorKind::Profile.because(format!("{origin}: the value has a NUL")));
            }
            self.variables
                .insert(name.into(), Variable { value: value.into(), origin, is_passed: false });
        }
        Ok(())
    }

    /// For a run with a home of its own, which has its caches. `moved` variables lead to the host's.
    pub(super) fn enter_home<'a>(&mut self, moved: impl Iterator<Item = &'a str>) {
        self.scratch.retain(|name| !["XDG_CACHE_HOME", "npm_config_cache"].contains(&&**name));
        for name in moved.map(OsStr::new) {
            if self.variables.get(name).is_some_and(|it| it.origin.is_built_in()) {
                self.variables.remove(name);
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(|variable| &*variable.value)
    }
}

fn check_name(name: &str, origin: &Origin) -> Result<()> {
    if name.is_empty() || name.contains(|c: char| c == '=' || c == '\0' || c.is_whitespace()) {
        let cause = "a variable's name cannot be empty, or have a space, = or NUL in it";
        return Err(ErrorKind::Profile.because(format!("{origin}: {cause}")));
    }
    Ok(())
}
