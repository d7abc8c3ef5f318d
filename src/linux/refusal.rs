//! Putting into words which step of building a sandbox failed.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use stockade_jail::spec::{Source, Step};
use stockade_jail::{Failure, Phase, Spec};
use stockade_policy::text::quoted;

pub struct Cause {
    pub text: String,
    /// The host does not let us use namespaces. Ubuntu lets them be made and then withholds the
    /// capabilities in them, and Docker masks `/proc`, so this can show at several steps.
    pub withholds_namespaces: bool,
}

pub fn explain(Failure { phase, errno }: Failure, spec: &Spec) -> Cause {
    let path = |path: &CStr| quoted(Path::new("/").join(OsStr::from_bytes(path.to_bytes())));
    let step = match phase {
        Phase::Mount(index) => spec.namespaces.as_ref().and_then(|it| it.root.get(index)),
        _ => None,
    };
    let doing = match (phase, step) {
        (_, Some(Step::Mount { source: Source::Overlay(_), target, .. })) => format!(
            "staging {} (overlayfs takes no tree with a mount in it, and no stage on NFS or on another overlay)",
            path(target)
        ),
        (_, Some(step)) => format!("mounting {}", path(step.path())),
        (Phase::LandlockRule(index), _) => {
            format!(
                "granting {}",
                spec.landlock.as_ref().map(|it| path(&it.rules[index].path)).unwrap_or_default()
            )
        }
        (Phase::Namespaces, _) => "making namespaces".into(),
        (Phase::Process, _) => "starting init".into(),
        (Phase::Identity, _) => "mapping the user".into(),
        (Phase::Network, _) => "making the private network".into(),
        (Phase::Root | Phase::Mount(_), _) => "making the new root".into(),
        (Phase::Terminal, _) => "opening a terminal".into(),
        (Phase::Landlock, _) => "enforcing Landlock".into(),
        (Phase::Privileges, _) => "dropping privileges".into(),
        (Phase::Seccomp, _) => "installing the seccomp filter".into(),
        (Phase::Scratch, _) => "making a scratch directory in TMPDIR".into(),
        (Phase::Cgroup, _) => "making a cgroup".into(),
    };
    let needs_namespaces =
        matches!(phase, Phase::Namespaces | Phase::Identity | Phase::Network | Phase::Root)
            || matches!(step, Some(Step::Mount { source: Source::Proc, .. }));
    let is_refusal =
        [libc::EPERM, libc::EACCES, libc::ENOSYS, libc::EINVAL, libc::ENOSPC, libc::EROFS]
            .contains(&errno);
    let is_closed = errno == libc::EACCES && step.is_some() && rustix::process::geteuid().is_root();
    let fix = if is_closed {
        "; inside, root has no more access than any user, so run stockade as the owner"
    } else {
        ""
    };
    Cause {
        text: format!("{doing}: {}{fix}", std::io::Error::from_raw_os_error(errno)),
        withholds_namespaces: needs_namespaces && is_refusal,
    }
}
