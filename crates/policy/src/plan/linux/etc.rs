//! A copy of all that a sandbox has in `/etc`, kept in the cache. One mount of it takes the place of
//! a hundred, and no secret that the host adds during a run can appear in it.

use crate::policy::installed::public::{ETC, Public};
use crate::policy::{Access, Policy, cache, digest};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use stockade_jail::spec::Step;

#[derive(Debug, PartialEq)]
pub struct EtcCopy {
    /// Its name comes from all the rest, so one that exists is right.
    pub dir: PathBuf,
    /// These come first. Their paths start with `etc`.
    pub steps: Vec<Step<'static>>,
    /// The host's files and directories that are in it.
    pub copied: Vec<PathBuf>,
    /// How those stood when they were found to be public.
    pub public: Arc<Public>,
}

impl EtcCopy {
    pub fn parent() -> PathBuf {
        cache::directory().join("etc")
    }

    /// Whether `/etc` is, for `policy`, a read-only directory with only some of the host's files.
    pub(super) fn suits(policy: &Policy) -> bool {
        let etc = Path::new(ETC);
        policy.public.as_ref().is_some_and(|public| !public.shown.is_empty())
            && policy.files.governing(etc).is_none()
            && policy
                .files
                .below(etc)
                .all(|it| !matches!(it.1.access, Access::Scratch | Access::Empty))
    }

    pub(super) fn new(
        steps: Vec<Step<'static>>,
        copied: Vec<PathBuf>,
        public: Arc<Public>,
    ) -> Self {
        let mut key = postcard::to_vec(&(public.digest, &steps)).unwrap_or_default();
        // It is not flushed to the disk, so one from before a crash cannot be trusted.
        key.extend(std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
        for path in &copied {
            key.extend(path.as_os_str().as_bytes());
            key.push(0);
        }
        let dir = Self::parent().join(hex::encode(&digest::of_bytes(&key).0[..16]));
        Self { dir, steps, copied, public }
    }
}
