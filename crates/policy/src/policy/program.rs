//! The program that a command starts with.

use super::exec::{self, Interpreter};
use super::paths::{Kind, Node, Recorder, Resolver};
use super::{Access, Environment, Policy, Request, digest, links};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::profile::{Digest, Layer};
use crate::text::quoted;
use crate::verdict::{Denial, Operation};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Debug, Clone)]
pub struct Program {
    /// Absolute, with links kept: a virtual environment's python finds its home by this path.
    pub path: PathBuf,
    /// The digest, and the file that must still be at `path` when the command starts.
    pub checked: Option<(Digest, Node)>,
    pub is_pinned: bool,
    /// Known only for a pinned program.
    pub is_script: bool,
    /// It is in the run's own home, and not on the host at `path`.
    pub is_in_home: bool,
}

impl Policy {
    /// Finds the program called `name`. With `has_own_files`, the sandbox may already hold files
    /// that the host does not, in scratch or in a stage.
    pub fn program(
        &self,
        name: &OsStr,
        cwd: &Path,
        has_own_files: bool,
        needs_digest: bool,
    ) -> Result<Program> {
        let path = exec::find_or(name, cwd, &self.env, |path| self.in_kept_home(path).is_some())?;
        let stored = self.in_kept_home(&path).filter(|_| self.exec.allow.is_none());
        let is_in_home = stored.is_some()
            || has_own_files && self.in_own_home(&path).is_some() && !path.exists();
        let at =
            Resolver::default().resolve(&path).or_refuse(ErrorKind::NotRunnable, quoted(name))?;
        let mut program =
            Program { path, checked: None, is_pinned: false, is_script: false, is_in_home };
        // Its links can lead to what exists only inside.
        if stored.is_some() && !self.exec.pins.contains_key(&at.path) {
            return Ok(program);
        }
        let access = self.files.access(&at.path);
        let may_differ = access == Some(Access::Scratch)
            || access == Some(Access::Write) && (self.is_staged || at.node.is_none());
        if has_own_files && may_differ && self.exec.allow.is_none() {
            return Ok(program);
        }
        match at.node.map(|node| node.kind) {
            Some(Kind::File) => {}
            Some(_) => {
                return Err(
                    ErrorKind::NotRunnable.because(format!("{} is not a file", quoted(name)))
                );
            }
            None => {
                return Err(ErrorKind::NotFound.because(format!("{}: no such file", quoted(name))));
            }
        }
        if !self.allows(Operation::Exec, &at) {
            self.require(&program.path)?;
        }
        if access == Some(Access::Write) {
            self.refuse_hidden_interpreter(&at.path, cwd)?;
        }
        if let Some(pin) = self.exec.pins.get(&at.path) {
            program.checked = Some((pin.digest, pin.node));
            program.is_pinned = true;
            program.is_script =
                matches!(exec::interpreter(&at.path), Some(Interpreter::Script(..)));
        } else if needs_digest {
            program.checked = Some(
                digest::of_file(&at.path, self.caller.cache)
                    .or_refuse(ErrorKind::NotRunnable, quoted(name))?,
            );
        }
        Ok(program)
    }

    /// Fails unless this ceiling can read every program that a request lists or pins. Resolving
    /// the request reads them, and a refusal would tell of their digests and first lines.
    pub(super) fn admit_named_programs(
        &self,
        layers: &[Arc<Layer>],
        request: &Request,
        recorder: &Recorder,
    ) -> Result<()> {
        let tables = layers.iter().map(|layer| &layer.profile.exec);
        let listed = tables.flat_map(|it| it.allow.iter().flatten().chain(it.pins.keys()));
        if listed.clone().next().is_none() && request.pin.is_none() {
            return Ok(());
        }
        let cwd = links::working_directory(&self.caller, request.cwd.as_deref(), recorder)?;
        let mut named = Vec::from_iter(listed.map(|entry| self.caller.absolute(entry, &cwd)));
        if let Some((name, _)) = &request.pin {
            let env = Environment::resolve(layers, &self.caller)?;
            named.push(exec::find(name, &cwd, &env)?);
        }
        for path in named {
            if let Ok(real) = path.canonicalize()
                && !self.files.is_readable(&real)
                && !self.exec.pins.contains_key(&real)
            {
                let cause =
                    format!("the program {} is not readable under the ceiling", quoted(path));
                return Err(ErrorKind::Ceiling.because(cause));
            }
        }
        Ok(())
    }

    /// The path and digest of the program called `name`, as `[exec].pins` would list them.
    pub fn pin(&self, name: &OsStr) -> Result<(PathBuf, Digest)> {
        let path = exec::find(name, &self.cwd, &self.env)?;
        if !path.is_file() {
            return Err(ErrorKind::NotFound.because(format!("{} is not a file", quoted(name))));
        }
        let (digest, _) = digest::of_file(&path, self.caller.cache)
            .or_refuse(ErrorKind::NotRunnable, quoted(name))?;
        Ok((path, digest))
    }

    /// An earlier run can have made `program`, and without mounts the kernel would load whatever it names.
    fn refuse_hidden_interpreter(&self, program: &Path, cwd: &Path) -> Result<()> {
        const MOST_NESTED: usize = 6;
        let mut path = program.to_owned();
        for _ in 0..MOST_NESTED {
            let Some(Interpreter::Loader(next) | Interpreter::Script(next, _)) =
                exec::interpreter(&path)
            else {
                break;
            };
            let Some(real) = cwd.join(next).canonicalize().ok().filter(|it| it.is_file()) else {
                break;
            };
            if matches!(self.files.access(&real), Some(Access::Deny | Access::Mask)) {
                return self.require(&real);
            }
            path = real;
        }
        Ok(())
    }

    fn require(&self, path: &Path) -> Result<()> {
        let verdict = self
            .judge_path(Operation::Exec, path)
            .or_refuse(ErrorKind::NotRunnable, quoted(path))?;
        if verdict.allowed {
            return Ok(());
        }
        let mut message = format!("{} may not run (rule: {})", quoted(path), verdict.rule);
        if let Some(hint) = &verdict.hint {
            message += &format!("; allow it with {hint}");
        }
        let denial = Denial::new(Operation::Exec, verdict);
        Err(ErrorKind::NotAllowed.because(message).with_denials([denial]))
    }

    /// Explains why the kernel would not execute `program`.
    pub fn exec_failure(&self, program: &Program, error: io::Error) -> Error {
        let path = quoted(&program.path);
        let is_missing = error.kind() == io::ErrorKind::NotFound;
        // A session had none of its own where the host's is hidden.
        if (is_missing || error.kind() == io::ErrorKind::PermissionDenied)
            && self.in_own_home(&program.path).is_some()
            && program.path.is_file()
            && let Err(refusal) = self.require(&program.path)
        {
            return refusal;
        }
        let cause = match exec::interpreter(&program.path) {
            _ if error.raw_os_error() == Some(libc::ESTALE) => {
                return ErrorKind::DigestMismatch
                    .because(format!("{path} changed after it was checked"));
            }
            None if is_missing => {
                return ErrorKind::NotFound.because(format!("{path}: no such file"));
            }
            Some(Interpreter::Loader(needed) | Interpreter::Script(needed, _)) if is_missing => {
                match self.require(&needed) {
                    _ if !needed.exists() => {
                        format!("its interpreter {} does not exist", quoted(needed))
                    }
                    Err(refusal) => format!("its interpreter {refusal}"),
                    Ok(()) => error.to_string(),
                }
            }
            None if error.raw_os_error() == Some(libc::ENOEXEC) => {
                format!("{error}; a script needs a #! line")
            }
            _ if rustix::fs::access(&program.path, rustix::fs::Access::EXEC_OK).is_err() => {
                format!("{error}; it needs `chmod +x`")
            }
            _ => error.to_string(),
        };
        ErrorKind::NotRunnable.because(format!("cannot run {path}: {cause}")).with_source(error)
    }
}
