//! What git has of a working tree: whether a directory is tracked, and whether a file is exactly
//! what was committed.

use super::check_index::{is_blob, without_crlf};
use super::{common_dir, enclosing_trees, git_dir_at, hash_len, index};
use crate::policy::cache::Cache;
use crate::policy::names::name_of;
use crate::policy::paths::Recorder;
use gix_object::FindExt;
use gix_ref::file::{ReferenceExt, Store};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// No tree or commit comes near this.
const MAX_BYTES: u64 = 64 << 20;

/// Whether the index in the git directory `dir` has something in the directory `path`.
pub(super) fn is_tracked(recorder: &Recorder, cache: Cache, dir: &Path, path: &Path) -> bool {
    let prefix = [path.as_os_str().as_bytes(), b"/"].concat();
    let listed = index::remembered(recorder, cache, dir, &prefix, |entries| {
        vec![entries.iter().any(|entry| entry.path.starts_with(&prefix)).into()]
    });
    listed.is_ok_and(|listed| listed == [1])
}

/// Whether the file at the real path `path` has just what `HEAD` has for it. Its `contents` are
/// asked for only if it is tracked.
pub(crate) fn is_committed(
    recorder: &Recorder,
    cache: Cache,
    path: &Path,
    contents: impl FnOnce() -> Option<Vec<u8>>,
) -> bool {
    let check = || {
        let top = enclosing_trees(recorder, path.parent()?).next()?;
        let dir = git_dir_at(recorder, &top.join(".git")).ok()??;
        let inside = path.strip_prefix(top).ok()?;
        let id = staged_id(recorder, cache, &dir, inside)?;
        let contents = contents()?;
        if !is_blob(&id, &contents) && !is_blob(&id, &without_crlf(&contents)) {
            return None;
        }
        let common = common_dir(recorder, &dir).ok()?;
        // A reftable cannot be read here. What is staged is in the repository's objects too.
        Some(
            common.join("reftable").is_dir()
                || committed_id(recorder, &dir, &common, inside)? == id,
        )
    };
    check() == Some(true)
}

/// Most such files are untracked, and the index says so without any object being read.
fn staged_id(recorder: &Recorder, cache: Cache, dir: &Path, path: &Path) -> Option<Vec<u8>> {
    let ending = [b"/", name_of(path)].concat();
    let alike = index::remembered(recorder, cache, dir, &ending, |entries| {
        let alike =
            entries.iter().filter(|it| it.path.ends_with(&ending) || it.path == ending[1..]);
        Vec::from_iter(alike.map(|it| [hex::encode(it.id).as_bytes(), b" ", &it.path].concat()))
            .join(&0)
    });
    let wanted = [b" ", path.as_os_str().as_bytes()].concat();
    let alike = alike.ok()?;
    alike.split(|&byte| byte == 0).find_map(|line| hex::decode(line.strip_suffix(&*wanted)?).ok())
}

fn committed_id(recorder: &Recorder, dir: &Path, common: &Path, path: &Path) -> Option<Vec<u8>> {
    let is_long = hash_len(recorder, dir).ok()? == 32;
    let hash = if is_long { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 };
    let options = gix_odb::store::init::Options {
        alloc_limit_bytes: Some(MAX_BYTES as usize),
        current_dir: Some("/".into()),
        ..Default::default()
    };
    let objects = gix_odb::at_opts(common.join("objects"), hash, None, options).ok()?;
    let refs = if dir == common {
        Store::at(dir.into(), hash)
    } else {
        Store::for_linked_worktree(dir.into(), common.into(), hash)
    };
    let commit = refs.find("HEAD").ok()?.peel_to_id(&refs, &objects).ok()?;
    let (mut outer, mut inner) = (Vec::new(), Vec::new());
    let tree = objects.find_commit_iter(&commit, &mut outer).ok()?.tree_id().ok()?;
    let tree = objects.find_tree_iter(&tree, &mut outer).ok()?;
    Some(tree.lookup_entry_by_path(&objects, &mut inner, path).ok()??.oid.as_bytes().into())
}
