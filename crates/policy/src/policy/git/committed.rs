//! What git has of a working tree: whether a directory is tracked, and whether a file is exactly
//! what was committed.

use super::check_index::{is_blob, without_crlf};
use super::objects::Objects;
use super::{common_dir, enclosing_trees, git_dir_at, index, read, refs};
use crate::policy::cache::Cache;
use crate::policy::names::name_of;
use crate::policy::paths::Recorder;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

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
        let inside = path.strip_prefix(top).ok().filter(|it| !it.starts_with(".git"))?;
        let id = staged_id(recorder, cache, &dir, inside)?;
        let contents = contents()?;
        if !is_blob(&id, &contents) && !is_blob(&id, &without_crlf(&contents)) {
            return None;
        }
        let common = common_dir(recorder, &dir).ok()?;
        let objects = Objects::new([common.join("objects")], id.len());
        let tree = objects.commit(&refs::head(&dir, &common, &refs::on_host)?).ok()?.tree;
        let path = inside.as_os_str().as_bytes();
        let is_on_the_way =
            |it: &[u8]| path.strip_prefix(it).is_some_and(|rest| matches!(rest, [] | [b'/', ..]));
        Some(
            objects
                .changes(None, &tree, b"", is_on_the_way)
                .ok()?
                .iter()
                .any(|it| *it.path == *path && it.id[..] == id[..]),
        )
    };
    check() == Some(true)
}

/// Whether the file at the real path `path` is just what the index has for it, as after a
/// checkout. Absent while git is at work and may yet make it so.
pub(crate) fn is_checked_out(cache: Cache, path: &Path) -> Option<bool> {
    let recorder = Recorder::default();
    let Some(top) = path.parent().and_then(|dir| enclosing_trees(&recorder, dir).next()) else {
        return Some(false);
    };
    let Ok(Some(dir)) = git_dir_at(&recorder, &top.join(".git")) else { return Some(false) };
    let locked_since = dir.join("index.lock").metadata().and_then(|meta| meta.modified());
    let check = || {
        let id = staged_id(&recorder, cache, &dir, path.strip_prefix(top).ok()?)?;
        let contents = read::contents(&read::open_real(path).ok()?, 16 << 20).ok()?;
        Some(is_blob(&id, &contents) || is_blob(&id, &without_crlf(&contents)))
    };
    let is_at_work =
        locked_since.is_ok_and(|time| time.elapsed().is_ok_and(|age| age.as_secs() < 10));
    Some(check() == Some(true)).filter(|&is_so| is_so || !is_at_work)
}

/// Most such files are untracked, and the index says so without any object being read.
fn staged_id(recorder: &Recorder, cache: Cache, dir: &Path, path: &Path) -> Option<Vec<u8>> {
    let ending = [b"/", name_of(path)].concat();
    let alike = index::remembered(recorder, cache, dir, &ending, |entries| {
        let alike =
            entries.iter().filter(|it| it.path.ends_with(&ending) || *it.path == ending[1..]);
        Vec::from_iter(alike.map(|it| [hex::encode(&it.id).as_bytes(), b" ", &it.path].concat()))
            .join(&0)
    });
    let wanted = [b" ", path.as_os_str().as_bytes()].concat();
    let alike = alike.ok()?;
    alike.split(|&byte| byte == 0).find_map(|line| hex::decode(line.strip_suffix(&*wanted)?).ok())
}
