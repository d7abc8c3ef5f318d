//! The real home and workspace that a world is modelled on.

use super::stand_ins::follow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use stockade_policy::error::{ErrorKind, Result};
use stockade_policy::paths::{Kind, Resolved, Resolver};
use stockade_policy::text::quoted;
use stockade_policy::{Caller, Variables};

/// Where a policy is really used. All its paths are real.
#[derive(Clone)]
pub struct Site {
    pub home: PathBuf,
    pub workspace: PathBuf,
    /// Where stockade was started, which differs from the workspace under `--cwd`.
    pub started_in: PathBuf,
    pub env: Arc<Variables>,
}

impl Site {
    /// The current directory, or `cwd`.
    pub fn at(cwd: Option<&Path>) -> Result<Self> {
        let Caller { home, cwd: started_in, env, .. } = crate::caller::current(None)?;
        let mut site = Self { home, workspace: started_in.clone(), started_in, env };
        if let Some(cwd) = cwd {
            let at = follow(&mut Resolver::default(), &site.absolute(cwd, &site.started_in));
            if at.node.is_none_or(|node| node.kind != Kind::Directory) {
                let cause = format!("cannot work in {}: there is no such directory", quoted(cwd));
                return Err(ErrorKind::Policy.because(cause));
            }
            site.workspace = at.path;
        }
        Ok(site)
    }

    /// What a profile means by `path`.
    pub fn absolute(&self, path: &Path, cwd: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| cwd.join(path), |rest| self.home.join(rest))
    }

    /// The directories that no case or probe may touch.
    pub fn private(&self) -> impl Iterator<Item = &Path> {
        [&*self.home, &self.workspace].into_iter().filter(|dir| dir.parent().is_some())
    }

    pub fn is_private(&self, real: &Path) -> bool {
        self.private().any(|dir| real.starts_with(dir))
    }

    /// Whether `at` is private, is above something private, or is reached through a private link.
    pub fn is_near(&self, at: &Resolved) -> bool {
        self.is_private(&at.path)
            || self.home.starts_with(&at.path)
            || self.workspace.starts_with(&at.path)
            || at.links.iter().any(|(link, _)| self.is_private(link))
    }
}
