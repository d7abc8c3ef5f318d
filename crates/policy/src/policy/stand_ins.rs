//! Files of the host that a run sees with other contents, though they hold no secret.

use super::git::user_config::CONFIG;
use super::paths::{Kind, Recorder};
use super::{Files, Home, Policy};
use crate::error::{ErrorKind, Result};
use crate::profile::{Layer, Origin};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

const ACCOUNTS: &str = "/etc/passwd";

/// One entry of `filesystem.files`.
#[derive(Debug, Clone)]
pub struct GivenFile {
    pub path: PathBuf,
    pub text: String,
    pub origin: Origin,
}

/// Seeds `home` with the entries of `filesystem.files` that are in it, and returns them all.
pub(super) fn given_files(
    layers: &[Arc<Layer>],
    home_path: &Path,
    files: &Files,
    home: &mut Home,
    recorder: &Recorder,
) -> Result<Vec<GivenFile>> {
    let mut given = Vec::new();
    for layer in layers {
        for (index, (entry, text)) in layer.profile.filesystem.files.iter().enumerate() {
            let origin = layer.origin("filesystem.files", index, entry);
            let path = entry.strip_prefix("~").map_or(entry.clone(), |rest| home_path.join(rest));
            if !path.is_absolute() || path.components().any(|it| it == Component::ParentDir) {
                let cause = "the path must start with ~ or /, and have no `..`";
                return Err(ErrorKind::Profile.because(format!("{origin}: {cause}")));
            }
            let is_shown_file = || {
                let at = recorder.resolver().resolve(&path).ok();
                at.is_some_and(|at| {
                    at.path == path && at.node.is_some_and(|it| it.kind == Kind::File)
                }) && files.is_readable(&path)
                    && !files.is_writable(&path)
            };
            if entry.starts_with("~") {
                home.add_seed(files, path.clone(), text.clone().into());
            } else if !is_shown_file() && origin.is_built_in() {
                continue;
            } else if !is_shown_file() {
                let cause = "outside the home, it must be the real path of a file that the run can only read";
                return Err(ErrorKind::Policy.because(format!("{origin}: {cause}")));
            }
            given.push(GivenFile { path, text: text.clone(), origin });
        }
    }
    Ok(given)
}

impl Policy {
    /// `home` is the run's `HOME`.
    pub fn replaced_files(&self, home: &Path) -> Vec<(PathBuf, Vec<u8>)> {
        let given = self.given_files.iter().filter(|it| !it.origin.entry().starts_with("~"));
        let mut replaced =
            Vec::from_iter(given.map(|it| (it.path.clone(), it.text.clone().into())));
        replaced.extend(self.git_excludes());
        if self.home.is_private {
            replaced.extend(self.accounts(home).map(|text| (ACCOUNTS.into(), text)));
        }
        if home != self.caller.home {
            replaced.extend(self.git_configs_for_another_home());
        }
        replaced
    }

    /// Java and ssh take the home from here. An account that only a directory service knows is added.
    fn accounts(&self, home: &Path) -> Option<Vec<u8>> {
        self.files.rules.get(ACCOUNTS.as_ref()).filter(|rule| rule.access.is_readable())?;
        let home = home.as_os_str().as_bytes();
        let is_field = |text: &[u8]| !text.is_empty() && !text.iter().any(|it| b":\n".contains(it));
        let uid = rustix::process::geteuid().as_raw().to_string();
        let gid = rustix::process::getegid().as_raw().to_string();
        let table = std::fs::read(ACCOUNTS).ok().filter(|_| is_field(home))?;
        let lines = table.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        let mut rows =
            Vec::from_iter(lines.map(|it| Vec::from_iter(it.split(|&byte| byte == b':'))));
        match rows.iter_mut().find(|row| row.len() == 7 && row[2] == uid.as_bytes()) {
            Some(own) if own[5] == home => return None,
            Some(own) => own[5] = home,
            None => {
                let name = self.env.get("USER").or(self.env.get("LOGNAME"))?.as_bytes();
                let name = Some(name).filter(|name| is_field(name))?;
                rows.push(vec![name, b"x", uid.as_bytes(), gid.as_bytes(), b"", home, b"/bin/sh"]);
            }
        }
        Some(rows.iter().flat_map(|row| row.join(&b':').into_iter().chain(*b"\n")).collect())
    }

    /// git compares `gitdir:~/` with a repository's real path, and would pass over the include.
    fn git_configs_for_another_home(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let Some(home) = self.caller.home.to_str() else { return Vec::new() };
        let home = glob::Pattern::escape(home).replace('\\', r"\\\\").replace('"', "\\\"");
        let mut replaced = Vec::new();
        for (path, rule) in self.files.rules.iter().filter(|(_, rule)| !rule.is_directory()) {
            if (rule.origin.is_implied_by(CONFIG) || self.files.redacted.contains_key(path))
                && let Ok(text) = String::from_utf8(self.settings_now(path))
            {
                let moved = text
                    .replace("\"gitdir:~/", &format!("\"gitdir:{home}/"))
                    .replace("\"gitdir/i:~/", &format!("\"gitdir/i:{home}/"));
                replaced.extend((moved != text).then(|| (path.clone(), moved.into())));
            }
        }
        replaced
    }
}
