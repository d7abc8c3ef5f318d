//! The part of a [`Spec`] that must be known before init is forked.

use crate::spec::{CPath, Cgroup, Spec, c_path};
use rustix::process;
use std::ffi::CStr;
use std::hash::{BuildHasher, RandomState};

/// Init is cloned into these. It makes the others itself, while the supervisor does other work.
pub const CLONED_NAMESPACES: i32 = libc::CLONE_NEWUSER | libc::CLONE_NEWPID;

#[derive(Debug, PartialEq)]
pub struct ForkConfig {
    pub has_namespaces: bool,
    pub has_own_network: bool,
    /// The caller keeps its own ids, and no other id exists inside.
    pub uid_map: String,
    pub gid_map: String,
    /// The real user and group, so that a preforked init is not used once they have changed.
    real_ids: [u32; 2],
    pub scratch_directory: Option<CPath<'static>>,
    pub cgroup: Option<NewCgroup>,
}

#[derive(Debug, PartialEq)]
pub struct NewCgroup {
    pub path: CPath<'static>,
    /// Each file, and what to write to it.
    pub settings: Vec<(&'static CStr, String)>,
}

/// A name that nothing else has, for a directory that lasts as long as one sandbox.
pub fn unique_name() -> String {
    format!("stockade-{:016x}", RandomState::new().hash_one(std::process::id()))
}

impl ForkConfig {
    /// What most policies need on most hosts.
    pub fn usual() -> Self {
        let map = |id: u32| format!("{id} {id} 1");
        Self {
            has_namespaces: true,
            has_own_network: true,
            uid_map: map(process::geteuid().as_raw()),
            gid_map: map(process::getegid().as_raw()),
            real_ids: [process::getuid().as_raw(), process::getgid().as_raw()],
            scratch_directory: None,
            cgroup: None,
        }
    }

    pub fn of(spec: &Spec) -> Self {
        Self {
            has_namespaces: spec.namespaces.is_some(),
            has_own_network: spec.has_own_network(),
            scratch_directory: spec.scratch_directory.as_ref().map(c_path),
            cgroup: spec.cgroup.as_ref().map(NewCgroup::of),
            ..Self::usual()
        }
    }
}

impl NewCgroup {
    fn of(cgroup: &Cgroup) -> Self {
        let mut settings = Vec::new();
        if let Some(bytes) = cgroup.memory_bytes {
            settings.push((c"memory.max", bytes.to_string()));
            settings.push((c"memory.swap.max", "0".into()));
        }
        if let Some(tasks) = cgroup.tasks {
            settings.push((c"pids.max", tasks.to_string()));
        }
        Self { path: c_path(cgroup.parent.join(unique_name())), settings }
    }
}
