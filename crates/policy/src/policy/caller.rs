//! Facts about the process that asks for a sandbox.

use super::cache::Cache;
use super::homes::Homes;
use super::paths::Resolver;
use crate::error::{ErrorKind, Result};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use zeroize::Zeroize;

/// A caller's variables. They are wiped when dropped, so that no process that is forked later has a
/// secret in memory that was freed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Variables(BTreeMap<OsString, OsString>);

impl Variables {
    pub fn current() -> Self {
        std::env::vars_os().collect()
    }
}

impl FromIterator<(OsString, OsString)> for Variables {
    fn from_iter<T: IntoIterator<Item = (OsString, OsString)>>(pairs: T) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl Deref for Variables {
    type Target = BTreeMap<OsString, OsString>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Variables {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl Drop for Variables {
    fn drop(&mut self) {
        for value in std::mem::take(&mut self.0).into_values() {
            value.into_encoded_bytes().zeroize();
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Caller {
    /// Empty if it has been deleted.
    pub cwd: PathBuf,
    pub home: PathBuf,
    pub(super) home_links: Vec<(PathBuf, PathBuf)>,
    pub(super) homes: Homes,
    /// The real home, when `home` is a decoy. Toolchains are found in both.
    pub(super) real_home: Option<PathBuf>,
    /// Where what belongs to its runs is kept.
    pub state: PathBuf,
    pub env: Arc<Variables>,
    pub cache: Cache,
}

impl Caller {
    /// The calling process. Its variables are read unless they are given.
    pub fn current(env: Option<Arc<Variables>>) -> Result<Self> {
        let home = crate::accounts::home_dir();
        if !home.is_absolute() {
            return Err(ErrorKind::Policy.because("HOME is not an absolute path"));
        }
        let (home, home_links) = match Resolver::default().resolve(&home) {
            Ok(found) => (found.path, found.links),
            Err(_) => (home, Vec::new()),
        };
        Ok(Self {
            cwd: std::env::current_dir().unwrap_or_default(),
            homes: Homes::of_host(&home),
            home,
            home_links,
            real_home: None,
            state: super::project::used_profiles::state_dir(),
            env: env.unwrap_or_else(|| Variables::current().into()),
            cache: Cache::default(),
        })
    }

    /// The same caller with another home and working directory, both real paths.
    pub fn moved_to(mut self, home: &Path, cwd: &Path) -> Self {
        Arc::make_mut(&mut self.env).insert("HOME".into(), home.into());
        self.homes.add(home);
        Self {
            cwd: cwd.into(),
            home: home.into(),
            home_links: Vec::new(),
            real_home: Some(self.home),
            state: home.join(".local/state/stockade"),
            ..self
        }
    }

    /// False for `/`, anyone's home directory and its ancestors.
    pub fn can_be_workspace(&self, dir: &Path) -> bool {
        !self.homes.holds_one(dir)
    }

    /// A profile's `path` as a directory to start from, and the rest.
    pub(super) fn split<'a>(&'a self, path: &'a Path, cwd: &'a Path) -> (&'a Path, &'a Path) {
        // Comparing components is slow, and few paths get that far.
        if path.as_os_str().as_encoded_bytes().starts_with(b"~")
            && let Ok(rest) = path.strip_prefix("~")
        {
            return (&self.home, rest);
        }
        (cwd, path)
    }

    /// What a profile means by `path`.
    pub(super) fn absolute(&self, path: &Path, cwd: &Path) -> PathBuf {
        let (base, rest) = self.split(path, cwd);
        base.join(rest)
    }
}
