//! Which hosts have their HTTP requests read, and which requests those may be sent.

use super::ceiling::{all_within, exceeds};
use super::network::listed;
use super::paths::Recorder;
use super::secrets::{self, Secret, Source};
use super::{Environment, Policy, git};
use crate::error::{ErrorKind, Result};
use crate::profile::{
    Guarantee, Host, HostRule, Layer, Origin, RefPattern, RequestRule, ambiguity_of,
};
use crate::verdict::{Flag, Verdict};
use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::sync::Arc;

#[derive(Debug, Clone, Default)]
pub struct Inspection {
    pub secrets: Vec<Secret>,
    pub rules: Vec<(RequestRule, Origin)>,
    /// A request must be allowed by these too.
    pub ceiling_rules: Vec<(RequestRule, Origin)>,
    /// Hosts whose requests are not searched for keys.
    pub allow_keys: Vec<(HostRule, Origin)>,
    /// Absent if pushes are not judged.
    pub push: Option<Vec<(RefPattern, Origin)>>,
    /// The hosts of the repository's remotes, if they are.
    pub remotes: Vec<HostRule>,
}

/// Where a connection leads.
#[derive(Debug, Clone)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
    pub is_tls: bool,
}

impl Endpoint {
    pub fn default_port(&self) -> u16 {
        if self.is_tls { 443 } else { 80 }
    }

    /// The host, with the port unless that goes without saying.
    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if *port == self.default_port() { host.to_string() } else { format!("{host}:{port}") }
    }
}

impl Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.is_tls { "https" } else { "http" }, self.authority())
    }
}

/// `path` as a rule must spell it in order to match nothing else.
fn literal(path: &str) -> String {
    path.replace('*', "%2A").replace('{', "%7B").replace('}', "%7D")
}

impl Inspection {
    pub(super) fn resolve(layers: &[Arc<Layer>], env: &Environment) -> Result<Self> {
        let mut inspection = Self { secrets: secrets::resolve(layers, env)?, ..Self::default() };
        for layer in layers {
            let network = &layer.profile.network;
            inspection.rules.extend(listed(layer, "network.http", &network.http));
            inspection.allow_keys.extend(listed(layer, "network.allow_keys", &network.allow_keys));
            if let Some(refs) = &layer.profile.git.push {
                inspection.push.get_or_insert_default().extend(listed(layer, "git.push", refs));
            }
        }
        Ok(inspection)
    }

    /// The hosts that its secrets and rules allow.
    pub(super) fn allowed_hosts(&self) -> impl Iterator<Item = (&HostRule, &Origin)> {
        let of_secrets =
            self.secrets.iter().flat_map(|it| it.hosts.iter().map(|hosts| (hosts, &it.origin)));
        of_secrets.chain(self.rules.iter().map(|(rule, origin)| (rule.hosts(), origin)))
    }

    /// All whose requests are read.
    pub fn hosts(&self) -> impl Iterator<Item = &HostRule> {
        let of_ceiling = self.ceiling_rules.iter().map(|(rule, _)| rule.hosts());
        self.allowed_hosts().map(|(hosts, _)| hosts).chain(of_ceiling).chain(&self.remotes)
    }

    pub fn covers(&self, host: &Host, port: u16) -> bool {
        self.hosts().any(|rule| rule.covers(host, port)) || self.restricts(host, port)
    }

    /// Whether only some requests may be sent there.
    pub fn restricts(&self, host: &Host, port: u16) -> bool {
        let mut rules = self.rules.iter().chain(&self.ceiling_rules);
        rules.any(|(rule, _)| rule.governs(host, port))
    }

    /// Judges a request to a host that may be connected to. `path` is as it was sent, without its query.
    pub fn judge(&self, method: &str, to: &Endpoint, path: &str) -> Verdict {
        let target = format!("{method} {to}{path}");
        // The answer to the first two is the request itself. The third leads on to any host.
        if ["TRACE", "TRACK", "CONNECT"].iter().any(|it| method.eq_ignore_ascii_case(it)) {
            return Verdict::denied(target, "that method is never sent to an inspected host", None);
        }
        if (self.restricts(&to.host, to.port) || self.push.is_some())
            && let Some(cause) = ambiguity_of(path)
        {
            return Verdict::denied(target, cause, None);
        }
        let mut decisive = None;
        for (rules, is_own) in [(&self.ceiling_rules, false), (&self.rules, true)] {
            let Some((_, first)) = rules.iter().find(|it| it.0.governs(&to.host, to.port)) else {
                continue;
            };
            match rules.iter().find(|(rule, _)| rule.allows(method, &to.host, to.port, path)) {
                Some((_, origin)) => decisive = Some(origin),
                None => {
                    let wanted = format!("{method} {}{}", to.authority(), literal(path));
                    let rule = format_args!("only listed requests are allowed, as by {first}");
                    return Verdict::denied(
                        target,
                        rule,
                        is_own.then(|| Flag::AllowHttp.with(wanted)),
                    );
                }
            }
        }
        match decisive {
            Some(origin) => Verdict::allowed(target, origin),
            None => Verdict::allowed(target, "the host has no request rules"),
        }
    }
}

impl Policy {
    /// Whether a run needs an inspector. With `can_approve`, it can come to reach more hosts.
    pub fn inspects(&self, can_approve: bool) -> bool {
        (self.network.leads_out() || can_approve) && self.inspection.hosts().next().is_some()
    }

    /// Whether the command may make this request.
    pub fn judge_request(&self, method: &str, to: &Endpoint, path: &str) -> Verdict {
        let connection = self.judge_connection(&to.host, to.port);
        if connection.allowed && self.inspection.covers(&to.host, to.port) {
            return self.inspection.judge(method, to, path);
        }
        Verdict { target: format!("{method} {to}{path}"), ..connection }
    }

    /// Completes the inspection, once nothing more can be added to it.
    pub(super) fn settle_inspection(&mut self, recorder: &Recorder) -> Result<()> {
        let waiver = self.waived.get(&Guarantee::Network).cloned();
        self.settle_secrets(waiver.is_none());
        let inspection = &mut self.inspection;
        if let Some(waiver) = waiver {
            let denials = self.network.deny.iter().map(|(_, origin)| origin);
            let mut origins = inspection.allowed_hosts().map(|(_, origin)| origin).chain(denials);
            let pushes = inspection.push.as_ref().map(|_| "git.push".to_owned());
            if let Some(rule) = origins.next().map(ToString::to_string).or(pushes) {
                let cause = format!(
                    "{rule} needs the gateway, and a run on the host's network ({waiver}) has none"
                );
                return Err(ErrorKind::Policy.because(cause));
            }
        }
        if inspection.push.is_some() {
            let remotes = git::remote_hosts(&self.git, recorder)?;
            let mut own =
                Vec::from_iter(remotes.iter().map(|(host, port)| HostRule::only(host, *port)));
            own.retain(|hosts| !inspection.remotes.contains(hosts));
            inspection.remotes.extend(own);
        }
        Ok(())
    }

    pub(super) fn hold_inspection(&mut self, ceiling: &Policy) -> Result<()> {
        let (mine, theirs) = (&mut self.inspection, &ceiling.inspection);
        for mut secret in std::mem::take(&mut mine.secrets) {
            match hold_secret(&mut secret, ceiling) {
                Ok(()) => mine.secrets.push(secret),
                Err(_) if secret.origin.is_built_in() => {}
                Err(bound) => return Err(exceeds(&secret.origin, bound)),
            }
        }
        // A variable that the ceiling keeps secret cannot be had by passing it.
        for secret in &theirs.secrets {
            let mut passed = self.env.variables.iter().filter(|(_, it)| it.is_passed);
            if passed.any(|(name, _)| secret.is_in_variable(name, &self.caller)) {
                self.env.variables.remove(OsStr::new(&secret.name));
                if mine.secrets.iter().all(|it| it.name != secret.name) {
                    mine.secrets.push(secret.clone());
                }
            }
        }
        all_within(&mine.rules, "network.http", |rule| {
            let covers =
                |(it, _): &&(RequestRule, Origin)| rule.hosts().is_within([it.hosts()].into_iter());
            let mut bounds = theirs.rules.iter().filter(covers).peekable();
            bounds.peek().is_none() || bounds.any(|(it, _)| rule.is_within(it))
        })?;
        mine.ceiling_rules = theirs.rules.clone();
        all_within(&mine.allow_keys, "network.allow_keys", |hosts| {
            hosts.is_within(theirs.allow_keys.iter().map(|(it, _)| it))
        })?;
        if let Some(bounds) = &theirs.push {
            mine.remotes = theirs.remotes.clone();
            let refs = mine.push.get_or_insert_with(|| bounds.clone());
            all_within(refs, "git.push", |it| bounds.iter().any(|(wider, _)| it.is_within(wider)))?;
        }
        Ok(())
    }
}

/// Gives `secret` the source that the ceiling has for it, or says which bound it exceeds.
fn hold_secret(secret: &mut Secret, ceiling: &Policy) -> std::result::Result<(), String> {
    let Some(bound) = ceiling.inspection.secrets.iter().find(|it| it.name == secret.name) else {
        let is_passed = ceiling.env.patterns.iter().any(|(it, _)| it.matches(&secret.name));
        let mut others = ceiling.inspection.secrets.iter();
        let is_another = others.any(|it| it.is_in_variable(secret.name.as_ref(), &ceiling.caller));
        let fits = is_passed && !is_another && secret.source == Source::Variable;
        return if fits { Ok(()) } else { Err("not in its secrets".into()) };
    };
    let is_within = |mine: &[HostRule], theirs: &[HostRule]| {
        mine.iter().all(|hosts| hosts.is_within(theirs.iter()))
    };
    let differences = [
        (secret.source != Source::Variable && secret.source != bound.source, "has another source"),
        (secret.query.is_some() && secret.query != bound.query, "has another `query`"),
        (secret.refresh.is_some() && secret.refresh != bound.refresh, "has another `refresh`"),
        (!is_within(&secret.hosts, &bound.hosts), "is not for those hosts"),
        (!is_within(&secret.plain_hosts, &bound.plain_hosts), "is sent only over TLS"),
    ];
    if let Some((_, difference)) = differences.iter().find(|(differs, _)| *differs) {
        return Err(format!("{} {difference}", bound.origin));
    }
    (secret.source, secret.query, secret.refresh) =
        (bound.source.clone(), bound.query.clone(), bound.refresh);
    Ok(())
}
