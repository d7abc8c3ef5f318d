//! The toolchains that the `system` profile finds in the home. A variable may have moved one, and a
//! kept home may have its own.

use super::Grants;
use crate::error::Result;
use crate::policy::Access;
use crate::policy::installed::{PLACES, after_moves, is_in};
use crate::profile::Origin;
use std::path::{Path, PathBuf};

impl Grants<'_> {
    /// `entry` starts with `~`.
    pub(super) fn add_toolchain(&mut self, entry: &Path, origin: &Origin) -> Result<()> {
        let is_listed =
            |list: &[PathBuf]| list.iter().any(|it| it.as_os_str() == entry.as_os_str());
        let mut pattern = entry.to_owned();
        if let Some(kept) = &self.kept {
            if kept.can_download && is_listed(&PLACES.stores) {
                return Ok(());
            }
            if is_listed(&PLACES.extensible) {
                pattern.push("[!.]*");
            }
        }
        let moved = after_moves(&pattern, &self.moved);
        let mut paths =
            self.expand(moved.as_ref().unwrap_or(&pattern), Access::Read, true, origin)?;
        paths.retain(|path| !self.is_the_runs_own(path));
        if let (Some(home), Ok(inside)) = (&self.caller.real_home, entry.strip_prefix("~")) {
            paths.extend(self.expand(&home.join(inside), Access::Read, true, origin)?);
        }
        for path in paths {
            self.add(&path, Access::Read, origin.clone(), true)?;
        }
        Ok(())
    }

    /// Whether the run's home has, or must have, its own in place of the host's `path`.
    fn is_the_runs_own(&self, path: &Path) -> bool {
        let caller = self.caller;
        let moved = self.moved.iter().find_map(|place| {
            Some(caller.absolute(place.usual, self.cwd).join(path.strip_prefix(&place.now).ok()?))
        });
        let usual = moved.as_deref().unwrap_or(path);
        let is_kept = || {
            let (Some(kept), Ok(inside)) = (&self.kept, usual.strip_prefix(&caller.home)) else {
                return false;
            };
            // The host's settings stand.
            (is_in(&PLACES.extensible, caller, usual) || path.is_dir()) && kept.has(inside)
        };
        is_kept() || usual.ends_with("store") && is_in(&PLACES.unshared, caller, usual)
    }
}
