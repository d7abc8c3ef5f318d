//! The user's settings for indexes and certificates come along, without their credentials. A tool
//! that finds none turns to its public index.

use super::{PLACES, after_moves};
use crate::policy::git::read;
use crate::policy::grants::Grants;
use crate::policy::links::Suspicion;
use crate::policy::paths::{Kind, Resolved};
use crate::policy::patterns::split_variable;
use crate::policy::project::{has_private_key, redacted_for};
use crate::policy::{Access, Caller, Environment, Files, Policy, Rule, Variables};
use crate::profile::Origin;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_BYTES: u64 = 4 << 20;
const CERTIFICATE: &[u8] = b"-----BEGIN CERTIFICATE-----";

/// Where the entry of a built-in list is on the host, unless its variable is not set.
pub fn on_host(caller: &Caller, entry: &Path) -> Option<PathBuf> {
    let path = match split_variable(entry) {
        Some((name, rest)) => Path::new(caller.env.get(name)?).iter().chain(rest).collect(),
        None => caller.absolute(entry, Path::new("")),
    };
    path.is_absolute().then_some(path)
}

/// Each file of settings that the caller's tools would read, with its entry in the list.
pub fn files_of(caller: &Caller) -> Vec<(&'static Path, PathBuf)> {
    let moved = super::moved_places(caller);
    let locate = |entry: &'static PathBuf| {
        Some((&**entry, on_host(caller, after_moves(entry, &moved).as_ref().unwrap_or(entry))?))
    };
    PLACES.settings.iter().filter_map(locate).collect()
}

/// The variables by which clients are told whom to trust.
pub fn certificate_variables() -> &'static [String] {
    &PLACES.certificates
}

/// The files and directories of certificates that the variables of `env` name.
pub fn certificates_in(env: &Variables) -> impl Iterator<Item = PathBuf> {
    let values = PLACES.certificates.iter().filter_map(|name| env.get(std::ffi::OsStr::new(name)));
    values.flat_map(std::env::split_paths).filter(|path| !path.as_os_str().is_empty())
}

fn contents(grants: &Grants, at: &Resolved) -> Option<Vec<u8>> {
    let file = read::open_real(grants.recorder.reading(&at.path)).ok()?;
    read::contents(&file, MAX_BYTES).ok()
}

/// Where `path` leads, unless the user has a rule for that or a run could have chosen it.
fn unruled(grants: &mut Grants, files: &Files, path: &Path) -> Option<Resolved> {
    let at = grants.look_up(path).filter(|at| at.node.is_some())?;
    let is_ruled = files.governing(&at.path).is_some_and(|(top, rule)| {
        let is_fresh_or_kept_home = rule.access == Access::Scratch && top == grants.caller.home;
        let is_own = !rule.origin.is_built_in() && !is_fresh_or_kept_home;
        rule.access == Access::Write
            || is_own && (top == at.path || !rule.access.is_readable())
            || rule.access == Access::Deny && top != at.path
    });
    (!is_ruled && grants.planted_link_on(&at, Suspicion::ThisRun).is_none()).then_some(at)
}

pub(crate) fn show(grants: &mut Grants, files: &mut Files, env: &Environment) {
    let caller = grants.caller;
    let mut certificates = Vec::new();
    for name in &PLACES.certificates {
        certificates.extend(
            env.variables
                .get(std::ffi::OsStr::new(name))
                .filter(|it| it.is_passed)
                .map(|it| PathBuf::from(&it.value)),
        );
    }
    for (entry, path) in files_of(caller) {
        let Some(at) = unruled(grants, files, &path) else { continue };
        let Some(text) = contents(grants, &at) else { continue };
        certificates.extend(paths_in(caller, &text));
        let without = redacted_for(&text, &|name| env.get(name).is_some());
        let origin = Origin::of_system(entry);
        let usual = caller.absolute(entry, Path::new(""));
        let is_in_own_home = entry.starts_with("~")
            && usual.parent().is_some_and(|dir| files.access(dir) == Some(Access::Scratch));
        if is_in_own_home {
            // Always a copy, because a login on the host can add a token to it during a run.
            files.rules.insert(usual.clone(), Rule { access: Access::Mask, origin, node: at.node });
            files.redacted.insert(usual, without.unwrap_or(text));
        } else {
            let is_denied = files.access(&at.path) == Some(Access::Deny);
            add(files, at, origin, without.or(is_denied.then_some(text)));
        }
    }
    for path in certificates.iter().filter(|path| path.is_absolute()) {
        show_certificates(grants, files, path);
    }
}

/// Shows the file at `at` as it is, or else `instead`.
fn add(files: &mut Files, at: Resolved, origin: Origin, instead: Option<Vec<u8>>) {
    files.links.extend(at.links);
    if let Some(text) = instead {
        files.rules.insert(at.path.clone(), Rule { access: Access::Mask, origin, node: at.node });
        files.redacted.insert(at.path, text);
    } else if !files.is_readable(&at.path) {
        files.rules.insert(at.path, Rule { access: Access::Read, origin, node: at.node });
    }
}

/// What may be the paths of files in a text of settings.
fn paths_in(caller: &Caller, text: &[u8]) -> Vec<PathBuf> {
    let values = text.split(|byte| b"\r\n=\"'<>".contains(byte));
    let values = values.map(|it| it.rsplit(|&byte| byte == b' ').next().unwrap_or(it).trim_ascii());
    let paths =
        values.filter(|it| it.starts_with(b"/") && !it.starts_with(b"//") || it.starts_with(b"~/"));
    paths
        .map(|it| caller.absolute(std::ffi::OsStr::from_bytes(it).as_ref(), Path::new("")))
        .collect()
}

/// `path` is shown if it is a file of certificates. Of a directory, those files are.
fn show_certificates(grants: &mut Grants, files: &mut Files, path: &Path) {
    let Some(at) = unruled(grants, files, path) else { return };
    if files.is_readable(&at.path) {
        return files.links.extend(at.links);
    }
    if at.node.is_some_and(|node| node.kind == Kind::Directory) {
        // OpenSSL looks a certificate up by a name such as `9d66eef0.0`.
        let entries = grants.recorder.reading(path).read_dir().into_iter().flatten().flatten();
        let is_hashed = |file: &PathBuf| file.extension().is_some_and(|it| it.len() == 1);
        for file in entries.map(|it| it.path()).filter(|it| is_hashed(it) && it.is_file()) {
            show_certificates(grants, files, &file);
        }
    } else if let Some(text) = contents(grants, &at)
        && memchr::memmem::find(&text, CERTIFICATE).is_some()
        && files.access(&at.path) != Some(Access::Deny)
    {
        let without = has_private_key(&text).then(|| redacted_for(&text, &|_| false)).flatten();
        add(files, at, Origin::of_system("certificates"), without);
    }
}

/// The small files of the host's that a home starts with a copy of.
pub(crate) fn copies(grants: &mut Grants, files: &Files) -> Vec<(PathBuf, Vec<u8>)> {
    let caller = grants.caller;
    let mut copies = Vec::new();
    for entry in &PLACES.copied {
        if let Some(path) =
            on_host(caller, after_moves(entry, &grants.moved).as_ref().unwrap_or(entry))
            && let Some(at) = unruled(grants, files, &path)
            && let Some(text) = contents(grants, &at)
        {
            copies.push((caller.absolute(entry, Path::new("")), text));
        }
    }
    copies
}

impl Policy {
    /// The files that the caller's settings name, some of which may be certificates to trust.
    pub fn files_named_in_settings(&self) -> Vec<PathBuf> {
        let settings = files_of(&self.caller).into_iter().map(|(_, path)| path);
        let gits = ["/etc/gitconfig", "~/.gitconfig", "~/.config/git/config"];
        let gits = gits.map(|path| self.caller.absolute(path.as_ref(), &self.cwd));
        let mut named = Vec::new();
        for path in settings.chain(gits).filter(|path| path.is_file() && !self.can_change(path)) {
            named.extend(paths_in(&self.caller, &std::fs::read(path).unwrap_or_default()));
        }
        named.retain(|path| path.is_file() && !self.can_change(path));
        named
    }

    /// The files of settings that name some index and that the run does not get, with their texts.
    pub(crate) fn hidden_settings(&self) -> &[(PathBuf, String)] {
        self.hidden_settings.get_or_init(|| {
            let mut hidden = Vec::new();
            for (entry, path) in files_of(&self.caller) {
                let Ok(real) = path.canonicalize() else { continue };
                let usual = self.caller.absolute(entry, Path::new(""));
                let is_shown = self.files.is_readable(&real)
                    || [&real, &usual].iter().any(|it| {
                        self.files.redacted.contains_key(*it)
                            && self.files.access(it) == Some(Access::Mask)
                    });
                if !is_shown
                    && entry.extension().is_none_or(|it| it != "xml" || entry.starts_with("~"))
                    && let Ok(text) = std::fs::read_to_string(&real)
                    && text.contains("://")
                {
                    hidden.push((path, text));
                }
            }
            hidden
        })
    }

    /// A file of settings that the run was given without the credentials in it.
    pub fn settings_without_credentials(&self) -> Option<PathBuf> {
        let has_some = |(entry, path): &(&Path, PathBuf)| {
            let shown = self.files.redacted.get(&self.caller.absolute(entry, Path::new("")));
            // The system's settings for Maven lose only their comments.
            entry.extension().is_none_or(|it| it != "xml" || entry.starts_with("~"))
                && shown.is_some_and(|shown| std::fs::read(path).is_ok_and(|text| text != *shown))
        };
        files_of(&self.caller).into_iter().find(has_some).map(|(_, path)| path)
    }
}
