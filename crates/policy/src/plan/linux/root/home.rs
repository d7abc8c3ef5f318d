//! The steps for a run's home.

use super::{Area, Builder};
use crate::plan::Overlay;
use crate::plan::home::Fixture;
use crate::policy::Access;
use std::path::Path;
use stockade_jail::spec::{Mode, Rights, Source, Step, c_path};

impl Builder<'_> {
    /// Mounts the host's `dir` as the home at `path`, with a layer over it if it is not to change.
    pub(super) fn add_kept_home(&mut self, path: &Path, dir: &Path) {
        self.add_mount_point(path, true);
        let (source, area) = if self.policy.written_home().is_some() {
            (Source::Host(c_path(dir)), Area::Kept)
        } else {
            let (source, upper) = self.overlay(dir, &Overlay { directory: None, mode: 0o700 });
            (source, Area::Own(upper, Access::Scratch))
        };
        self.mount(source, path, Mode::Writable, Rights::empty());
        self.areas.insert(path.into(), area);
    }

    /// Has the supervisor put `fixture` at `path`, if that is in a kept home. Returns whether it is.
    pub(super) fn add_fixture(&mut self, path: &Path, fixture: impl FnOnce() -> Fixture) -> bool {
        let (home, Area::Kept) = self.area_of(path) else { return false };
        let inside = path.strip_prefix(home).unwrap_or(path).to_owned();
        if !self.fixtures.iter().any(|(known, _)| *known == inside) {
            self.fixtures.push((inside, fixture()));
        }
        true
    }

    pub(super) fn add_seed(&mut self, path: &Path, contents: Vec<u8>) {
        let is_kept = || self.policy.in_kept_home(path).is_some();
        if !is_kept()
            && !self.add_fixture(path, || Fixture::Seed(contents.clone()))
            && let Some(path) = self.prepare(path)
        {
            self.made_steps.push(Step::File {
                path: c_path(path),
                mode: 0o644,
                contents: contents.into(),
            });
        }
    }
}
