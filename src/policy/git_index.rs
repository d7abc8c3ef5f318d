//! Checking the two files of a git directory whose contents decide what a later `git` obeys.

use super::git::{GitWrite, setting};
use std::collections::HashSet;
use std::path::Path;

/// No index that git can work with comes near this.
pub const MAX_BYTES: u64 = 1 << 30;
const GITLINK: u32 = 0o160000;

/// Whether `contents` may replace `path`, the `HEAD` or index of a git directory.
pub fn may_replace(path: &Path, kind: GitWrite, contents: &[u8]) -> bool {
    if kind == GitWrite::Head {
        let is_hash =
            |id: &[u8]| [40, 64].contains(&id.len()) && id.iter().all(u8::is_ascii_hexdigit);
        return contents.starts_with(b"ref: refs/") || is_hash(contents.trim_ascii_end());
    }
    let dir = path.parent().unwrap_or(path);
    let common = if dir.join("commondir").exists() { dir.join("../..") } else { dir.to_owned() };
    let is_sha256 = setting(&common.join("config"), "objectformat").contains(&"sha256".into());
    let hash_len = if is_sha256 { 32 } else { 20 };
    match submodules(contents, hash_len) {
        Some(new) if new.is_empty() => true,
        Some(new) => {
            let old = std::fs::read(path).ok().and_then(|old| submodules(&old, hash_len));
            old.is_some_and(|old| new.is_subset(&old))
        }
        None => false,
    }
}

/// The paths of the submodules in an index, as gitformat-index(5) lays it out.
fn submodules(index: &[u8], hash_len: usize) -> Option<HashSet<Vec<u8>>> {
    let word = |at: usize| Some(u32::from_be_bytes(index.get(at..at + 4)?.try_into().ok()?));
    let version =
        word(4).filter(|version| index.starts_with(b"DIRC") && (2..=4).contains(version))?;
    let (mut found, mut name, mut at) = (HashSet::new(), Vec::new(), 12);
    for _ in 0..word(8)? {
        let (start, mode, flags) = (at, word(at + 24)?, word(at + 38 + hash_len)? & 0xffff);
        at += 42 + hash_len + if flags & 0x4000 == 0 { 0 } else { 2 };
        // Version 4 says how much of the last name to drop.
        let mut dropped = if version == 4 { 0 } else { name.len() };
        while version == 4 {
            let byte = *index.get(at)?;
            (dropped, at) = (dropped + usize::from(byte & 0x7f), at + 1);
            if byte < 0x80 {
                break;
            }
            dropped = (dropped + 1).checked_mul(0x80).filter(|&bytes| bytes <= name.len())?;
        }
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
        if mode & 0o170000 == GITLINK {
            found.insert(name.clone());
        }
    }
    // An index that ends in this extension can send git to entries other than those read here.
    let last_extension =
        index.len().checked_sub(12 + 2 * hash_len).and_then(|at| index.get(at..at + 4));
    (last_extension != Some(b"EOIE")).then_some(found)
}
