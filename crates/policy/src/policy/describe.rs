//! A policy as `check` shows it, and what is worth knowing about it.

use super::{Access, Policy, digest};
use crate::profile::{Digest, GitAccess, Guarantee, Origin};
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
pub struct Line {
    /// The kind of rule: `read`, `host`, `limit` and so on.
    pub kind: &'static str,
    pub value: String,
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
        for (path, rule) in self.files.rules.iter() {
            add(rule.access.name(), text(path), &rule.origin);
        }
        if self.git.access == GitAccess::Commit {
            self.git
                .dirs
                .iter()
                .for_each(|dir| add("commit", text(&dir.path), &Origin::implied("git.access")));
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
        let network = &self.network;
        network.allow.iter().for_each(|(it, origin)| add("host", it.to_string(), origin));
        network.private.iter().for_each(|(it, origin)| add("private", it.to_string(), origin));
        network.host_ports.iter().for_each(|(it, origin)| add("host_port", it.to_string(), origin));
        network.publish.iter().for_each(|(it, origin)| add("publish", it.to_string(), origin));
        for (limit, (value, origin)) in &self.limits {
            add("limit", format!("{limit} {}", limit.spell(*value)), origin);
        }
        self.syscalls
            .allow
            .iter()
            .for_each(|(name, origin)| add("syscall", format!("allow {name}"), origin));
        self.syscalls
            .deny
            .iter()
            .for_each(|(name, origin)| add("syscall", format!("deny {name}"), origin));
        self.waived.iter().for_each(|(it, origin)| add("without", it.to_string(), origin));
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

    fn interpreters(&self) -> impl Iterator<Item = &Path> {
        self.exec.allow.iter().flatten().map(|(path, _)| path.as_path()).filter(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            INTERPRETERS.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
        })
    }

    /// Private data, untrusted code and a way out: together they are a leak.
    fn dangerous_mix(&self) -> Option<String> {
        let (network, files) = (&self.network, &self.files);
        let way_out = (self.waived.get(&Guarantee::Network).into_iter())
            .chain(self.waived.get(&Guarantee::Sockets))
            .chain(network.allow.iter().map(|it| &it.1))
            .chain(network.host_ports.iter().chain(&network.publish).map(|it| &it.1))
            .chain(
                files.rules.values().filter(|it| it.access == Access::Socket).map(|it| &it.origin),
            )
            .next()?;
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
