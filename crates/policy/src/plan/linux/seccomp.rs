//! The seccomp filter's changes to the allow-list, and its rules that need no supervisor.

use super::host::{ABI_TRUNCATE, Host};
use crate::error::{ErrorKind, Result};
use crate::plan::Setup;
use crate::policy::Policy;
use crate::profile::{Guarantee, Limit, Origin};
use crate::text::nearest;
use libc::{
    EACCES, ENOSYS, EOPNOTSUPP, EPERM, O_ACCMODE, O_CREAT, O_DIRECTORY, O_TMPFILE, O_TRUNC,
    PR_SET_DUMPABLE, PR_SET_THP_DISABLE, S_ISGID, S_ISUID, c_int,
};
use stockade_jail::seccomp::{Action, Arch, NUMBERS, Rule, Test};
use stockade_jail::spec::Seccomp;

/// Landlock does not keep a hidden file's attributes from being read by its path.
const ATTRIBUTES_BY_PATH: &[Rule] = &[Rule::deny(
    "getxattr lgetxattr listxattr llistxattr getxattrat listxattrat",
    &[],
    EOPNOTSUPP,
)];

/// The meters cannot read a process that is not dumpable. Programs such as ssh-agent stop if they
/// are refused that, so they are told that it worked.
const HIDING_FROM_METERS: &[Rule] =
    &[Rule { calls: "prctl", when: &[Test::is(0, PR_SET_DUMPABLE)], then: Action::Skip }];

/// An option of prctl(2) that no kernel has. It succeeds inside, so that stockade knows where it is.
pub const IS_INSIDE: c_int = 0x5374_6f63;
const MARK: Rule = Rule { calls: "prctl", when: &[Test::is(0, IS_INSIDE)], then: Action::Skip };

/// With huge pages, page faults do not bound the peak of memory.
const HUGE_PAGES: &[Rule] =
    &[Rule { calls: "prctl", when: &[Test::is(0, PR_SET_THP_DISABLE)], then: Action::Skip }];

const fn is_set_uid(argument: u8) -> Test {
    Test::has_any(argument, S_ISUID as c_int)
}

const fn is_set_id(argument: u8) -> Test {
    Test::has_any(argument, (S_ISUID | S_ISGID) as c_int)
}

const CREATING: c_int = O_CREAT | O_TMPFILE & !O_DIRECTORY;

/// A set-id file of root's would make root of whoever ran it on the host. A directory may need its
/// set-group-id bit, so the supervisor judges a change to that.
const SET_UID_FILES: &[Rule] = &[
    Rule::deny("chmod fchmod", &[is_set_uid(1)], EPERM),
    Rule::deny("fchmodat fchmodat2", &[is_set_uid(2)], EPERM),
    Rule::deny("creat mknod", &[is_set_id(1)], EPERM),
    Rule::deny("mknodat", &[is_set_id(2)], EPERM),
    Rule::deny("open", &[is_set_id(2), Test::has_any(1, CREATING)], EPERM),
    Rule::deny("openat", &[is_set_id(3), Test::has_any(2, CREATING)], EPERM),
    Rule::deny("openat2", &[], ENOSYS),
];

const SET_GID_ANYTHING: &[Rule] = &[
    Rule::deny("chmod fchmod", &[is_set_id(1)], EPERM),
    Rule::deny("fchmodat fchmodat2", &[is_set_id(2)], EPERM),
];

/// Before Landlock ABI 3, nothing else stops an open for reading from emptying the file.
const TRUNCATING_READS: &[Rule] = &[
    Rule::deny("open", &[Test::masked(1, O_ACCMODE | O_TRUNC, O_TRUNC)], EACCES),
    Rule::deny("openat", &[Test::masked(2, O_ACCMODE | O_TRUNC, O_TRUNC)], EACCES),
    Rule::deny("open", &[Test::masked(1, O_ACCMODE, O_ACCMODE)], EACCES),
    Rule::deny("openat", &[Test::masked(2, O_ACCMODE, O_ACCMODE)], EACCES),
];

/// `rules` are those of the supervisor's handlers.
pub(super) fn plan(
    policy: &Policy,
    setup: &Setup,
    host: &Host,
    mut rules: Vec<Rule>,
) -> Result<Seccomp> {
    let has_limit = |limit| policy.limit(limit).is_some();
    let hides_by_landlock = !host.has_namespaces() && !policy.waives(Guarantee::Files);
    if hides_by_landlock && host.landlock < ABI_TRUNCATE {
        rules.extend(TRUNCATING_READS);
    }
    // With a listener, the supervisor reads them.
    if hides_by_landlock && (host.no_listener || host.landlock == 0) {
        rules.extend(ATTRIBUTES_BY_PATH);
    }
    if host.is_root && !policy.waives(Guarantee::Syscalls) {
        rules.extend(SET_UID_FILES);
        rules.extend(if host.no_listener { SET_GID_ANYTHING } else { &[] });
    }
    let samples_scratch = !host.has_namespaces() && has_limit(Limit::ScratchSize);
    if has_limit(Limit::Memory) || has_limit(Limit::Cpu) || samples_scratch {
        rules.extend(HIDING_FROM_METERS);
    }
    if has_limit(Limit::Memory) {
        rules.extend(HUGE_PAGES);
    }
    rules.push(MARK);
    let mut allow = numbers(&policy.syscalls.allow)?;
    // The supervisor's rules narrow it.
    if rules.iter().any(|rule| rule.calls == "ptrace") {
        allow.extend(Arch::NATIVE.number("ptrace"));
    }
    Ok(Seccomp {
        waives_allow_list: policy.waives(Guarantee::Syscalls),
        allow,
        deny: numbers(&policy.syscalls.deny)?,
        rules,
        notifies_refusals: setup.explain,
        waits_killably: !host.no_killable_wait,
    })
}

/// Fails if the policy names a system call that no architecture has.
pub fn check_syscall_names(policy: &Policy) -> Result<()> {
    numbers(&policy.syscalls.allow)?;
    numbers(&policy.syscalls.deny)?;
    Ok(())
}

/// A call that only the other architecture has is skipped.
fn numbers(names: &[(String, Origin)]) -> Result<Vec<u32>> {
    let mut numbers = Vec::new();
    for (name, origin) in names {
        if Arch::X86_64.number(name).or(Arch::Aarch64.number(name)).is_none() {
            let known = (0..NUMBERS).filter_map(|number| Arch::NATIVE.name(number));
            let meant = nearest(name, known).unwrap_or_default();
            let cause = format!("{origin}: no such system call; did you mean `{meant}`?");
            return Err(ErrorKind::Profile.because(cause));
        }
        numbers.extend(Arch::NATIVE.number(name));
    }
    Ok(numbers)
}

#[test]
fn every_name_in_the_rules_is_a_system_call() {
    let rules =
        [ATTRIBUTES_BY_PATH, HIDING_FROM_METERS, HUGE_PAGES, SET_UID_FILES, TRUNCATING_READS]
            .concat();
    for name in rules.iter().flat_map(|rule| rule.calls.split(' ')) {
        assert!(Arch::X86_64.number(name).is_some(), "{name:?}");
    }
}
