//! A file that is granted by itself is granted as the file that it was at the launch. If the host
//! replaces it, the run goes on writing to one that has no name.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use stockade_policy::Policy;
use stockade_policy::paths::{Kind, Node};

/// Each such file, and its time at the launch.
#[derive(Default)]
pub struct GrantedFiles(Vec<(PathBuf, File, i64)>);

fn modified(meta: &std::fs::Metadata) -> i64 {
    Node::stamp(meta.mtime(), meta.mtime_nsec())
}

impl GrantedFiles {
    /// Must come before any command starts.
    pub fn open(policy: &Policy) -> Self {
        let is_file = |path: &&PathBuf| {
            policy
                .files
                .rules
                .get(path)
                .and_then(|rule| rule.node)
                .is_some_and(|it| it.kind == Kind::File)
        };
        let open = |path: &PathBuf| {
            let file = File::open(path).ok()?;
            let time = modified(&file.metadata().ok()?);
            Some((path.clone(), file, time))
        };
        let granted = policy.files.writable_roots().filter(|_| !policy.is_staged);
        Self(granted.filter(is_file).filter_map(open).collect())
    }

    /// Those that have been written since the host replaced them.
    pub fn orphans(&self) -> Vec<(PathBuf, File)> {
        let mut orphans = Vec::new();
        for (path, file, at_launch) in &self.0 {
            let Ok(meta) = file.metadata() else { continue };
            let now = path.metadata().ok().as_ref().map(Node::from);
            let is_replaced = now.is_none_or(|now| now.identity() != Node::from(&meta).identity());
            // Losing its name moved its ctime, and only a write brings the other time up to that.
            let is_written_since =
                modified(&meta) >= Node::from(&meta).stamp && modified(&meta) != *at_launch;
            if is_replaced && is_written_since {
                orphans.extend(file.try_clone().map(|file| (path.clone(), file)));
            }
        }
        orphans
    }
}
