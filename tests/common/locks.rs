//! Pretending to be a more locked-down host, with a seccomp filter on the test's own child.
#![allow(unsafe_code)]

use super::Host;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Makes each of `calls` fail with `errno` in `command`, where one of its rules holds or it has none.
pub fn fail(command: &mut Command, errno: i32, calls: Vec<(i64, Vec<SeccompRule>)>) {
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(
        calls.into_iter().collect(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        arch,
    );
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    let apply =
        move || seccompiler::apply_filter(&program).map_err(|_| std::io::Error::last_os_error());
    // SAFETY: applying a filter makes two system calls and does not allocate.
    unsafe { command.pre_exec(apply) };
}

pub fn always(calls: &[i64]) -> Vec<(i64, Vec<SeccompRule>)> {
    calls.iter().map(|&call| (call, vec![])).collect()
}

pub fn with_flag(call: i64, argument: u8, flag: u64) -> (i64, Vec<SeccompRule>) {
    let has_flag = SeccompCondition::new(
        argument,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::MaskedEq(flag),
        flag,
    );
    (call, vec![SeccompRule::new(vec![has_flag.unwrap()]).unwrap()])
}

pub fn pretend(host: Host, command: &mut Command) {
    use libc::*;
    match host {
        Host::Native | Host::Container => {}
        Host::Docker => {
            let mut calls =
                always(&[SYS_unshare, SYS_setns, SYS_mount, SYS_fsopen, SYS_pidfd_getfd, SYS_kcmp]);
            calls.push(with_flag(SYS_clone, 0, CLONE_NEWUSER as u64));
            fail(command, EPERM, calls);
            fail(command, ENOSYS, always(&[SYS_clone3]));
        }
        Host::Ubuntu => {
            fail(command, EPERM, always(&[SYS_mount, SYS_fsopen, SYS_open_tree, SYS_pivot_root]))
        }
        Host::NoLandlock => fail(command, ENOSYS, always(&[SYS_landlock_create_ruleset])),
    }
}
