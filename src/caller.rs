//! The changes to the host that resolving a policy calls for, and cannot make itself.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::paths::Resolver;
use stockade_policy::text::quoted;
use stockade_policy::{Caller, Policy, Variables, own_directories};

/// The calling process, with a cache that is written. Its variables are read unless they are given.
pub fn current(env: Option<Arc<Variables>>) -> Result<Caller> {
    let mut caller = Caller::current(env)?;
    caller.cache.write = Some(write_cache_entry);
    Ok(caller)
}

fn write_cache_entry(entry: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = entry.parent().unwrap_or(entry);
    fs::create_dir_all(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    file.persist(entry)?;
    Ok(())
}

/// Makes those of stockade's own files that a run could otherwise make first. Returns whether
/// there were any: the policy must then be resolved again.
pub fn make_own_files(policy: &Policy) -> Result<bool> {
    let mut resolver = Resolver::default();
    for path in &policy.files.unmade {
        let is_this = |dir: &PathBuf| resolver.resolve(dir).is_ok_and(|at| at.path == *path);
        let made = if own_directories().iter().any(is_this) {
            fs::create_dir_all(path)
        } else {
            fs::File::options().append(true).create(true).open(path).map(drop)
        };
        made.or_refuse(ErrorKind::Setup, format_args!("cannot make {}", quoted(path)))?;
    }
    Ok(!policy.files.unmade.is_empty())
}
