//! A server's process tree, read from `/proc`.

use crate::common::eventually;
use std::fs;
use std::path::Path;

/// The state and parent of a process or thread.
pub fn stat(dir: &Path) -> Option<(String, u32)> {
    let stat = fs::read_to_string(dir.join("stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

pub fn children(parent: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let theirs = entries.filter(|it| stat(&it.path()).is_some_and(|it| it.1 == parent));
    theirs.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect()
}

pub fn name(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim().into()
}

/// The sandboxes of a server: every child but the zygote and the guardian.
pub fn inits(server: u32) -> Vec<u32> {
    children(server)
        .into_iter()
        .filter(|&pid| !["stockade-zygote", "stockade-guard"].contains(&&*name(pid)))
        .collect()
}

pub fn descendants(parent: u32) -> Vec<u32> {
    children(parent).into_iter().flat_map(|pid| [vec![pid], descendants(pid)].concat()).collect()
}

#[track_caller]
pub fn all_end(pids: &[u32]) {
    assert!(!pids.is_empty());
    let has_ended = |pid| stat(format!("/proc/{pid}").as_ref()).is_none_or(|it| it.0 == "Z");
    eventually("processes to end", || pids.iter().all(has_ended));
}
