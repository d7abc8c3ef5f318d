//! Expanding the braces, variables and globs in the paths that profiles name.

use super::Grants;
use crate::error::{Context, ErrorKind, Result};
use crate::policy::paths::is_glob;
use crate::policy::{Access, patterns};
use crate::profile::Origin;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

impl Grants<'_> {
    /// The absolute paths that one entry of a list stands for.
    pub(super) fn expand(
        &mut self,
        entry: &Path,
        access: Access,
        optional: bool,
        origin: &Origin,
    ) -> Result<Vec<PathBuf>> {
        let text = entry.as_os_str().as_bytes();
        let is_padded = text.trim_ascii() != text
            && !self.recorder.reading(&self.caller.absolute(entry, self.cwd)).exists();
        if text.is_empty() || is_padded {
            let cause = "the path is empty, or has a space before or after it";
            return Err(ErrorKind::Policy.because(format!("{origin}: {cause}")));
        }
        let restricts = access.restricts();
        let literal = self.caller.absolute(entry, self.cwd);
        if !optional && !restricts {
            return Ok(vec![literal]);
        }
        if origin.is_built_in() {
            return self.expand_one(entry, restricts, origin);
        }
        // A file may really have a name that looks like a pattern.
        let is_there = self.recorder.reading(&literal).symlink_metadata().is_ok();
        let mut paths = Vec::new();
        match self.expand_all(entry, restricts, origin) {
            Ok(expanded) => paths = expanded,
            Err(_) if is_there && !is_glob(entry.as_os_str()) => {}
            Err(error) => return Err(error),
        }
        if is_there && !paths.contains(&literal) {
            paths.push(literal);
        }
        if restricts && paths.is_empty() {
            self.unmatched.push(origin.clone());
        }
        Ok(paths)
    }

    /// Expands a pattern that the user wrote.
    fn expand_all(
        &mut self,
        entry: &Path,
        restricts: bool,
        origin: &Origin,
    ) -> Result<Vec<PathBuf>> {
        let refusal = |cause| ErrorKind::Policy.because(format!("{origin}: {cause}"));
        let mut paths = Vec::new();
        for pattern in patterns::expand_braces(entry.as_os_str()).map_err(refusal)? {
            if let Some(cause) = patterns::problem(&pattern) {
                return Err(refusal(cause));
            }
            paths.extend(self.expand_one(pattern.as_ref(), restricts, origin)?);
        }
        Ok(paths)
    }

    /// Expands the variable and the globs of a pattern that has no braces.
    fn expand_one(
        &mut self,
        pattern: &Path,
        restricts: bool,
        origin: &Origin,
    ) -> Result<Vec<PathBuf>> {
        let (bases, rest) = match patterns::split_variable(pattern) {
            Some((name, rest)) => (self.directories_in(name, restricts, origin)?, rest),
            None => {
                let (base, rest) = self.caller.split(pattern, self.cwd);
                (vec![base.to_owned()], rest)
            }
        };
        let mut paths = Vec::new();
        for base in bases {
            if is_glob(rest.as_os_str()) {
                if restricts && !origin.is_built_in() {
                    self.globs.push((base.clone(), rest.into()));
                }
                let found = self.globber.expand(&base, rest);
                paths.extend(found.or_refuse(ErrorKind::Policy, origin)?);
            } else {
                paths.push(base.join(rest).components().collect());
            }
        }
        Ok(paths)
    }

    /// The places that the variable `name` stands for in a rule.
    fn directories_in(
        &self,
        name: &OsStr,
        restricts: bool,
        origin: &Origin,
    ) -> Result<Vec<PathBuf>> {
        let Some(value) = self.caller.env.get(name).filter(|value| !value.is_empty()) else {
            if restricts && !origin.is_built_in() {
                let cause = "that variable is not set, so the rule would cover nothing";
                return Err(ErrorKind::Policy.because(format!("{origin}: {cause}")));
            }
            return Ok(Vec::new());
        };
        if restricts {
            // It may be a list, as KUBECONFIG is.
            let listed = std::env::split_paths(value).filter(|it| it.as_os_str() != value);
            let named = listed.chain([value.into()]).filter(|it| !it.as_os_str().is_empty());
            return Ok(named.map(|path| self.caller.absolute(&path, self.cwd)).collect());
        }
        // A variable must not open the whole home, nor narrow a venv in the workspace.
        let dir = Path::new(value);
        if dir.is_absolute()
            && let Ok(real) = self.recorder.reading(dir).canonicalize()
            && self.caller.can_be_workspace(&real)
            && !real.starts_with(self.cwd)
        {
            return Ok(vec![dir.to_owned()]);
        }
        Ok(Vec::new())
    }
}
