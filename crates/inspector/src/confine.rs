//! The inspector's own walls. It parses what a hostile run sends, so it keeps only the descriptors
//! that it is handed.

use crate::Error;
use libc::*;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use std::collections::BTreeMap;

const ALLOWED: &[c_long] = &[
    SYS_read,
    SYS_readv,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_write,
    SYS_writev,
    SYS_shutdown,
    SYS_close,
    SYS_ppoll,
    SYS_epoll_ctl,
    SYS_epoll_pwait,
    SYS_epoll_pwait2,
    #[cfg(target_arch = "x86_64")]
    SYS_epoll_wait,
    SYS_brk,
    SYS_munmap,
    SYS_mremap,
    SYS_madvise,
    SYS_futex,
    SYS_getrandom,
    SYS_clock_gettime,
    SYS_restart_syscall,
    SYS_exit_group,
];

/// Calls that are allowed if these bits of this argument have this value.
const NARROWED: [(c_long, u8, c_int, c_int); 7] = [
    // TCP Fast Open connects a closed socket to any address.
    (SYS_sendto, 3, MSG_FASTOPEN, 0),
    (SYS_sendmsg, 2, MSG_FASTOPEN, 0),
    (SYS_mmap, 2, PROT_EXEC, 0),
    (SYS_mprotect, 2, PROT_EXEC, 0),
    (SYS_fcntl, 1, -1, F_DUPFD_CLOEXEC),
    (SYS_fcntl, 1, -1, F_GETFD),
    (SYS_fcntl, 1, -1, F_GETFL),
];

/// Any other call fails with `EPERM` from now on. The process must have one thread.
pub fn confine() -> Result<(), Error> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    stockade_jail::sys::drop_capabilities()?;
    let mut rules = BTreeMap::from_iter(ALLOWED.iter().map(|&call| (call, Vec::new())));
    for (call, argument, mask, value) in NARROWED {
        let test = SeccompCmpOp::MaskedEq((mask as u32).into());
        let test = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value as u64)?;
        rules.entry(call).or_default().push(SeccompRule::new(vec![test])?);
    }
    let otherwise = SeccompAction::Errno(EPERM as u32);
    let arch = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, otherwise, SeccompAction::Allow, arch)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
