//! Giving a run what git needs from outside the working tree: the user's config, the files that it
//! names, and the objects that the repository borrows.

use super::Git;
use super::obeyed::Named;
use super::read::{self, entries};
use crate::error::{ErrorKind, Result};
use crate::policy::env::Variable;
use crate::policy::grants::Grants;
use crate::policy::paths::{Recorder, with_suffix};
use crate::policy::{Access, Environment, Policy};
use crate::profile::{GitAccess, Origin};
use crate::text::quoted;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The origin of the grants of config files, which are shown without their credentials.
pub(crate) const CONFIG: &str = "your git config";
const NAMED: &str = "named by your git config";
const SIGNING: &str = "git.sign";
/// As deep as git follows them.
const MAX_ALTERNATES: usize = 6;
const VARIABLES: [&str; 3] = ["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"];
/// All that gpg reads in order to ask its agent for a signature.
const PUBLIC_GPG_FILES: [&str; 4] = ["pubring.kbx", "pubring.gpg", "trustdb.gpg", "gpg.conf"];

/// Grants `path` unless that would open what is denied, or make read-only what is writable.
fn show(grants: &mut Grants, path: &Path, reason: &'static str) -> Result<()> {
    match grants.look_up(path).filter(|_| path.is_absolute()) {
        Some(at) if at.node.is_some() && grants.is_unruled(&at.path) => {
            grants.add(path, Access::Read, Origin::implied(reason), true)
        }
        _ => Ok(()),
    }
}

impl Git {
    pub(crate) fn show_user_config(
        &mut self,
        grants: &mut Grants,
        env: &mut Environment,
    ) -> Result<()> {
        let (recorder, caller) = (grants.recorder, grants.caller);
        let mut named = Named::globally(recorder, caller)?;
        let mut hooks = Vec::new();
        for dir in &self.dirs {
            named.add_files(
                recorder,
                vec![dir.path.join("config"), dir.path.join("config.worktree")],
                &caller.home,
            )?;
            hooks.push(dir.path.join("hooks"));
        }
        let top = self.top.as_deref().unwrap_or(grants.cwd);
        let xdg = Named::xdg_directory(caller);
        let is_outside = |path: &&PathBuf| self.dir_of(path).is_none();
        for file in named.files.iter().filter(is_outside) {
            show(grants, file, CONFIG)?;
        }
        let is_committing = self.access == GitAccess::Commit;
        let mut needed = Vec::from_iter(
            named
                .needed
                .iter()
                .map(|it| top.join(it))
                .chain(["ignore", "attributes"].map(|it| xdg.join(it))),
        );
        if is_committing {
            hooks.extend(named.hook_directories.iter().map(|it| top.join(it)));
        } else {
            hooks.clear();
        }
        for dir in hooks {
            let links = entries(recorder, &dir)?
                .into_iter()
                .map(|it| it.path())
                .filter(|it| it.is_symlink() && it.extension().is_none());
            needed.extend(links.chain([dir]));
        }
        for path in needed
            .iter()
            .chain(named.useful.iter().chain(&named.paths).filter(|it| !named.files.contains(*it)))
            .filter(is_outside)
        {
            show(grants, path, NAMED)?;
        }
        needed.extend(named.files.iter().cloned());
        self.needed = needed
            .iter()
            .filter_map(|it| grants.look_up(it))
            .filter(|at| at.node.is_some())
            .map(|at| at.path)
            .collect();
        self.needed.retain(|path| {
            !path.starts_with("/dev")
                && rustix::fs::access(path, rustix::fs::Access::READ_OK).is_ok()
        });

        // A home of the run's own has links to these instead.
        let is_moved = xdg != caller.home.join(".config/git")
            && !grants.has_own_home()
            && recorder.reading(&xdg).exists();
        let mut passed =
            Vec::from_iter(VARIABLES.into_iter().chain(is_moved.then_some("XDG_CONFIG_HOME")));
        if self.signs {
            passed.extend(["SSH_AUTH_SOCK", "GNUPGHOME"]);
            show_keyring(grants)?;
        }
        show_public_keys(grants, &named)?;
        for (name, value) in
            passed.iter().filter_map(|name| caller.env.get_key_value(OsStr::new(name)))
        {
            let variable = Variable {
                value: value.clone(),
                origin: Origin::implied(CONFIG),
                is_passed: false,
            };
            env.variables.entry(name.clone()).or_insert(variable);
        }
        Ok(())
    }

    /// git takes a worktree whose `.git` it cannot find for one that has been deleted.
    pub(crate) fn show_other_worktrees(&self, grants: &mut Grants) -> Result<()> {
        let Some(common) = &self.common else { return Ok(()) };
        let recorder = grants.recorder;
        for dir in entries(recorder, &common.join("worktrees")).unwrap_or_default() {
            let pointed_at = |file: &Path| read::pointed_at(recorder, file).ok().flatten();
            if let Some(pointer) = pointed_at(&dir.path().join("gitdir"))
                && pointer.ends_with(".git")
                && pointed_at(&pointer) == Some(dir.path())
            {
                show(grants, &pointer, "another worktree's pointer")?;
            }
        }
        Ok(())
    }

    pub(crate) fn show_alternates(&self, grants: &mut Grants) -> Result<()> {
        let mut stores = Vec::from_iter(self.common.iter().map(|dir| dir.join("objects")));
        for _ in 0..MAX_ALTERNATES {
            stores = stores.iter().flat_map(|it| alternates_of(grants.recorder, it)).collect();
            stores.retain(|store| {
                store.ends_with("objects") && store.with_file_name("HEAD").exists()
            });
            for store in &stores {
                show(grants, store, "objects that the repository borrows")?;
            }
        }
        Ok(())
    }
}

/// The directories that the directory of objects `store` borrows from.
pub(crate) fn alternates_of(recorder: &Recorder, store: &Path) -> Vec<PathBuf> {
    let text =
        read::text(recorder, &store.join("info/alternates")).ok().flatten().unwrap_or_default();
    let lines = text
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.is_empty() && !line.starts_with(b"#"));
    lines.map(|line| store.join(OsStr::from_bytes(line))).collect()
}

/// These lie among the private ones, which stay denied.
fn show_keyring(grants: &mut Grants) -> Result<()> {
    let caller = grants.caller;
    let gnupg =
        caller.env.get(OsStr::new("GNUPGHOME")).map_or(caller.home.join(".gnupg"), PathBuf::from);
    for file in PUBLIC_GPG_FILES.map(|name| gnupg.join(name)).iter().filter(|it| it.is_absolute()) {
        grants.add(file, Access::Read, Origin::implied(SIGNING), true)?;
    }
    Ok(())
}

/// So do these. Without the allowed signers, git would call a good signature unknown.
fn show_public_keys(grants: &mut Grants, named: &Named) -> Result<()> {
    // ssh-keygen takes the name of a private key for that of the public one beside it.
    let keys = named.keys.iter().flat_map(|key| [key.clone(), with_suffix(key, ".pub")]);
    let is_public = |file: &PathBuf| {
        let text = read::text(grants.recorder, file).ok().flatten().unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        !text.contains("PRIVATE KEY") && ["ssh-", "ecdsa-"].iter().any(|kind| text.contains(kind))
    };
    let files = Vec::from_iter(keys.filter(|file| file.is_absolute() && is_public(file)));
    for file in files {
        if !grants.can_write(&file) {
            grants.add(&file, Access::Read, Origin::implied(NAMED), true)?;
        }
    }
    Ok(())
}

impl Policy {
    /// git passes over a hook or an include that is not there, and would then commit without it.
    pub(crate) fn check_git_config(&self) -> Result<()> {
        let files = &self.files;
        let is_hidden = |path: &&PathBuf| {
            let is_repository_hidden =
                self.git.dir_of(path).is_some_and(|dir| !files.is_readable(&dir.path));
            !files.is_readable(path) && !files.redacted.contains_key(*path) && !is_repository_hidden
        };
        match self.git.needed.iter().find(is_hidden).filter(|_| self.commits()) {
            Some(path) => Err(ErrorKind::Policy.because(format!(
                "git would commit without {}, which it obeys and the run cannot read; grant it with {}",
                quoted(path),
                crate::Flag::Read.with(path)
            ))),
            None => Ok(()),
        }
    }
}
