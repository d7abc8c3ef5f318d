//! What `PATH` picks outside is what runs inside. A shell that cannot find a program goes on to the
//! next of that name, and says nothing.

use super::{PLACES, is_in, is_shared};
use crate::error::Result;
use crate::policy::caller::Caller;
use crate::policy::exec::{Interpreter, interpreter};
use crate::policy::grants::Grants;
use crate::policy::links::Suspicion;
use crate::policy::paths::{Kind, Node, Resolved, is_settled, is_within, parents};
use crate::policy::project::stored;
use crate::policy::{Access, Files};
use crate::profile::Origin;
use crate::text::quoted;
use crate::verdict::Flag;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// The entry of the rules that are made here.
pub(crate) const ON_PATH: &str = "PATH";
/// Every policy that follows `PATH` has these.
const SYSTEM: [&str; 5] = ["/usr", "/bin", "/sbin", "/lib", "/nix/store"];
/// It changes where links in the system's directories lead.
const ALTERNATIVES: &str = "/etc/alternatives";

/// Each directory of `search` that exists, as it is written and as it really is.
pub(crate) fn directories(grants: &mut Grants, search: &OsStr) -> Vec<(PathBuf, Resolved)> {
    // Under WSL these are Windows's, whose programs cannot run inside.
    let is_drive =
        |dir: &Path| dir.starts_with("/mnt") && dir.iter().nth(2).is_some_and(|it| it.len() == 1);
    let mut found = Vec::new();
    for dir in std::env::split_paths(search).filter(|dir| dir.is_absolute() && !is_drive(dir)) {
        if let Some(at) = grants.look_up(&dir)
            && at.node.is_some_and(|node| node.kind == Kind::Directory)
        {
            found.push((dir, at));
        }
    }
    found
}

/// Grants `directories`, and the programs that the links and scripts in them lead to.
pub(crate) fn grant(grants: &mut Grants, directories: &[(PathBuf, Resolved)]) -> Result<()> {
    let (caller, cwd) = (grants.caller, grants.cwd);
    let mut searched = Vec::new();
    for (dir, at) in directories {
        let is_shown = grants.shows(&at.path);
        // Only the last part of the way can lead to a directory that is not meant for programs.
        let is_diverted = dir.file_name() != at.path.file_name()
            || grants.planted_link_on(at, Suspicion::Checkouts).is_some();
        if grants.is_untrusted(&at.path)
            || !grants.is_unruled(&at.path)
            || !is_shown && (is_diverted || !is_narrow(caller, cwd, &at.path))
        {
            continue;
        }
        let is_listed_by_entry = is_in(&PLACES.extensible, caller, &at.path);
        if !is_shown && !is_listed_by_entry {
            show(grants, installation_around(caller, cwd, &at.path))?;
        }
        if !at.links.is_empty() && !is_listed_by_entry {
            show(grants, dir)?;
        }
        // A run in another project can have made any link there.
        let mut above = parents(&at.path).skip(1).take(2).filter(|it| caller.can_be_workspace(it));
        if is_systems(&at.path) || !above.any(|it| grants.has(it, ".git")) {
            searched.push(at.path.clone());
        }
    }
    searched.sort();
    searched.dedup();
    for lead in leads(grants, &searched) {
        let Some(at) = grants.look_up(&lead).filter(|at| at.node.is_some()) else { continue };
        if grants.is_unruled(&at.path)
            && grants.planted_link_on(&at, Suspicion::Checkouts).is_none()
        {
            let named = installation_of(caller, cwd, &lead);
            for whole in [installation_of(caller, cwd, &at.path), named] {
                if grants.look_up(whole).is_some_and(|it| !grants.shows(&it.path)) {
                    show(grants, whole)?;
                }
            }
            grants.keep_links(at.links);
        }
    }
    Ok(())
}

fn show(grants: &mut Grants, path: &Path) -> Result<()> {
    grants.add(path, Access::Read, Origin::of_system(ON_PATH), true)
}

fn is_systems(path: &Path) -> bool {
    SYSTEM.iter().any(|dir| is_within(path, dir.as_ref()))
}

/// Whether `dir` can be shown without showing much that is no program.
fn is_narrow(caller: &Caller, cwd: &Path, dir: &Path) -> bool {
    dir.iter().count() > 2
        && caller.can_be_workspace(dir)
        && !is_shared(caller, dir)
        && !cwd.starts_with(dir)
}

/// The installation that the directory of programs `dir` is part of, or else `dir`.
fn installation_around<'a>(caller: &Caller, cwd: &Path, dir: &'a Path) -> &'a Path {
    let is_installation = |top: &&Path| {
        let has = |name: &str| top.join(name).exists();
        let is_prefix = (dir.ends_with("bin") || dir.ends_with("sbin"))
            && PLACES.installation.iter().any(|name| has(name));
        (is_prefix && !has(".git") || top.ends_with("node_modules")) && is_narrow(caller, cwd, top)
    };
    dir.parent().filter(is_installation).unwrap_or(dir)
}

/// All that the file `program` is likely to need beside it. That may be only the file.
pub(crate) fn installation_of<'a>(caller: &Caller, cwd: &Path, program: &'a Path) -> &'a Path {
    if let Some(packages) = program.ancestors().filter(|it| it.ends_with("node_modules")).last() {
        return packages;
    }
    let dir = program.parent().unwrap_or(program);
    let around = installation_around(caller, cwd, dir);
    let is_application =
        dir.starts_with("/opt") || dir.starts_with(caller.home.join(".local/share"));
    if around != dir || is_application && is_narrow(caller, cwd, dir) && !dir.join(".git").exists()
    {
        around
    } else {
        program
    }
}

/// What [`leads`] found, and the ctime of each directory then.
#[derive(Serialize, Deserialize)]
struct Leads {
    stamps: Vec<i64>,
    #[serde(with = "stored::paths")]
    paths: Vec<PathBuf>,
}

/// The links in `dirs` that lead out of the system, and the interpreters outside it that their
/// scripts name. There is one for each directory that is led to.
fn leads(grants: &Grants, dirs: &[PathBuf]) -> Vec<PathBuf> {
    let began = SystemTime::now();
    let stamp = |dir: &Path| {
        let meta = grants.recorder.reading(dir).metadata();
        meta.map_or(0, |meta| Node::stamp(meta.ctime(), meta.ctime_nsec()))
    };
    let watched = dirs.iter().map(PathBuf::as_path).chain([ALTERNATIVES.as_ref()]);
    let stamps = Vec::from_iter(watched.map(stamp));
    let key = format!("PATH {dirs:?}");
    let cache = grants.caller.cache;
    if let Some(bytes) = cache.read(key.as_bytes())
        && let Ok(known) = postcard::from_bytes::<Leads>(&bytes)
        && known.stamps == stamps
    {
        return known.paths;
    }
    let mut by_place = BTreeMap::new();
    for dir in dirs {
        for entry in dir.read_dir().into_iter().flatten().flatten() {
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            for lead in leads_of(entry.path(), is_link) {
                let place = lead.read_link().map_or(lead.clone(), |text| dir.join(text));
                by_place
                    .insert(installation_of(grants.caller, "/".as_ref(), &place).to_owned(), lead);
            }
        }
    }
    let found = Leads { stamps, paths: by_place.into_values().collect() };
    if found.stamps.iter().all(|&stamp| stamp == 0 || is_settled(stamp, began))
        && let Ok(bytes) = postcard::to_vec(&found)
    {
        cache.store(key.as_bytes(), &bytes);
    }
    found.paths
}

fn leads_of(path: PathBuf, is_link: bool) -> Vec<PathBuf> {
    let is_packaged = |path: &Path| is_systems(path) && !path.starts_with("/usr/local");
    if !is_link && is_packaged(&path) {
        return Vec::new();
    }
    let Some(real) = path.canonicalize().ok().filter(|it| !is_packaged(it) && is_program(it))
    else {
        return Vec::new();
    };
    let mut leads = Vec::new();
    if !is_systems(&real) && real.parent() != path.parent() {
        leads.push(path);
    }
    if let Some(Interpreter::Script(program, _)) = interpreter(&real)
        && program.is_absolute()
        && !is_systems(&program)
        && is_program(&program)
    {
        leads.push(program);
    }
    leads
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|meta| meta.is_file() && meta.mode() & 0o111 != 0)
}

/// Tells of each of `directories` that is hidden, where another program would then run in silence.
pub(crate) fn shadowed(
    caller: &Caller,
    files: &Files,
    directories: &[(PathBuf, Resolved)],
) -> Vec<String> {
    let mut notes = Vec::new();
    for (index, (dir, at)) in directories.iter().enumerate() {
        if files.is_readable(&at.path) || is_in(&PLACES.extensible, caller, &at.path) {
            continue;
        }
        let later = || directories[index + 1..].iter().filter(|it| files.is_readable(&it.1.path));
        let names = dir.read_dir().into_iter().flatten().flatten().map(|it| it.file_name());
        let pairs = names.filter(|name| is_program(&dir.join(name))).filter_map(|name| {
            Some((dir.join(&name), later().map(|it| it.0.join(&name)).find(|it| is_program(it))?))
        });
        if let Some((hidden, other)) = pairs.min() {
            notes.push(format!(
                "{} is on PATH and is hidden, so inside that name runs {}; show it with {}",
                quoted(hidden),
                quoted(other),
                Flag::Read.with(&at.path)
            ));
        }
    }
    notes
}
