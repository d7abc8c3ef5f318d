//! What must be in a directory of the host's before it can be a run's home.

use crate::policy::{Access, Policy};
use std::path::{Path, PathBuf};

/// In the directory that stands in for scratch.
pub const OWN_HOME: &str = "home";
pub const OWN_TMP: &str = "tmp";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fixture {
    Directory,
    /// Something is mounted on it.
    File,
    Link(PathBuf),
    /// A read-only file, which is kept up to date.
    Copy(Vec<u8>),
    /// A file that is the run's own once it is there.
    Seed(Vec<u8>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HomePlan {
    pub dir: PathBuf,
    /// By their paths from `dir`.
    pub fixtures: Vec<(PathBuf, Fixture)>,
}

impl HomePlan {
    /// For a sandbox with no mounts, whose home has links to what is granted in the real one.
    /// `scratch` is the directory that stands in for scratch.
    pub fn of_links(policy: &Policy, scratch: &Path) -> Option<Self> {
        if !policy.home.is_private {
            return None;
        }
        let (home, files) = (&policy.caller.home, &policy.files);
        let mut plan = Self {
            dir: policy.written_home().map_or(scratch.join(OWN_HOME), |kept| kept.files()),
            fixtures: Vec::new(),
        };
        let mut wanted = Vec::new();
        for (path, rule) in files.below(home) {
            match (rule.access, files.redacted.get(path)) {
                (Access::Mask, Some(text)) if policy.is_copied_into_home(path) => {
                    wanted.push((path, Fixture::Copy(text.clone())));
                }
                (Access::Scratch | Access::Deny, _) => {}
                _ => wanted.push((path, Fixture::Link(path.clone()))),
            }
        }
        for (link, target) in files.links.iter().filter(|(link, _)| link.starts_with(home)) {
            wanted.push((link, Fixture::Link(link.parent().unwrap_or(link).join(target))));
        }
        wanted.extend(
            policy.home.seeds.iter().map(|(path, text)| (path, Fixture::Seed(text.clone()))),
        );
        wanted.sort_by_key(|(path, _)| *path);
        for (path, fixture) in wanted {
            let inside = path.strip_prefix(home).unwrap_or(path);
            if plan.fixtures.last().is_none_or(|(above, _)| !inside.starts_with(above)) {
                plan.fixtures.push((inside.into(), fixture));
            }
        }
        for dir in policy.home.directories.iter().filter_map(|dir| policy.in_own_home(dir)) {
            plan.fixtures.push((dir.into(), Fixture::Directory));
        }
        if let Some(kept) = policy.borrowed_home() {
            plan.link_what_is_free(&kept.files(), Path::new(""));
        }
        Some(plan)
    }

    /// Links what the kept home at `top` has in `dir`, around the fixtures. Caches stay the run's own.
    fn link_what_is_free(&mut self, top: &Path, dir: &Path) {
        for entry in top.join(dir).read_dir().into_iter().flatten().flatten() {
            let inside = dir.join(entry.file_name());
            match self.fixtures.iter().position(|(path, _)| path.starts_with(&inside)) {
                _ if inside == Path::new(".cache") => {}
                None => self.fixtures.push((inside, Fixture::Link(entry.path()))),
                Some(at) if self.fixtures[at].0 != inside => self.link_what_is_free(top, &inside),
                Some(_) => {}
            }
        }
    }
}

impl Policy {
    /// Whether the masked file at `path` is settings that the run has a copy of in its own home.
    pub(crate) fn is_copied_into_home(&self, path: &Path) -> bool {
        self.files
            .rules
            .get(path)
            .is_some_and(|rule| rule.origin.is_installed() && rule.origin.entry().starts_with("~"))
            && path.parent().is_some_and(|dir| self.in_own_home(dir).is_some())
    }
}
