//! Checking the two files of a git directory whose contents decide what a later `git` obeys.

use super::cache;
use super::git::{GitWrite, common_dir, setting};
use rustix::fs::{Mode, OFlags};
use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// No index that git can work with comes near this.
pub const MAX_BYTES: u64 = 1 << 30;
const GITLINK: u32 = 0o160000;
const SPARSE_DIRECTORY: u32 = 0o040000;

/// An entry of an index that can make git enter another repository.
#[derive(PartialEq, Eq, Hash)]
enum Entrance {
    Submodule(Vec<u8>),
    /// A directory and its tree, which git expands into entries that are not seen here.
    Sparse(Vec<u8>, Vec<u8>),
}

/// Whether `contents` may replace `path`, the `HEAD` or index of a git directory.
pub fn may_replace(path: &Path, kind: GitWrite, contents: &[u8]) -> bool {
    if kind == GitWrite::Head {
        let is_hash =
            |id: &[u8]| [40, 64].contains(&id.len()) && id.iter().all(u8::is_ascii_hexdigit);
        return contents.starts_with(b"ref: refs/") || is_hash(contents.trim_ascii_end());
    }
    let dir = path.parent().unwrap_or(path);
    let hash_len = hash_len(dir);
    // An index that ends in this extension can send git to entries other than those read here.
    let has_offsets = [32 + hash_len, 12 + 2 * hash_len].iter().any(|&from_end| {
        contents.len().checked_sub(from_end).is_some_and(|at| contents[at..].starts_with(b"EOIE"))
    });
    // A split index leaves out the name of an entry that it replaces.
    let is_plain = |new: &HashSet<_>| !has_offsets && !new.contains(&Entrance::Submodule(vec![]));
    let new = entrances(contents, hash_len).filter(is_plain);
    new.is_some_and(|new| new.is_empty() || new.is_subset(&standing(dir)))
}

/// The paths of the submodules in the index of the git directory `dir`.
pub fn submodules(dir: &Path) -> Vec<PathBuf> {
    let list = || {
        let paths = standing(dir).into_iter().filter_map(|entrance| match entrance {
            Entrance::Submodule(path) => Some(path),
            Entrance::Sparse(..) => None,
        });
        Vec::from_iter(paths).join(&0)
    };
    let Some(file) = open(dir) else { return Vec::new() };
    // Remembered, so that a launch does not cost more in a larger checkout.
    let listed = cache::recall_or("submodules", dir, &file, || Ok(list()))
        .map_or_else(|_| list(), |(listed, _)| listed);
    let paths = listed.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    paths.map(|path| OsString::from_vec(path.into()).into()).collect()
}

fn open(dir: &Path) -> Option<File> {
    // An earlier run may have made the directory, and put a pipe in the index's place.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(super::witness::reading(&dir.join("index")), flags, Mode::empty())
        .ok()
        .map(File::from)
}

fn standing(dir: &Path) -> HashSet<Entrance> {
    let mut index = Vec::new();
    if let Some(file) = open(dir) {
        let length = file.metadata().map_or(0, |meta| meta.len().min(MAX_BYTES));
        index.reserve(length as usize);
        let _ = file.take(length).read_to_end(&mut index);
    }
    entrances(&index, hash_len(dir)).unwrap_or_default()
}

fn hash_len(dir: &Path) -> usize {
    let formats = setting(&common_dir(dir).join("config"), "objectformat");
    if formats.contains(&"sha256".into()) { 32 } else { 20 }
}

/// Reads an index as gitformat-index(5) lays it out.
fn entrances(index: &[u8], hash_len: usize) -> Option<HashSet<Entrance>> {
    let word = |at: usize| Some(u32::from_be_bytes(index.get(at..at + 4)?.try_into().ok()?));
    let version =
        word(4).filter(|version| index.starts_with(b"DIRC") && (2..=4).contains(version))?;
    let (mut found, mut name, mut at) = (HashSet::new(), Vec::new(), 12);
    for _ in 0..word(8)? {
        let (start, mode, flags) = (at, word(at + 24)?, word(at + 38 + hash_len)? & 0xffff);
        at += 42 + hash_len + if flags & 0x4000 == 0 { 0 } else { 2 };
        // Version 4 says how much of the last name to drop.
        let dropped = if version == 4 { varint(index, &mut at)? } else { name.len() };
        name.truncate(name.len().checked_sub(dropped)?);
        let rest = std::ffi::CStr::from_bytes_until_nul(index.get(at..)?).ok()?.to_bytes();
        name.extend(rest);
        // git trusts the stated length, so any other would make it read different entries.
        if name.len() >= 0xfff || name.len() != (flags & 0xfff) as usize {
            return None;
        }
        at += rest.len() + 1;
        if version != 4 {
            at = start + (at - start).next_multiple_of(8);
        }
        found.extend(match mode & 0o170000 {
            GITLINK => Some(Entrance::Submodule(name.clone())),
            SPARSE_DIRECTORY => {
                Some(Entrance::Sparse(name.clone(), index[start + 40..][..hash_len].to_vec()))
            }
            _ => None,
        });
    }
    Some(found)
}

fn varint(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *bytes.get(*at)?;
        (value, *at) = (value + usize::from(byte & 0x7f), *at + 1);
        if byte < 0x80 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}
