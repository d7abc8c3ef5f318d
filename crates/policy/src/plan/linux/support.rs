//! Refusing a policy that needs more than the host has. No wall is ever dropped in silence.

use super::host::{ENABLE_LANDLOCK, ENABLE_NAMESPACES, GET_A_LISTENER, Host};
use super::intercept::Intercept;
use super::landlock;
use crate::error::{ErrorKind, Result};
use crate::plan::{Setup, cannot_keep};
use crate::policy::Policy;
use crate::profile::Guarantee;
use crate::text::quoted;

pub(crate) fn check(
    policy: &Policy,
    setup: &Setup,
    host: &Host,
    intercept: Intercept,
) -> Result<()> {
    if let Some(why) = &host.no_namespaces {
        check_without_namespaces(policy, setup, host, why)?;
    }
    if host.landlock == 0 && policy.exec.allow.is_some() {
        give_up(policy, Guarantee::Files, "exec.allow needs Landlock", ENABLE_LANDLOCK)?;
    }
    if host.landlock == 0 && !setup.guarded_streams.is_empty() {
        let cause = "without Landlock, a device given as a standard stream could be opened again for writing";
        give_up(policy, Guarantee::Files, cause, "use a pipe")?;
    }
    if setup.overlays.values().any(|it| it.directory.is_none()) && host.release < (6, 6) {
        let cause = "discard_writes needs Linux 6.6; use --stage DIR instead";
        return Err(ErrorKind::Unsupported.because(cause));
    }
    if host.no_listener {
        check_without_listener(policy, intercept)?;
    }
    Ok(())
}

/// `guarantee` cannot be kept, so this fails unless the policy waives it.
fn give_up(policy: &Policy, guarantee: Guarantee, cause: &str, fix: &str) -> Result<()> {
    if policy.waives(guarantee) { Ok(()) } else { Err(cannot_keep(guarantee, cause, fix)) }
}

fn check_without_namespaces(policy: &Policy, setup: &Setup, host: &Host, why: &str) -> Result<()> {
    if !setup.overlays.is_empty() {
        let cause = format!("staging writes needs namespaces ({why}).");
        return Err(ErrorKind::Unsupported.because(cause).with_fix(ENABLE_NAMESPACES));
    }
    if host.landlock == 0 {
        let cause = format!("it has no Landlock, and no namespaces ({why})");
        for guarantee in [Guarantee::Files, Guarantee::Protect, Guarantee::Processes] {
            give_up(policy, guarantee, &cause, ENABLE_NAMESPACES)?;
        }
    }
    // Docker Desktop's `fakeowner` shows Landlock other inodes than those that its rules are on.
    const FAKEOWNER: i128 = 0x6a65_6a63;
    if rustix::fs::statfs(&policy.cwd).is_ok_and(|it| i128::from(it.f_type) == FAKEOWNER) {
        let cause = format!(
            "Landlock cannot grant a bind mount of Docker Desktop's, and there are no namespaces ({why})."
        );
        let fix = format!("keep the project in a volume, or {ENABLE_NAMESPACES}");
        return Err(ErrorKind::Unsupported.because(cause).with_fix(fix));
    }
    // A session's processes could swap a command's program while init, which cannot be traced, starts it.
    let cannot_hide =
        |path| host.no_listener || setup.is_for_session && landlock::may_hold_a_program(path);
    if let Some((path, rule)) = landlock::inexpressible(policy).find(|(path, _)| cannot_hide(path))
    {
        let cause = format!(
            "without namespaces ({why}), {} ({}) cannot be hidden inside a writable grant",
            quoted(path),
            rule.origin
        );
        let fix =
            format!("move it out of the grant, grant it by its own path, or {ENABLE_NAMESPACES}");
        give_up(policy, Guarantee::Protect, &cause, &fix)?;
    }
    Ok(())
}

fn check_without_listener(policy: &Policy, intercept: Intercept) -> Result<()> {
    let cause = "it needs a seccomp listener, and this host gives none";
    let fix = GET_A_LISTENER;
    let mut for_network = Intercept::IP;
    for_network.set(Intercept::CONNECT, !intercept.contains(Intercept::EXPLAIN));
    for (guarantee, needs) in [
        (Guarantee::Network, for_network),
        (Guarantee::Sockets, Intercept::UNIX),
        (Guarantee::Metadata, Intercept::METADATA),
        (Guarantee::Processes, Intercept::PROCESSES),
        (Guarantee::Files, Intercept::LOADER | Intercept::WRITES),
    ] {
        if intercept.intersects(needs) {
            give_up(policy, guarantee, cause, fix)?;
        }
    }
    if !intercept.is_empty() {
        return Err(ErrorKind::Unsupported
            .because(format!("this run cannot be watched: {cause}."))
            .with_fix(fix));
    }
    Ok(())
}
