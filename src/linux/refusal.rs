//! Putting into words which step of building a sandbox failed.

use super::protocol::{Failure, Stage};
use crate::plan::linux::Plan;
use crate::plan::step::{Source, Step};
use crate::text::quoted;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub struct Cause {
    pub text: String,
    /// The host does not let us use namespaces. Ubuntu lets them be made and then withholds the
    /// capabilities in them, and Docker masks `/proc`, so this can show at several steps.
    pub withholds_namespaces: bool,
}

pub fn explain(Failure { stage, errno }: Failure, plan: Option<&Plan>) -> Cause {
    let path = |path: &CStr| quoted(Path::new("/").join(OsStr::from_bytes(path.to_bytes())));
    let step = match stage {
        Stage::Mount(index) => plan.and_then(|plan| plan.root.as_ref()?.get(index)),
        _ => None,
    };
    let doing = match (stage, step) {
        (_, Some(Step::Mount { source: Source::Overlay(_), target, .. })) => format!(
            "staging {} (overlayfs takes no tree with a mount in it, and no stage on NFS or on another overlay)",
            path(target)
        ),
        (_, Some(step)) => format!("mounting {}", path(step.path())),
        (Stage::Grant(index), _) => {
            format!("granting {}", plan.map(|it| path(&it.grants[index].path)).unwrap_or_default())
        }
        (Stage::Namespaces, _) => "making namespaces".into(),
        (Stage::Process, _) => "starting init".into(),
        (Stage::Identity, _) => "mapping the user".into(),
        (Stage::Network, _) => "making the private network".into(),
        (Stage::Root | Stage::Mount(_), _) => "making the new root".into(),
        (Stage::Terminal, _) => "opening a terminal".into(),
        (Stage::Landlock, _) => "enforcing Landlock".into(),
        (Stage::Privileges, _) => "dropping privileges".into(),
        (Stage::Seccomp, _) => "installing the seccomp filter".into(),
        (Stage::Scratch, _) => "making a scratch directory in TMPDIR".into(),
        (Stage::Cgroup, _) => "making a cgroup".into(),
    };
    let needs_namespaces =
        matches!(stage, Stage::Namespaces | Stage::Identity | Stage::Network | Stage::Root)
            || matches!(step, Some(Step::Mount { source: Source::Processes, .. }));
    let is_refusal =
        [libc::EPERM, libc::EACCES, libc::ENOSYS, libc::EINVAL, libc::ENOSPC, libc::EROFS]
            .contains(&errno);
    let is_closed = errno == libc::EACCES && step.is_some() && rustix::process::geteuid().is_root();
    let cure = if is_closed {
        "; inside, root has no more access than any user, so run stockade as the owner"
    } else {
        ""
    };
    Cause {
        text: format!("{doing}: {}{cure}", std::io::Error::from_raw_os_error(errno)),
        withholds_namespaces: needs_namespaces && is_refusal,
    }
}
