//! Which files may be executed, and finding the program that a command names.

use super::cache::Cache;
use super::caller::Caller;
use super::digest;
use super::env::Environment;
use super::paths::Node;
use crate::error::{Context, ErrorKind, Result};
use crate::profile::{Digest, Layer, Origin};
use crate::text::quoted;
use elf::{ElfStream, abi::PT_INTERP, endian::AnyEndian};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Why a file may be executed.
#[derive(Debug, Clone)]
pub struct Allowed {
    pub origin: Origin,
    /// The dynamic loader may load allowed programs, but not be run as one.
    pub(crate) is_loader: bool,
}

/// A file whose digest has been checked.
#[derive(Debug, Clone)]
pub struct Pin {
    pub digest: Digest,
    pub node: Node,
    pub origin: Origin,
}

#[derive(Debug, Clone, Default)]
pub struct Exec {
    /// By real path. Absent means anything readable.
    pub allow: Option<BTreeMap<PathBuf, Allowed>>,
    /// By real path.
    pub pins: BTreeMap<PathBuf, Pin>,
    /// The listed paths as written. Neither they nor the links in them may be changed by the run.
    pub(super) named: Vec<PathBuf>,
}

/// What the kernel starts in order to run a file.
pub(crate) enum Interpreter {
    Loader(PathBuf),
    /// The program of a `#!` line, and its argument.
    Script(PathBuf, String),
}

impl Exec {
    /// Whether the list, if there is one, lets the real path `path` be run as a program.
    pub fn lists(&self, path: &Path) -> bool {
        self.allow.as_ref().is_none_or(|allow| allow.get(path).is_some_and(|it| !it.is_loader))
    }

    pub(super) fn resolve(
        layers: &[Arc<Layer>],
        caller: &Caller,
        cwd: &Path,
        env: &Environment,
    ) -> Result<Self> {
        let mut exec = Self::default();
        for layer in layers {
            let listed = &layer.profile.exec;
            if listed.allow.is_some() {
                exec.allow.get_or_insert_default();
            }
            for (index, entry) in listed.allow.iter().flatten().enumerate() {
                let origin = layer.origin("exec.allow", index, entry);
                exec.allow_with_interpreters(caller.absolute(entry, cwd), &origin, cwd, env)?;
            }
            for (index, (entry, &digest)) in listed.pins.iter().enumerate() {
                exec.pin(
                    caller.absolute(entry, cwd),
                    digest,
                    layer.origin("exec.pins", index, entry),
                    caller.cache,
                )?;
            }
        }
        Ok(exec)
    }

    fn allow_with_interpreters(
        &mut self,
        path: PathBuf,
        origin: &Origin,
        cwd: &Path,
        env: &Environment,
    ) -> Result<()> {
        let mut pending = vec![(path, false)];
        while let Some((path, is_loader)) = pending.pop() {
            let real = path.canonicalize().ok().filter(|real| real.is_file()).ok_or_else(|| {
                let fix = "list files by their paths, not by bare names";
                ErrorKind::Policy
                    .because(format!("{origin}: {} is not a file; {fix}", quoted(&path)))
            })?;
            let allow = self.allow.get_or_insert_default();
            if allow.get(&real).is_some_and(|known| is_loader || !known.is_loader) {
                continue;
            }
            allow.insert(real.clone(), Allowed { origin: origin.clone(), is_loader });
            self.named.push(path);
            match interpreter(&real) {
                Some(Interpreter::Loader(loader)) => pending.push((loader, true)),
                Some(Interpreter::Script(program, argument)) => {
                    let mut words = argument.split_whitespace();
                    let through_env =
                        words.find(|word| !word.starts_with('-') && !word.contains('='));
                    if let Some(name) = through_env
                        && program.ends_with("env")
                        && let Ok(path) = find(name.as_ref(), cwd, env)
                    {
                        pending.push((path, false));
                    }
                    pending.push((cwd.join(program), false));
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Checks that the file at `path` has the digest `expected`.
    pub(super) fn pin(
        &mut self,
        path: PathBuf,
        expected: Digest,
        origin: Origin,
        cache: Cache,
    ) -> Result<()> {
        let cannot = format!("{origin}: cannot check {}", quoted(&path));
        let real = path.canonicalize().or_refuse(ErrorKind::Policy, &cannot)?;
        if !real.is_file() {
            return Err(ErrorKind::Policy.because(format!("{cannot}: it is not a file")));
        }
        let (digest, node) =
            digest::of_file(&real, cache).or_refuse(ErrorKind::DigestMismatch, &cannot)?;
        if digest != expected {
            return Err(ErrorKind::DigestMismatch
                .because(format!("{} is {digest}, but {origin} pins {expected}", quoted(&path))));
        }
        self.pins.insert(real, Pin { digest, node, origin });
        self.named.push(path);
        Ok(())
    }
}

/// The absolute path of the program called `name`, found as execvp(3) would find it.
pub fn find(name: &OsStr, cwd: &Path, env: &Environment) -> Result<PathBuf> {
    find_or(name, cwd, env, |_| false)
}

/// The same, where the run has a program of its own at each path that `is_own`.
pub(super) fn find_or(
    name: &OsStr,
    cwd: &Path,
    env: &Environment,
    is_own: impl Fn(&Path) -> bool,
) -> Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Ok(cwd.join(name).components().collect());
    }
    let search = env.get("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref());
    let files = std::env::split_paths(search).map(|dir| cwd.join(dir).join(name));
    let mut files = files.filter(|path| path.is_file() || is_own(path)).peekable();
    let first = files.peek().cloned();
    let executable = files
        .find(|path| rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok() || is_own(path));
    if let Some(path) = executable.or(first) {
        return Ok(path);
    }
    let fix = if name.as_bytes().contains(&b' ') {
        "; there is no shell, so give each argument as a word of its own"
    } else if cwd.join(name).is_file() {
        "; for the file here, put ./ before it"
    } else {
        ""
    };
    Err(ErrorKind::NotFound.because(format!("{}: not found in PATH{fix}", quoted(name))))
}

/// The interpreter that the file at `path` names, if it names one.
pub(crate) fn interpreter(path: &Path) -> Option<Interpreter> {
    let file = File::open(path).ok()?;
    let read = |offset: u64| {
        let mut bytes = vec![0; 256];
        let length = file.read_at(&mut bytes, offset).ok()?;
        let end = bytes[..length].iter().position(|byte| b"\0\n".contains(byte));
        bytes.truncate(end.unwrap_or(length));
        Some(bytes)
    };
    if let Some(line) = read(0)?.strip_prefix(b"#!") {
        let line = String::from_utf8_lossy(line);
        let line = line.trim_matches([' ', '\t']);
        let (program, argument) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        return Some(Interpreter::Script(program.into(), argument.into()));
    }
    let elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    let segment = elf.segments().iter().find(|segment| segment.p_type == PT_INTERP)?;
    Some(Interpreter::Loader(OsStr::from_bytes(&read(segment.p_offset)?).into()))
}
