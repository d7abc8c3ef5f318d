//! The first half of a sandbox's init: raising the walls around itself, in order, seccomp last.
//! It does not allocate, and any failure ends it before a command can start.

use super::blueprint::Blueprint;
use super::mounts;
use super::protocol::{At, Failure, Handles, Stage};
use crate::plan::rights::Rights;
use crate::plan::{GATEWAY, root};
use crate::sys::{clone, confine, sockets};
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{self, DumpableBehavior};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Termios, Winsize};
use rustix::thread::{
    self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets, LinkNameSpaceType,
};
use std::ffi::CStr;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The network namespace is made apart from these: it takes as long as building the root.
pub const NAMESPACES: i32 = libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWPID;
const SMALL_NAMESPACES: i32 = libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWCGROUP;

/// Returns what the supervisor is to hold, and the command's side of the terminal.
pub fn raise(
    blueprint: &Blueprint,
    stack: &mut [u8],
) -> std::result::Result<(Handles, Option<OwnedFd>), Failure> {
    let (plan, ruleset) = (&blueprint.plan, blueprint.ruleset.as_ref());
    let mut handles = Handles::default();
    if let Some(steps) = &plan.root {
        enter_namespaces(blueprint, steps, stack, &mut handles)?;
    } else {
        process::set_child_subreaper(Some(process::getpid())).at(Stage::Process)?;
    }
    // Init has the caller's memory, secrets and all. This keeps the command from reading it.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).at(Stage::Process)?;
    let terminal =
        blueprint.terminal.as_ref().map(open_terminal).transpose().at(Stage::Terminal)?;
    drop_privileges().at(Stage::Privileges)?;
    if let Some(ruleset) = ruleset {
        for (index, grant) in plan.grants.iter().enumerate() {
            ruleset.grant(grant).at(Stage::Grant(index))?;
        }
        if let Some((_, inner)) = &terminal {
            ruleset
                .allow(inner.as_fd(), Rights::READ | Rights::WRITE | Rights::IOCTL)
                .at(Stage::Landlock)?;
        }
        confine::landlock_restrict(ruleset.fd.as_fd()).at(Stage::Landlock)?;
    }
    if plan.traps.any() {
        let killable = blueprint.host.release >= (5, 19);
        handles.listener =
            Some(confine::seccomp_with_listener(&plan.program, killable).at(Stage::Seccomp)?);
    } else {
        confine::seccomp(&plan.program).at(Stage::Seccomp)?;
    }
    let (outer, inner) = terminal.unzip();
    Ok((Handles { terminal: outer, ..handles }, inner))
}

fn enter_namespaces(
    blueprint: &Blueprint,
    steps: &[root::Step],
    stack: &mut [u8],
    handles: &mut Handles,
) -> std::result::Result<(), Failure> {
    let build_root = || {
        map_identity(blueprint).at(Stage::Identity)?;
        confine::unshare(SMALL_NAMESPACES).at(Stage::Namespaces)?;
        rustix::system::sethostname(root::HOSTNAME.as_bytes()).at(Stage::Identity)?;
        let limit_processes =
            |proc: BorrowedFd| limit_processes(proc, blueprint.pid_max.as_deref());
        mounts::enter_new_root(
            steps,
            &blueprint.capacity,
            blueprint.ruleset.as_ref(),
            &limit_processes,
        )
    };
    if blueprint.plan.has_own_network {
        let (mut network, has_gateway) = (Err(Errno::CHILD), blueprint.plan.has_gateway);
        let built = clone::in_parallel(stack, || network = make_network(has_gateway), build_root);
        handles.scratch = Some(built.at(Stage::Process)??);
        let (namespace, resolver) = network.at(Stage::Network)?;
        thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .at(Stage::Network)?;
        handles.resolver = Some(resolver);
    } else {
        handles.scratch = Some(build_root()?);
    }
    if blueprint.measures_memory {
        // A kernel without System V IPC has no such memory to measure.
        handles.shared_memory =
            openat(CWD, c"/proc/sysvipc/shm", OFlags::CLOEXEC, Mode::empty()).ok();
    }
    Ok(())
}

pub fn write_file(dir: BorrowedFd, path: &CStr, text: &[u8]) -> Result<()> {
    rustix::io::write(openat(dir, path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, text)
        .map(drop)
}

/// The caller keeps its own ids, and no other id exists inside.
fn map_identity(blueprint: &Blueprint) -> Result<()> {
    // The files below belong to root while a process is not dumpable.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    let own = openat(CWD, c"/proc/self", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    write_file(own.as_fd(), c"setgroups", b"deny")?;
    write_file(own.as_fd(), c"uid_map", blueprint.uid_map.as_bytes())?;
    write_file(own.as_fd(), c"gid_map", blueprint.gid_map.as_bytes())
}

/// RLIMIT_NPROC does not bind root, so root's sandbox is given only so many process ids.
fn limit_processes(proc: BorrowedFd, pid_max: Option<&str>) -> Result<()> {
    let Some(pid_max) = pid_max else { return Ok(()) };
    write_file(proc, c"sys/kernel/pid_max", pid_max.as_bytes())?;
    // Ids wrap to 300, so starting there leaves the same number before and after.
    match write_file(proc, c"sys/kernel/ns_last_pid", b"299") {
        Err(Errno::NOENT) => Ok(()),
        result => result,
    }
}

/// Returns the new namespace, and the socket of its name server.
fn make_network(has_gateway: bool) -> Result<(OwnedFd, OwnedFd)> {
    confine::unshare(libc::CLONE_NEWNET)?;
    let resolver = rustix::net::socket_with(
        AddressFamily::INET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    sockets::bring_up_loopback(resolver.as_fd())?;
    if has_gateway {
        // getaddrinfo gives no IPv4 answers on a machine whose only address is 127.0.0.1.
        sockets::add_loopback_address(resolver.as_fd(), Ipv4Addr::new(127, 0, 0, 2))?;
    }
    rustix::net::bind(&resolver, &SocketAddrV4::new(GATEWAY, 53))?;
    Ok((sockets::namespace_of(resolver.as_fd())?, resolver))
}

/// Returns the supervisor's side and the command's. Init leads the terminal's session.
fn open_terminal((modes, size): &(Termios, Winsize)) -> Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let outer = pty::openpt(flags)?;
    pty::unlockpt(&outer)?;
    let inner = pty::ioctl_tiocgptpeer(&outer, flags)?;
    termios::tcsetattr(&inner, OptionalActions::Now, modes)?;
    termios::tcsetwinsize(&inner, *size)?;
    process::ioctl_tiocsctty(&inner)?;
    Ok((outer, inner))
}

fn drop_privileges() -> Result<()> {
    thread::set_no_new_privs(true)?;
    if thread::capabilities(None)?.effective.contains(CapabilitySet::SETPCAP) {
        let no_root = CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED;
        thread::set_capabilities_secure_bits(thread::capabilities_secure_bits()? | no_root)?;
        for bit in 0..u64::BITS {
            match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(
                1 << bit,
            )) {
                Err(Errno::INVAL) => break,
                result => result?,
            }
        }
    }
    drop_capabilities()
}

/// Affects the calling thread alone.
pub fn drop_capabilities() -> Result<()> {
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
}
