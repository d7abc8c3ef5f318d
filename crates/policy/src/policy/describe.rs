//! A policy as `check` shows it, and what is worth knowing about it.

use super::secrets::Source;
use super::{Access, Policy, digest};
use crate::profile::{Digest, GitAccess, Guarantee, HostRule, Limit, Origin};
use crate::text::quoted;
use serde::Serialize;
use std::path::Path;

/// Programs that run whatever code they are given.
const INTERPRETERS: [&str; 22] = [
    "sh", "bash", "dash", "zsh", "fish", "ksh", "busybox", "python", "pypy", "node", "nodejs",
    "deno", "bun", "perl", "ruby", "php", "lua", "java", "tclsh", "awk", "gawk", "mawk",
];

/// One rule of a resolved policy.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Line {
    /// The kind of rule: `read`, `host`, `limit` and so on.
    pub kind: &'static str,
    /// What the rule is about: a path, a host, a name, or a limit and its amount.
    pub value: String,
    /// Where the rule was written.
    pub origin: Origin,
}

impl Policy {
    /// Every rule that stands. Variables are listed by name alone.
    pub fn lines(&self) -> Vec<Line> {
        let mut lines = Vec::new();
        let mut add = |kind, value: String, origin: &Origin| {
            lines.push(Line { kind, value, origin: origin.clone() })
        };
        let text = |path: &Path| path.to_string_lossy().into_owned();
        for (path, rule) in self.files.rules.iter().filter(|(_, rule)| !rule.origin.is_public()) {
            add(rule.access.name(), text(path), &rule.origin);
        }
        if let Some(rule) = self.files.rules.values().find(|rule| rule.origin.is_public()) {
            add("public", "what is no secret in /etc and /var".into(), &rule.origin);
        }
        if let Some((name, origin)) = self.home.wanted.as_ref().filter(|_| self.home.is_private) {
            add("home", name.to_string(), origin);
        }
        for file in &self.given_files {
            add("file", text(&file.path), &file.origin);
        }
        if self.git.access == GitAccess::Commit {
            for dir in &self.git.dirs {
                add("commit", text(&dir.path), &Origin::implied("git.access"));
            }
        }
        if self.git.signs {
            add("sign", "through your agents".into(), &Origin::implied("git.sign"));
        }
        if self.discards_writes {
            add("writes", "discarded".into(), &Origin::implied("filesystem.discard_writes"));
        }
        if self.exec.allow.as_ref().is_some_and(|allow| allow.is_empty()) {
            add("exec", "nothing".into(), &Origin::implied("exec.allow"));
        }
        for (path, it) in self.exec.allow.iter().flatten() {
            add(if it.is_loader { "loader" } else { "exec" }, text(path), &it.origin);
        }
        for (path, pin) in &self.exec.pins {
            add("pin", format!("{} {}", text(path), pin.digest), &pin.origin);
        }
        for (name, it) in &self.env.variables {
            add("env", name.to_string_lossy().into_owned(), &it.origin);
        }
        for (rule, origin) in &self.network.allow {
            add("host", rule.to_string(), origin);
        }
        for (rule, origin) in &self.network.deny {
            add("deny_host", rule.to_string(), origin);
        }
        let inspection = &self.inspection;
        for (rule, origin) in inspection.rules.iter().chain(&inspection.ceiling_rules) {
            add("http", rule.to_string(), origin);
        }
        for secret in &inspection.secrets {
            add("secret", secret.to_string(), &secret.origin);
        }
        for (rule, origin) in &inspection.allow_keys {
            add("keys", rule.to_string(), origin);
        }
        if inspection.push.as_ref().is_some_and(Vec::is_empty) {
            add("push", "nothing".into(), &Origin::implied("git.push"));
        }
        for (refs, origin) in inspection.push.iter().flatten() {
            add("push", refs.to_string(), origin);
        }
        for (range, origin) in &self.network.private {
            add("private", range.to_string(), origin);
        }
        for (port, origin) in &self.network.host_ports {
            add("host_port", port.to_string(), origin);
        }
        for (port, origin) in &self.network.publish {
            add("publish", port.to_string(), origin);
        }
        for (limit, (value, origin)) in &self.limits {
            add("limit", format!("{limit} {}", limit.spell(*value)), origin);
        }
        for (name, origin) in &self.syscalls.allow {
            add("syscall", format!("allow {name}"), origin);
        }
        for (name, origin) in &self.syscalls.deny {
            add("syscall", format!("deny {name}"), origin);
        }
        for (guarantee, origin) in &self.waived {
            add("without", guarantee.to_string(), origin);
        }
        lines
    }

    /// A digest of the rules. Two policies with the same digest allow the same things.
    pub fn digest(&self) -> Digest {
        let mut rules = self.cwd.to_string_lossy().into_owned();
        rules.extend(self.lines().iter().flat_map(|line| ["\0", line.kind, "\0", &line.value]));
        digest::of_bytes(rules.as_bytes())
    }

    /// What the author of this policy may not have meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.dangerous_mix());
        warnings.extend(self.shadowed.iter().cloned());
        warnings.extend(self.inspection_warnings());
        warnings.extend(self.interpreters().map(|path| {
            format!(
                "{} is an interpreter: allowing it allows any code, within the other walls",
                quoted(path)
            )
        }));
        let unenforced = self.files.absent.iter().filter(|(path, rule)| {
            !rule.origin.is_built_in() && self.files.access(path).is_some_and(Access::shows_host)
        });
        warnings.extend(unenforced.map(|(path, rule)| {
            format!("{} does not exist, so {} has nothing to cover", quoted(path), rule.origin)
        }));
        warnings.extend(self.files.unmatched.iter().map(|it| format!("{it} matches nothing")));
        warnings
    }

    fn inspection_warnings(&self) -> Vec<String> {
        let inspection = &self.inspection;
        let mut warnings = Vec::new();
        for secret in inspection.secrets.iter().filter(|it| it.source == Source::Variable) {
            if secret.variable(&self.caller).is_none() {
                warnings.push(format!(
                    "${} is not set, so {} would refuse the run",
                    secret.name, secret.origin
                ));
            }
        }
        let any = self.network.allow.iter().find(|(rule, _)| rule.is_any());
        if let Some((_, origin)) =
            any.filter(|_| !inspection.rules.is_empty() || inspection.push.is_some())
        {
            warnings.push(format!(
                "{origin} allows relays, through which a request without your secrets passes no rule"
            ));
        }
        let is_ssh = |(rule, _): &&(HostRule, Origin)| rule.ports().any(|port| port == 22);
        if let Some((_, origin)) =
            self.network.allow.iter().find(is_ssh).filter(|_| inspection.push.is_some())
        {
            warnings.push(format!("{origin} allows SSH, over which git.push judges nothing"));
        }
        if let Some((_, origin)) =
            self.limits.get(&Limit::Requests).filter(|_| !self.inspects(true))
        {
            warnings
                .push(format!("{origin} counts nothing: no host has a secret or a request rule"));
        }
        warnings
    }

    fn interpreters(&self) -> impl Iterator<Item = &Path> {
        self.exec.allow.iter().flatten().map(|(path, _)| path.as_path()).filter(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            INTERPRETERS.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
        })
    }

    /// The first rule that lets data leave the sandbox.
    fn way_out(&self) -> Option<&Origin> {
        let waiver = |guarantee| self.waived.get(&guarantee);
        let host = self.network.allow.first().map(|(_, origin)| origin);
        let port = self.network.host_ports.first().or(self.network.publish.first());
        let socket = self.files.rules.values().find(|rule| rule.access == Access::Socket);
        waiver(Guarantee::Network)
            .or(waiver(Guarantee::Sockets))
            .or(host)
            .or(port.map(|(_, origin)| origin))
            .or(socket.map(|rule| &rule.origin))
    }

    /// Private data, untrusted code and a way out: together they are a leak.
    fn dangerous_mix(&self) -> Option<String> {
        let way_out = self.way_out()?;
        let files = &self.files;
        let granted =
            files.rules.values().filter(|it| it.access.is_readable()).map(|it| &it.origin);
        let passed = self.env.variables.values().filter(|it| it.is_passed).map(|it| &it.origin);
        let workspace = files.rules.get(&self.cwd).filter(|it| it.access.is_readable());
        let private =
            granted.chain(passed).find(|it| !it.is_built_in()).or(workspace.map(|it| &it.origin))?;
        let runs_any_code = self.exec.allow.is_none() || self.interpreters().next().is_some();
        runs_any_code.then(|| {
            format!(
                "untrusted code can read private data ({private}) and has a way out ({way_out}), \
                 so it can send that data away"
            )
        })
    }
}
