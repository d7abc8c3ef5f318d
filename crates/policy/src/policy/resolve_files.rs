//! The steps from a policy's layers to its rules for files, in order.

use super::grants::Grants;
use super::home::{self, KeptContents, KeptHome};
use super::installed::public::Public;
use super::installed::{search_path, settings};
use super::paths::Recorder;
use super::{
    Access, Files, GENERATED_FILES, OWN_FILES, Policy, Request, git, leftovers_directory, links,
    own_directories, project, stand_ins,
};
use crate::error::Result;
use crate::profile::{GitAccess, Guarantee, Layer, Origin, Profile};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Whether the last layer that has this setting turns it on.
fn is_on(layers: &[Arc<Layer>], setting: impl Fn(&Profile) -> Option<bool>) -> bool {
    layers.iter().rev().find_map(|layer| setting(&layer.profile)) == Some(true)
}

impl Policy {
    pub(super) fn resolve_files(
        &mut self,
        layers: &[Arc<Layer>],
        request: &Request,
        recorder: &Recorder,
    ) -> Result<()> {
        let (caller, cwd) = (self.caller.clone(), self.cwd.clone());
        let shows_installed = is_on(layers, |it| it.filesystem.installed);
        let check = shows_installed.then(|| Public::begin_check(caller.cache)).flatten();
        let mut grants = Grants::new(&caller, &cwd, recorder);
        let can_download = self.network.leads_out() || self.waives(Guarantee::Network);
        grants.kept =
            self.home.kept.as_ref().map(|it| KeptContents::of(it, can_download, recorder));
        for layer in layers {
            grants.add_layer(layer)?;
        }
        if let Some((_, origin)) =
            self.home.wanted.as_ref().filter(|_| !self.waives(Guarantee::Files))
        {
            self.home.directories = grants.add_home(origin)?;
        }
        if let Some(entered) = links::entered_as(&caller, request.cwd.as_deref(), &cwd, recorder) {
            self.cwd_as_entered = entered.path;
            grants.keep_links(entered.links);
        }
        self.add_git(&mut grants, layers, request)?;
        self.add_programs(&mut grants, shows_installed)?;
        if shows_installed {
            let checked = check.and_then(|thread| thread.join().ok());
            let public = checked.unwrap_or_else(|| Public::current(caller.cache));
            recorder.found_public(public.digest);
            self.public = Some(public);
            grants.public = self.public.clone();
        }
        self.add_waived(&mut grants)?;
        let profiles = layers.iter().filter_map(|layer| layer.file.as_ref());
        let profiles = Vec::from_iter(profiles.map(|file| caller.cwd.join(file)));
        if self.waives(Guarantee::Protect) {
            grants.drop_restrictions();
            self.git.access = self.git.access.min(GitAccess::Read);
        } else {
            grants.deny_other_homes_credentials(layers)?;
            self.add_own_files(&mut grants, &profiles, request)?;
        }

        self.locate_secrets(&mut grants)?;
        if self.inspection.hosts().next().is_some() {
            for path in settings::certificates_in(&caller.env).filter(|path| path.exists()) {
                grants.reserve(
                    &caller.cwd.join(path),
                    Access::Protect,
                    "certificates that you trust",
                )?;
            }
        }

        let mut files = grants.settle()?;
        self.home.settle(&caller, &files)?;
        let workspace = self.git.top.as_ref().filter(|top| files.is_readable(top)).unwrap_or(&cwd);
        home::close_above(&caller, workspace, &mut files);
        home::close_above_grants(&caller, &mut files);
        if shows_installed {
            settings::show(&mut grants, &mut files, &self.env);
            for (path, contents) in settings::copies(&mut grants, &files) {
                self.home.add_seed(&files, path, contents);
            }
        }
        // A home is refused as a workspace, and searching it first would take long.
        if !self.waives(Guarantee::Protect)
            && self.check_working_directory(&files, recorder).is_ok()
        {
            let waives_files = self.waives(Guarantee::Files);
            self.project =
                project::survey(&mut grants, &mut files, &mut self.git, &profiles, waives_files)?
                    .into();
        }
        self.given_files =
            stand_ins::given_files(layers, &caller.home, &files, &mut self.home, recorder)?;
        self.enter_home(&grants, &mut files);
        self.git.find_places(&mut grants)?;
        let is_read_only =
            |dir: &Path| matches!(files.access(dir), Some(Access::Read | Access::Protect));
        self.git.lfs_caches.retain(|dir| is_read_only(dir));
        self.git.homes.retain(|home| is_read_only(&home.git_dir));
        self.files = files;
        Ok(())
    }

    fn add_git(
        &mut self,
        grants: &mut Grants,
        layers: &[Arc<Layer>],
        request: &Request,
    ) -> Result<()> {
        let is_at_work = request.is_interactive && request.ceiling.is_empty();
        let sees_checkout = is_at_work && is_on(layers, |it| it.git.checkout);
        self.git = git::Git::discover(self.git.access, sees_checkout, grants)?;
        self.git.signs = is_on(layers, |it| it.git.sign);
        self.git.show_alternates(grants)?;
        self.git.show_other_worktrees(grants)?;
        let is_in_own_checkout =
            is_at_work && grants.can_write(&self.cwd) && self.git.top.is_some();
        if self.git.access == GitAccess::Commit || is_in_own_checkout {
            self.git.show_user_config(grants, &mut self.env)?;
        }
        Ok(())
    }

    fn add_programs(&mut self, grants: &mut Grants, shows_installed: bool) -> Result<()> {
        // Only the caller's own: a request must not choose what is granted by setting it.
        if let Some(search) = self.env.variables.get(OsStr::new("PATH")).filter(|it| it.is_passed) {
            self.search_path = search_path::directories(grants, &search.value);
        }
        if shows_installed {
            search_path::grant(grants, &self.search_path)?;
        }
        Ok(())
    }

    fn add_waived(&self, grants: &mut Grants) -> Result<()> {
        if let Some(origin) = self.waived.get(&Guarantee::Files) {
            grants.add(Path::new("/"), Access::Write, origin.clone(), false)?;
        }
        if self.waives(Guarantee::Network) {
            for file in GENERATED_FILES {
                let origin = Origin::implied("the host's network");
                grants.add(Path::new(file), Access::Read, origin, true)?;
            }
        }
        Ok(())
    }

    /// The directories of stockade's state that no run may read, and what each holds.
    pub fn stores(&self) -> [(PathBuf, &'static str); 3] {
        let state = &self.caller.state;
        [
            (git::GitHome::parent(state), "other projects' history"),
            (KeptHome::parent(state), "the kept homes"),
            (leftovers_directory(state), "what other runs have left"),
        ]
    }

    fn add_own_files(
        &self,
        grants: &mut Grants,
        profiles: &[PathBuf],
        request: &Request,
    ) -> Result<()> {
        for path in profiles.iter().chain(&self.own_program).chain(&own_directories()) {
            grants.reserve(path, Access::Protect, OWN_FILES)?;
        }
        for (dir, reason) in self.stores() {
            grants.add(&dir, Access::Deny, Origin::implied(reason), false)?;
        }
        for path in &self.exec.named {
            grants.reserve(path, Access::Protect, "an allowed or pinned program")?;
        }
        for (path, access, reason) in &request.reserved {
            grants.reserve(&self.caller.cwd.join(path), *access, reason)?;
        }
        Ok(())
    }

    fn enter_home(&mut self, grants: &Grants, files: &mut Files) {
        if !self.home.is_private {
            return;
        }
        home::link_moved_places(&self.caller, &grants.moved, files);
        // A kept home has its own stores, which such a variable would lead away from.
        let moved = grants
            .moved
            .iter()
            .filter(|it| self.home.kept.is_some() && !files.is_writable(&it.now));
        self.env.enter_home(moved.map(|it| it.variable));
    }
}
