//! Reading refs, from files or from reftables, as they are or as they would be after a change.

use super::read::{self, MAX_BYTES};
use super::{names, reftable};
use crate::policy::paths::Recorder;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// git follows no more symbolic refs than this.
const MAX_DEPTH: usize = 5;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Id(Vec<u8>),
    Name(Vec<u8>),
}

pub type Refs = BTreeMap<Vec<u8>, Target>;

/// Gives the contents of a file, if it is there.
pub type Contents<'a> = &'a dyn Fn(&Path) -> Option<Vec<u8>>;

/// The [`Contents`] of the host's files.
pub fn on_host(path: &Path) -> Option<Vec<u8>> {
    read::bytes(&Recorder::default(), path, MAX_BYTES).ok()?
}

impl Target {
    /// From a loose ref's `text`.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let line = text.strip_suffix(b"\n").unwrap_or(text);
        match line.strip_prefix(b"ref: ") {
            Some(name) => Some(Self::Name(name.into())),
            None => hex::decode(line).ok().filter(|id| [20, 32].contains(&id.len())).map(Self::Id),
        }
    }

    pub fn text(&self) -> Vec<u8> {
        match self {
            Self::Id(id) => hex::encode(id).into(),
            Self::Name(name) => [b"ref: ", &name[..]].concat(),
        }
    }
}

/// The refs in the text of a `packed-refs`.
pub fn packed(text: &[u8]) -> impl Iterator<Item = (&[u8], Target)> {
    text.split(|&byte| byte == b'\n').filter_map(|line| {
        let (id, name) = line.split_at(memchr::memchr(b' ', line)?);
        Some((&name[1..], Target::parse(id)?))
    })
}

/// The refs in the reftables of the git directory `dir`, if it has any.
pub fn in_tables(dir: &Path, contents: Contents) -> Option<Refs> {
    let list = contents(&dir.join("reftable/tables.list"))?;
    let mut refs = Refs::new();
    for name in String::from_utf8_lossy(&list).lines().filter(|name| names::is_table(name)) {
        let table = contents(&dir.join("reftable").join(name)).unwrap_or_default();
        for (name, target) in reftable::parse(&table).unwrap_or_default() {
            match target {
                Some(target) => refs.insert(name, target),
                None => refs.remove(&name),
            };
        }
    }
    Some(refs)
}

fn find(dir: &Path, name: &[u8], contents: Contents) -> Option<Target> {
    if let Some(mut refs) = in_tables(dir, contents) {
        return refs.remove(name);
    }
    if let Some(text) = contents(&dir.join(OsStr::from_bytes(name))) {
        return Target::parse(&text);
    }
    let all = contents(&dir.join("packed-refs"))?;
    let line = [b" ", name, b"\n"].concat();
    let at = memchr::memmem::find(&all, &line)?;
    Target::parse(all[..at].rsplit(|&byte| byte == b'\n').next()?)
}

/// The object that `HEAD` names in the git directory `dir`, whose other refs are in `common`.
pub fn head(dir: &Path, common: &Path, contents: Contents) -> Option<Vec<u8>> {
    let mut name = b"HEAD".to_vec();
    for _ in 0..=MAX_DEPTH {
        let own = [&b"HEAD"[..], b"refs/bisect/", b"refs/worktree/", b"refs/rewritten/"];
        let is_own = own.iter().any(|start| name.starts_with(start));
        match find(if is_own { dir } else { common }, &name, contents)? {
            Target::Id(id) => return Some(id),
            Target::Name(next) => name = next,
        }
    }
    None
}

/// The refs of the git directory `dir` that are not in its `packed-refs`.
pub fn unpacked(dir: &Path) -> std::io::Result<Refs> {
    if let Some(refs) = in_tables(dir, &on_host) {
        return Ok(refs);
    }
    let mut refs = Refs::new();
    let mut pending = vec![dir.join("refs"), dir.join("HEAD")];
    while let Some(path) = pending.pop() {
        if path.symlink_metadata().is_ok_and(|meta| meta.is_dir()) {
            pending.extend(path.read_dir()?.flatten().map(|entry| entry.path()));
        } else if let Some(target) = on_host(&path).and_then(|text| Target::parse(&text))
            && let Ok(name) = path.strip_prefix(dir)
            && name.extension().is_none_or(|it| it != "lock")
        {
            refs.insert(name.as_os_str().as_bytes().into(), target);
        }
    }
    Ok(refs)
}
