//! The changes to the host that resolving a policy calls for, and cannot make itself.

use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::paths::{Recorder, Resolver, is_missing};
use stockade_policy::project::used_profiles;
use stockade_policy::text::quoted;
use stockade_policy::{Caller, Policy, Variables, own_directories};

const CACHE_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);
const PRUNED_EVERY: usize = 64;

/// The calling process, with a cache that is written. Its variables are read unless they are given.
pub fn current(env: Option<Arc<Variables>>) -> Result<Caller> {
    let mut caller = Caller::current(env)?;
    caller.cache.write = Some(write_cache_entry);
    Ok(caller)
}

/// Makes `dir`, and those above it, for this user alone. It makes no home, and nothing in another's.
pub fn make_own_directory(dir: &Path) -> io::Result<()> {
    let home = stockade_policy::accounts::home_dir();
    let is_own = |meta: fs::Metadata| meta.uid() == rustix::process::geteuid().as_raw();
    if dir.starts_with(&home) && !home.metadata().is_ok_and(is_own) {
        return Err(io::Error::other(format!(
            "{} is not your own home; set XDG_STATE_HOME",
            quoted(home)
        )));
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

fn write_cache_entry(entry: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = entry.parent().unwrap_or(entry);
    make_own_directory(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    let is_new = !entry.exists();
    file.persist(entry)?;
    if is_new { prune_cache(dir) } else { Ok(()) }
}

/// Removes the entries that have not been written for a long time. Each workspace can have one.
fn prune_cache(dir: &Path) -> io::Result<()> {
    for entry in dir.read_dir()?.flatten() {
        let is_old = |meta: fs::Metadata| {
            meta.modified().is_ok_and(|it| it.elapsed().is_ok_and(|age| age > CACHE_LIFE))
        };
        if entry.metadata().is_ok_and(is_old) {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// Returns whether the policy must now be resolved again.
pub fn prepare_host(policy: &Policy) -> Result<bool> {
    let project = &policy.project;
    make_own_files(policy)?;
    for home in &policy.git.homes {
        let doing = format_args!(
            "cannot make {}, where git's private state is kept; set XDG_STATE_HOME",
            quoted(&home.dir)
        );
        stockade_git::private::make_places(home).or_refuse(ErrorKind::Setup, doing)?;
    }
    // Where there is nowhere to keep the list, a profile is still safe from the runs that name it.
    let _ = remember_profiles(&project.new_profiles);
    // A layer gives a run its own copy of whatever it writes.
    let shared = if policy.is_staged { &[][..] } else { &project.shared_files };
    for names in shared {
        match crate::project::unshare(names) {
            Err(error) if is_missing(&error) => {}
            done => done.or_refuse(
                ErrorKind::Setup,
                "cannot copy a file that is hard-linked to one outside the grants",
            )?,
        }
    }
    Ok(!policy.files.unmade.is_empty() || !shared.is_empty())
}

/// Makes the stores that a run could see appear. Returns whether the policy must now be resolved again.
pub fn make_stores(policy: &Policy) -> bool {
    let mut has_made = false;
    for (dir, _) in policy.stores() {
        if policy.files.is_readable(&dir) && !dir.exists() {
            has_made |= make_own_directory(&dir).is_ok();
        }
    }
    has_made
}

fn remember_profiles(profiles: &[PathBuf]) -> io::Result<()> {
    if profiles.is_empty() {
        return Ok(());
    }
    make_own_directory(&used_profiles::state_dir())?;
    let list = used_profiles::list_file();
    let file = fs::File::options().read(true).append(true).create(true).open(&list)?;
    file.lock()?;
    let known = used_profiles::read(&Recorder::default());
    let mut added = Vec::from_iter(profiles.iter().filter(|it| !known.contains(it)));
    // Each costs a look at every launch, so those that have gone are dropped now and then.
    if (known.len() + added.len()) / PRUNED_EVERY > known.len() / PRUNED_EVERY {
        added.extend(known.iter().filter(|path| path.exists()));
        file.set_len(0)?;
    }
    (&file).write_all(&Vec::from_iter(
        added.iter().flat_map(|it| it.as_os_str().as_bytes().iter().copied().chain([0])),
    ))
}

/// Makes those of stockade's own files that a run could otherwise make first.
fn make_own_files(policy: &Policy) -> Result<()> {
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
    Ok(())
}
