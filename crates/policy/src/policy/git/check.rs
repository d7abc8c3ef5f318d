//! Checking the files of a git directory whose contents decide what a later `git` touches or obeys.
//! A live run and `changes apply` both come here.

use super::names::{Checked, is_replacement};
use super::objection::{Objection, shown, unchecked};
use super::read::{self, MAX_BYTES};
use super::{Guarded, check_index};
use crate::policy::paths::Recorder;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Whether `contents` may replace `path`, which is the `kind` of file in a git directory. `guarded`
/// gives what the run cannot change in the working tree.
pub fn check(
    path: &Path,
    kind: Checked,
    contents: &[u8],
    guarded: impl FnOnce() -> Vec<Guarded>,
) -> Result<(), Objection> {
    if contents.len() as u64 >= MAX_BYTES {
        return Err("is too large".into());
    }
    let line = contents.strip_suffix(b"\n").unwrap_or(contents);
    match kind {
        Checked::Head | Checked::Ref { .. } if line.starts_with(b"ref:") => check_symbolic(line),
        // git would look for a repository in the working tree instead.
        Checked::Head if !is_id(line) => Err("is malformed".into()),
        Checked::Head | Checked::Ref { .. } => Ok(()),
        Checked::PackedRefs => check_packed(path, contents),
        Checked::Index { .. } => {
            check_index::check(path.parent().unwrap_or(path), contents, &guarded())
        }
    }
}

/// To update a symbolic ref, git writes the file that it names, without checking that name.
fn check_symbolic(line: &[u8]) -> Result<(), Objection> {
    match line.strip_prefix(b"ref: ") {
        Some(target) if is_ref_name(target) && !is_replacement(target) => Ok(()),
        _ => Err("points at something other than an ordinary ref".into()),
    }
}

fn check_packed(path: &Path, contents: &[u8]) -> Result<(), Objection> {
    let old =
        read::bytes(&Recorder::default(), path, MAX_BYTES).map_err(unchecked)?.unwrap_or_default();
    let mut standing = None;
    for line in contents.split(|&byte| byte == b'\n') {
        let is_peeled = line.strip_prefix(b"^").is_some_and(is_id);
        if line.is_empty() || is_peeled || line.starts_with(b"# pack-refs with:") {
            continue;
        }
        let mut fields = line.splitn(2, |&byte| byte == b' ');
        let id = fields.next().unwrap_or_default();
        let name = fields.next().unwrap_or_default();
        let is_loose = || {
            let loose =
                read::text(&Recorder::default(), &path.with_file_name(OsStr::from_bytes(name)));
            loose.is_ok_and(|it| it.is_some_and(|it| it.trim_ascii_end() == id))
        };
        if is_id(id) && is_ref_name(name) && (!is_replacement(name) || is_loose()) {
            continue;
        }
        let standing: &HashSet<_> =
            standing.get_or_insert_with(|| old.split(|&byte| byte == b'\n').collect());
        if !standing.contains(line) {
            return Err(format!("adds {}, which is not an ordinary ref", shown(name)));
        }
    }
    Ok(())
}

fn is_id(id: &[u8]) -> bool {
    [40, 64].contains(&id.len()) && id.iter().all(u8::is_ascii_hexdigit)
}

/// Whether `name` is a path below `refs` that is no lock. git-check-ref-format(1) asks for more.
fn is_ref_name(name: &[u8]) -> bool {
    let is_plain = |part: &[u8]| {
        !part.is_empty()
            && !part.starts_with(b".")
            && !part.ends_with(b".lock")
            && part.iter().all(|&byte| byte > b' ' && byte != b'\\')
    };
    name.strip_prefix(b"refs/").is_some_and(|rest| rest.split(|&byte| byte == b'/').all(is_plain))
}
