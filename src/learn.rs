//! Turning what a run was refused into a small profile.

use crate::report::Report;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use stockade_policy::profile::Profile;
use stockade_policy::text::printable;
use stockade_policy::{Flag, Policy, Suggestion, is_often_probed};

pub const HEADER: &str = "# Written by `stockade learn`.";
/// This many grants in one directory become a grant of the directory.
const CROWD: usize = 3;

/// Grants by key and value, each with the reason for it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Lessons(pub BTreeMap<(&'static str, String), String>);

impl Lessons {
    /// Adds the grants that `report` calls for. They are the policy's own, which never name a
    /// credential store or the whole home.
    pub fn learn(&mut self, report: &Report, policy: &Policy) {
        let before = self.clone();
        // A file that was only looked for is granted as a last resort.
        for probes in [false, true] {
            for denial in report.denials.iter().filter(|it| it.probe == probes) {
                for Suggestion { flag, value } in &denial.suggestions {
                    // A profile cannot hold a path that is not plain text.
                    let Some(value) = value
                        .to_str()
                        .filter(|it| !it.contains(char::is_control) && printable(it) == *it)
                    else {
                        continue;
                    };
                    let is_harmless_read = || {
                        *flag == Flag::Read
                            && may_be_whole(value.as_ref(), policy)
                            && !is_often_probed(denial.operation, &denial.target)
                    };
                    if !probes || *flag == Flag::Profile || is_harmless_read() {
                        let (_, key) = flag.name_and_key();
                        let reason = || format!("{} {}", denial.operation.name(), denial.target);
                        self.0.entry((key, value.into())).or_insert_with(reason);
                    }
                }
            }
            if report.success() || *self != before {
                break;
            }
        }
        self.group(policy);
    }

    /// Once the command has worked, a name needs only the ports that it was reached on.
    pub fn narrow_hosts(&mut self, report: &Report) {
        for connection in &report.connections {
            let name = connection.target.rsplit_once(':').map_or("", |(name, _)| name);
            let is_learned = |(key, value): &(&str, String)| {
                *key == "network.allow" && value.split(':').next() == Some(name)
            };
            if self.0.keys().any(is_learned) {
                self.0.remove(&("network.allow", name.into()));
                self.0.insert(
                    ("network.allow", connection.target.clone()),
                    format!("connect {}", connection.target),
                );
            }
        }
    }

    fn group(&mut self, policy: &Policy) {
        for key in ["filesystem.read", "filesystem.write"] {
            let mut crowds = BTreeMap::<PathBuf, usize>::new();
            let parents =
                self.0.keys().filter(|it| it.0 == key).filter_map(|it| Path::new(&it.1).parent());
            for dir in parents {
                *crowds.entry(dir.into()).or_default() += 1;
            }
            for (dir, count) in crowds {
                if count >= CROWD && may_be_whole(&dir, policy) {
                    let grant = (key, dir.to_string_lossy().into_owned());
                    self.0.entry(grant).or_insert(format!("{count} paths in here"));
                }
            }
        }
        let all: BTreeSet<(&str, PathBuf)> =
            self.0.keys().map(|(key, value)| (*key, value.into())).collect();
        self.0.retain(|(key, value), _| {
            let is_under = |wider, skip| {
                Path::new(value)
                    .ancestors()
                    .skip(skip)
                    .any(|dir| all.contains(&(wider, dir.into())))
            };
            match *key {
                "filesystem.read" => {
                    !is_under("filesystem.read", 1) && !is_under("filesystem.write", 0)
                }
                "filesystem.write" => !is_under("filesystem.write", 1),
                _ => true,
            }
        });
    }

    /// `base` with the grants added, as commented TOML.
    pub fn render(&self, base: &Profile, policy: &Policy, command: &str) -> String {
        let mut lines = BTreeMap::<String, Vec<(toml::Value, &str)>>::new();
        let mut scalars = BTreeMap::new();
        flatten("", toml::Value::try_from(base).unwrap_or(false.into()), &mut |key, value| {
            match value {
                toml::Value::Array(entries) => {
                    lines.entry(key).or_default().extend(entries.into_iter().map(|it| (it, "")))
                }
                scalar => {
                    scalars.insert(key, scalar);
                }
            }
        });
        for ((key, value), reason) in &self.0 {
            if *key == "filesystem.home" {
                scalars.insert((*key).into(), value.as_str().into());
                continue;
            }
            let value = match value.parse::<i64>() {
                Ok(port) if *key == "network.host_ports" => port.into(),
                _ => abbreviate(value, policy).into(),
            };
            lines.entry((*key).into()).or_default().push((value, reason));
        }
        let comment = |text: &str| printable(text).replace('\n', "\\n");
        let mut text =
            format!("{HEADER} Read it before you trust it.\n# The command: {}\n", comment(command));
        for (key, value) in &scalars {
            text += &format!("{key} = {value}\n");
        }
        for (key, entries) in
            lines.iter().filter(|(key, entries)| !entries.is_empty() || *key == "extends")
        {
            text += &format!("\n{key} = [\n");
            for (value, reason) in entries {
                let mark = if reason.is_empty() { "" } else { "  # " };
                text += format!("  {value},{mark}{}", comment(reason)).trim_end();
                text += "\n";
            }
            text += "]\n";
        }
        text
    }
}

/// `value` from `./` or `~/`, if it is a path below either.
fn abbreviate(value: &str, policy: &Policy) -> String {
    for (dir, prefix) in [(&policy.cwd, "./"), (&policy.caller.home, "~/")] {
        if let Ok(rest) = Path::new(value).strip_prefix(dir) {
            return format!("{prefix}{}", rest.display());
        }
    }
    value.into()
}

/// Whether `path` is narrow enough to grant unasked: not a top-level directory, not one of home's
/// catch-alls, and with no credential store in it.
fn may_be_whole(path: &Path, policy: &Policy) -> bool {
    path.components().count() > 2
        && policy.caller.can_be_workspace(path)
        && !stockade_policy::installed::is_shared(&policy.caller, path)
        && !policy.cwd.starts_with(path)
        && !policy.files.below(path).any(|(_, rule)| rule.origin.is_from("credentials"))
}

fn flatten(key: &str, value: toml::Value, add: &mut impl FnMut(String, toml::Value)) {
    let toml::Value::Table(table) = value else { return add(key.into(), value) };
    for (name, value) in table {
        let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let name = if is_bare { name } else { toml::Value::from(name).to_string() };
        flatten(&if key.is_empty() { name } else { format!("{key}.{name}") }, value, add);
    }
}
