//! Checking a new config for a repository that exists. A run may change only a list of settings
//! that name no command and no path.

use super::config::{Config, Section};
use super::disarm::names_helper;
use super::objection::{Objection, shown};
use crate::policy::names::NAMES;
use crate::policy::project::redacted;
use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Where a remote's refspec may put what it fetches.
const FETCHED: [&[u8]; 3] = [b"refs/remotes/", b"refs/tags/", b"refs/notes/"];

#[derive(PartialEq, Eq, Hash)]
struct Setting<'a> {
    key: String,
    subsection: Option<&'a [u8]>,
    value: &'a Path,
}

impl Setting<'_> {
    fn is_changeable(&self) -> bool {
        NAMES.git.changeable.matches(self.key.as_bytes()) && self.key != "branch.mergeoptions"
    }

    fn name(&self) -> String {
        let (section, key) = self.key.split_once('.').unwrap_or_default();
        let subsection = self.subsection.map_or(Vec::new(), |it| [it, b"."].concat());
        shown(&[section.as_bytes(), b".", &subsection, key.as_bytes()].concat())
    }
}

fn settings(config: &Config) -> Vec<Setting<'_>> {
    let of = |section| {
        Section::settings_of(section).map(move |(key, value)| Setting {
            key,
            subsection: section.subsection.as_deref(),
            value,
        })
    };
    config.0.iter().flat_map(of).collect()
}

/// Whether `new` may replace `old`. `may_read` is asked about a remote that is a path. Gives the
/// URLs that are new, which a person should hear of.
pub(super) fn check(
    old: &[u8],
    new: &[u8],
    may_read: &dyn Fn(&Path) -> bool,
) -> Result<Vec<PathBuf>, Objection> {
    let parse =
        |text: &[u8]| Config::parse(text.into()).map_err(|_| Objection::from("is malformed"));
    let (old_config, new_config) = (parse(old)?, parse(new)?);
    let (before, after) = (settings(&old_config), settings(&new_config));
    let fixed = |all| Vec::from_iter(<&[Setting]>::into_iter(all).filter(|it| !it.is_changeable()));
    let (fixed_before, fixed_after) = (fixed(&before), fixed(&after));
    if fixed_before != fixed_after {
        let added = fixed_after.iter().find(|it| !fixed_before.contains(it));
        let changed = added
            .or(fixed_before.iter().find(|it| !fixed_after.contains(it)))
            .or(fixed_before.first());
        let name = changed.map(|it| it.name()).unwrap_or_default();
        return Err(format!(
            "changes {name}, which the host's git would obey; change that outside"
        ));
    }
    check_spelling(old, new)?;
    let standing: HashSet<_> = before.iter().map(|it| (&it.key, it.value)).collect();
    let remotes: HashSet<_> =
        after.iter().filter(|it| it.key == "remote.url").filter_map(|it| it.subsection).collect();
    let mut urls = Vec::new();
    for setting in after.iter().filter(|it| !standing.contains(&(&it.key, it.value))) {
        let value = setting.value.as_os_str().as_bytes();
        let is_url = match &*setting.key {
            "remote.url" | "remote.pushurl" | "submodule.url" => true,
            "branch.remote" | "branch.pushremote" | "remote.pushdefault" => {
                value != b"." && !remotes.contains(value)
            }
            _ => false,
        };
        let destination = memchr::memchr(b':', value).map(|at| &value[at + 1..]);
        let problem = match local_path(value).filter(|_| is_url) {
            _ if is_url && names_helper(value) => "a program to run",
            _ if redacted(&[value, b"\n"].concat()).is_some() => "a credential",
            Some(path) if !may_read(path) => "a path that the run cannot read",
            _ if setting.key == "remote.fetch"
                && destination.is_some_and(|it| !FETCHED.iter().any(|ok| it.starts_with(ok))) =>
            {
                "refs that are not a remote's"
            }
            _ => {
                urls.extend(is_url.then(|| setting.value.to_owned()));
                continue;
            }
        };
        return Err(format!("gives {} {problem}; change that outside", setting.name()));
    }
    Ok(urls)
}

/// The path that git takes `url` for, unless it is on another host.
fn local_path(url: &[u8]) -> Option<&Path> {
    let is_remote =
        url.split(|&byte| byte == b'/').next().is_some_and(|start| start.contains(&b':'));
    let path = url.strip_prefix(b"file://").or((!is_remote).then_some(url))?;
    Some(std::ffi::OsStr::from_bytes(path).as_ref())
}

/// Each new line must be as git writes it, so that nothing rests on two parsers agreeing.
fn check_spelling(old: &[u8], new: &[u8]) -> Result<(), Objection> {
    let lines = |text| <[u8]>::split(text, |&byte| byte == b'\n');
    let standing: HashSet<_> = lines(old).collect();
    for line in lines(new).filter(|line| !line.is_empty() && !standing.contains(line)) {
        let header: &[u8] = if line.starts_with(b"[") { b"" } else { b"[a]\n" };
        let text = [header, line, b"\n"].concat();
        if !Config::parse(text.clone()).is_ok_and(|it| it.text() == text) {
            return Err(format!("has a line that git would not write: {}", shown(line)));
        }
    }
    Ok(())
}
