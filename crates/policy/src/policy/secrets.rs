//! Secrets: where each value comes from, where it may be sent, and what the run has in its place.

use super::grants::Grants;
use super::links::{self, Suspicion};
use super::{Access, Caller, Environment, Policy, digest};
use crate::error::{ErrorKind, Result};
use crate::profile::{self, Host, HostRule, Layer, Origin};
use crate::text::quoted;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use zeroize::Zeroizing;

/// How every placeholder begins.
pub const PLACEHOLDER: &str = "stockade_placeholder_";
/// The value of every secret in a suite.
pub const DECOY: &str = "stockade-decoy-secret";
const ITS_FILE: &str = "the file of a secret";
pub const MAX_VALUE_BYTES: usize = 16 << 10;
/// Anything shorter would be found, and replaced, all over a reply.
const MIN_VALUE_BYTES: usize = 4;

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    /// The caller's variable of the secret's name.
    Variable,
    File(PathBuf),
    Command(Vec<OsString>),
    /// A made-up value, for suites.
    Decoy,
}

#[derive(Debug, Clone)]
pub struct Secret {
    pub name: String,
    pub hosts: Vec<HostRule>,
    /// Those of its hosts that a variable names by an `http://` URL.
    pub plain_hosts: Vec<HostRule>,
    pub source: Source,
    /// The query key in which it may be sent.
    pub query: Option<String>,
    pub refresh: Option<Duration>,
    /// It is left out if its variable is not set.
    pub is_optional: bool,
    pub origin: Origin,
}

/// The value that `text` holds, or why it cannot be one. The cause never quotes it.
pub fn value_in(text: &[u8]) -> std::result::Result<&[u8], &'static str> {
    let value = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
    match value.len() {
        _ if text.len() > MAX_VALUE_BYTES => Err("is over 16 KiB"),
        0 => Err("is empty"),
        _ if value.iter().any(u8::is_ascii_control) => {
            Err("has a line break or another control character in it")
        }
        1..MIN_VALUE_BYTES => Err("is under 4 bytes, too short to tell from other text"),
        _ => Ok(value),
    }
}

/// `text` with `to` in the place of each `from`.
pub fn replaced(text: &[u8], from: &[u8], to: &[u8]) -> Vec<u8> {
    let (mut result, mut copied) = (Vec::new(), 0);
    for at in memchr::memmem::find_iter(text, from) {
        result.extend(&text[copied..at]);
        result.extend(to);
        copied = at + from.len();
    }
    result.extend(&text[copied..]);
    result
}

impl Secret {
    fn new(name: &str, origin: Origin) -> Self {
        Self {
            name: name.into(),
            hosts: Vec::new(),
            plain_hosts: Vec::new(),
            source: Source::Variable,
            query: None,
            refresh: None,
            is_optional: false,
            origin,
        }
    }

    /// It is the same in every run, since agents keep it in their settings. It opens nothing by itself.
    pub fn placeholder(&self) -> String {
        let check = hex::encode(&digest::of_bytes(self.name.as_bytes()).0[..4]);
        format!("{PLACEHOLDER}{}_{check}", self.name)
    }

    pub fn is_for(&self, host: &Host, port: u16) -> bool {
        self.hosts.iter().any(|rule| rule.covers(host, port))
    }

    /// The caller's variable of its name, whatever its source.
    pub fn variable<'a>(&self, caller: &'a Caller) -> Option<&'a [u8]> {
        caller.env.get(OsStr::new(&self.name)).map(|value| value.as_bytes())
    }

    /// That variable's value, if any text that has it surely has a copy of it.
    pub fn distinctive_value<'a>(&self, caller: &'a Caller) -> Option<&'a [u8]> {
        value_in(self.variable(caller)?).ok().filter(|value| value.len() >= 2 * MIN_VALUE_BYTES)
    }

    /// Whether the variable `name` is this secret's, or has a copy of its value.
    pub(super) fn is_in_variable(&self, name: &OsStr, caller: &Caller) -> bool {
        let both = self.distinctive_value(caller).zip(caller.env.get(name));
        name == &*self.name
            || both.is_some_and(|(value, other)| {
                memchr::memmem::find(other.as_bytes(), value).is_some()
            })
    }

    fn add(
        &mut self,
        table: &profile::Secret,
        env: &Environment,
    ) -> std::result::Result<(), String> {
        self.source = match (&table.file, table.command.as_deref()) {
            (Some(_), Some(_)) => return Err("give `file` or `command`, and not both".into()),
            (_, Some([])) => return Err("`command` is empty".into()),
            (_, Some(argv)) => Source::Command(argv.iter().map(Into::into).collect()),
            (Some(file), _) => Source::File(file.clone()),
            (None, None) => self.source.clone(),
        };
        if table.hosts.iter().any(HostRule::is_any) {
            return Err("a secret must name its hosts, and `*` is any host".into());
        }
        self.hosts.extend(table.hosts.iter().cloned());
        for name in &table.hosts_from_env {
            let Some(url) = env.get(name).filter(|url| !url.is_empty()) else { continue };
            let url = url.to_string_lossy().to_ascii_lowercase();
            let (host, port) =
                Host::of_url(&url).ok_or(format!("${name} is not an http or https URL"))?;
            let rule = HostRule::only(&host, port);
            self.plain_hosts.extend(url.trim().starts_with("http:").then(|| rule.clone()));
            self.hosts.push(rule);
        }
        self.query = table.query.clone().or(self.query.take());
        self.refresh = table.refresh.map(|span| span.0).or(self.refresh);
        self.is_optional = table.optional.unwrap_or(false);
        Ok(())
    }
}

/// Its name, its hosts and its source, and never its value.
impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = Vec::from_iter(self.hosts.iter().map(ToString::to_string));
        write!(f, "{}@{}", self.name, hosts.join(","))?;
        if let Some(key) = &self.query {
            write!(f, " also in ?{key}=")?;
        }
        match &self.source {
            Source::File(path) => write!(f, " from {}", quoted(path)),
            Source::Command(argv) => {
                write!(f, " from running {}", Vec::from_iter(argv.iter().map(quoted)).join(" "))
            }
            Source::Variable | Source::Decoy => Ok(()),
        }
    }
}

pub(super) fn resolve(layers: &[Arc<Layer>], env: &Environment) -> Result<Vec<Secret>> {
    let mut secrets = Vec::<Secret>::new();
    for layer in layers {
        for (index, (name, table)) in layer.profile.secrets.iter().enumerate() {
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                // It is not quoted, since a shell may have put the value there.
                let origin = layer.origin("secrets", index, "NAME");
                let cause = "give the name of a variable, with only letters, digits and _";
                return Err(ErrorKind::Profile.because(format!("{origin}: {cause}")));
            }
            let origin = layer.origin("secrets", index, name);
            let mut secret = match secrets.iter().position(|it| it.name == *name) {
                Some(at) => Secret { origin, ..secrets.remove(at) },
                None => Secret::new(name, origin),
            };
            let added = secret.add(table, env);
            added.map_err(|it| ErrorKind::Profile.because(format!("{}: {it}", secret.origin)))?;
            secrets.push(secret);
        }
    }
    match secrets.iter().find(|it| it.hosts.is_empty() && !it.is_optional) {
        Some(Secret { origin, .. }) => {
            Err(ErrorKind::Profile.because(format!("{origin}: it has no `hosts`, nor is a variable of its `hosts_from_env` passed to the run")))
        }
        None => Ok(secrets),
    }
}

impl Policy {
    /// Finds each secret's file or program, and keeps the run from the file.
    pub(super) fn locate_secrets(&mut self, grants: &mut Grants) -> Result<()> {
        for secret in &mut self.inspection.secrets {
            if let Source::Command(argv) = &mut secret.source {
                for word in argv.iter_mut().filter(|word| word.as_bytes().starts_with(b"~/")) {
                    *word = self.caller.absolute(word.as_ref(), &self.cwd).into();
                }
            }
            let path = match &secret.source {
                Source::File(file) => file.as_path(),
                Source::Command(argv) if argv[0].as_bytes().contains(&b'/') => argv[0].as_ref(),
                _ => continue,
            };
            let path = self.caller.absolute(path, &self.cwd);
            if let Some(at) = grants.look_up(&path)
                && let Some(link) = grants.planted_link_on(&at, Suspicion::Checkouts)
            {
                let cause = format!("{} {}", quoted(&path), links::explain(link, &at));
                return Err(ErrorKind::Policy.because(format!("{}: {cause}", secret.origin)));
            }
            if let Source::Command(argv) = &mut secret.source {
                argv[0] = path.into();
            } else {
                // One that is missing would be made. Nothing runs with this secret then.
                if path.exists() {
                    grants.add(&path, Access::Deny, Origin::implied(ITS_FILE), false)?;
                    grants.reserve(&path, Access::Deny, ITS_FILE)?;
                }
                secret.source = Source::File(path);
            }
        }
        Ok(())
    }

    /// Leaves out the secrets that do not apply, and puts a placeholder in the place of each other.
    pub(super) fn settle_secrets(&mut self, has_gateway: bool) {
        let (caller, variables) = (&self.caller, &mut self.env.variables);
        self.inspection.secrets.retain(|secret| {
            let own = variables.get(OsStr::new(&secret.name));
            // Whoever passes that very variable wants the run to have it.
            let is_asked_for =
                own.is_some_and(|it| !it.origin.is_built_in() && it.origin.entry() == &secret.name);
            let value = secret.variable(caller).unwrap_or_default();
            let is_absent =
                secret.source == Source::Variable && value.trim_ascii().len() < MIN_VALUE_BYTES;
            !(secret.is_optional && is_absent
                || secret.origin.is_built_in() && (is_asked_for || !has_gateway))
        });
        for secret in &self.inspection.secrets {
            let placeholder = secret.placeholder();
            // One token often has two names.
            if let Some(value) = secret.distinctive_value(caller) {
                for other in variables.values_mut().filter(|it| !it.origin.is_from("system")) {
                    if memchr::memmem::find(other.value.as_bytes(), value).is_some() {
                        let text = Zeroizing::new(std::mem::take(&mut other.value).into_vec());
                        other.value =
                            OsString::from_vec(replaced(&text, value, placeholder.as_bytes()));
                    }
                }
            }
            let origin = Origin::implied("a secret's placeholder");
            let variable =
                super::env::Variable { value: placeholder.into(), origin, is_passed: false };
            variables.insert(secret.name.clone().into(), variable);
        }
    }

    /// The caller's `PATH`, without the directories that the run can write.
    pub fn trusted_search_path(&self) -> Vec<PathBuf> {
        let search = self.caller.env.get(OsStr::new("PATH"));
        let dirs = std::env::split_paths(search.map_or("/usr/bin:/bin".as_ref(), |it| &**it));
        dirs.filter(|dir| dir.is_absolute() && !self.can_change(dir)).collect()
    }

    /// Whether the run, or another under its ceiling, can change what the absolute `path` leads to.
    pub fn can_change(&self, path: &Path) -> bool {
        let Ok(at) = super::paths::Resolver::default().resolve(path) else { return false };
        let mut steps = at.links.iter().map(|(link, _)| link).chain([&at.path]);
        let bound = self.ceiling.as_deref().unwrap_or(self);
        steps.any(|step| self.files.is_writable(step) || bound.files.is_writable(step))
    }
}
