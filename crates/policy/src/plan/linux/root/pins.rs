//! Mounts that are there only to keep a name from being renamed.

use super::{Builder, inside};
use crate::policy::Access;
use crate::policy::paths::is_within;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use stockade_jail::spec::{Mode, Rights, Source, c_path};

impl Builder<'_> {
    /// A grant that is searched for secrets must stay at its path, or what the host saves in it
    /// could not be covered. So each directory of scratch on the way to one becomes a mount point.
    pub(super) fn pin_way_through_scratch(&mut self, path: &Path) {
        if !self.policy.project.scopes.iter().any(|scope| is_within(&scope.root, path)) {
            return;
        }
        let top = self.area_of(path).0.to_owned();
        let way = Vec::from_iter(path.ancestors().skip(1).take_while(|dir| *dir != top));
        for dir in way.into_iter().rev() {
            if self.pinned.insert(dir.into()) {
                let itself = Source::Staging(c_path(Path::new("..").join(inside(dir))));
                self.mount(itself, dir, Mode::Writable, Rights::empty());
            }
        }
    }

    /// Keeps the directories and links that lead to narrower rules in `grant` from being renamed.
    ///
    /// A name that is a mount point anywhere in the namespace cannot be renamed or removed. Making
    /// it one in a hidden second view leaves the visible one whole, so renames across it still work.
    pub(super) fn pin_ancestors(&mut self, grant: &Path) {
        let files = &self.policy.files;
        let links = files.fixed_links.iter().filter(|link| link.starts_with(grant));
        let narrower = files.below(grant).filter(|(_, rule)| rule.access != Access::Write);
        let is_in_grant = |path: &&Path| {
            *path != grant
                && path
                    .ancestors()
                    .take_while(|it| it.starts_with(grant))
                    .all(|it| files.is_writable(it))
        };
        let parents =
            narrower.map(|it| it.0).chain(links.clone()).flat_map(|it| it.ancestors().skip(1));
        let parents: BTreeSet<&Path> =
            parents.filter(|it| it.starts_with(grant)).filter(is_in_grant).collect();
        let links: Vec<&Path> = links.map(PathBuf::as_path).filter(is_in_grant).collect();
        if parents.is_empty() && links.is_empty() {
            return;
        }
        let (cover, _) = self.staging_directory(0);
        let (_, view) = self.staging_directory(0);
        let built = Source::Staging(c_path(Path::new("..").join(inside(grant))));
        self.mount(built, &view, Mode::ReadOnly, Rights::empty());
        let links = links.into_iter().map(|link| (link, Source::Staging(c_path("mask"))));
        // Children first: a covered directory cannot be entered.
        let parents = parents.into_iter().rev().map(|dir| (dir, cover.clone()));
        for (path, cover) in links.chain(parents) {
            let target = view.join(path.strip_prefix(grant).unwrap_or(path));
            self.mount(cover, &target, Mode::ReadOnly, Rights::empty());
        }
    }
}
