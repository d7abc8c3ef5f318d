//! The first half of a sandbox's init: raising the walls around itself, in order, seccomp last.
//! It does not allocate, and any failure ends it before a command can start.

use super::foundation::Ground;
use super::landlock::Ruleset;
use super::mounts;
use super::protocol::{At, Failure, Handles, Stage, Walls, items};
use crate::plan::rights::Rights;
use crate::plan::{GATEWAY, root};
use crate::sys::confine::{self, write_file};
use crate::sys::sockets;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{self, DumpableBehavior};
use rustix::pty::{self, OpenptFlags};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, OwnedFd};

const NAMESPACES: i32 =
    libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWCGROUP;

/// The steps that need no policy.
pub fn begin(ground: &Ground) -> std::result::Result<Handles, Failure> {
    if ground.has_namespaces {
        map_identity(&ground.identity).at(Stage::Identity)?;
    } else {
        process::set_child_subreaper(Some(process::getpid())).at(Stage::Process)?;
    }
    // Init has the caller's memory, secrets and all. This keeps the command from reading it.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).at(Stage::Process)?;
    forgo_new_privileges().at(Stage::Privileges)?;
    let resolver = ground.has_own_network.then(make_network).transpose().at(Stage::Network)?;
    if ground.has_namespaces {
        confine::unshare(NAMESPACES).at(Stage::Namespaces)?;
        rustix::system::sethostname(root::HOSTNAME.as_bytes()).at(Stage::Identity)?;
    }
    let [stat, children] = [c"/proc/self/stat", c"/proc/thread-self/children"]
        .map(|path| openat(CWD, path, OFlags::CLOEXEC, Mode::empty()).ok());
    Ok(Handles { resolver, stat, children, ..Handles::default() })
}

/// Adds to `handles` what the supervisor is to hold. Returns the command's side of the terminal.
pub fn raise(
    ground: &Ground,
    walls: &Walls,
    ruleset: Option<&Ruleset>,
    handles: &mut Handles,
) -> std::result::Result<Option<OwnedFd>, Failure> {
    if walls.measures_memory {
        // So that each new page is a fault, which the kernel counts.
        thread::disable_transparent_huge_pages(true).at(Stage::Process)?;
    }
    if let Some(resolver) = handles.resolver.as_ref().filter(|_| walls.has_gateway) {
        // getaddrinfo gives no IPv4 answers on a machine whose only address is 127.0.0.1.
        sockets::add_loopback_address(resolver.as_fd(), Ipv4Addr::new(127, 0, 0, 2))
            .at(Stage::Network)?;
    }
    if ground.has_namespaces {
        handles.scratch = Some(mounts::enter_new_root(walls, ruleset)?);
        // A kernel without System V IPC has no such memory to measure.
        let table = || openat(CWD, c"/proc/sysvipc/shm", OFlags::CLOEXEC, Mode::empty()).ok();
        handles.shared_memory = walls.measures_memory.then(table).flatten();
    }
    let terminal = walls.has_terminal.then(open_terminal).transpose().at(Stage::Terminal)?;
    drop_capabilities().at(Stage::Privileges)?;
    if let Some(ruleset) = ruleset {
        for (index, grant) in items(walls.grants).enumerate() {
            grant.and_then(|grant| ruleset.grant(&grant)).at(Stage::Grant(index))?;
        }
        if let Some((_, inner)) = &terminal {
            ruleset
                .allow(inner.as_fd(), Rights::READ | Rights::WRITE | Rights::IOCTL)
                .at(Stage::Landlock)?;
        }
        confine::landlock_restrict(ruleset.fd.as_fd()).at(Stage::Landlock)?;
    }
    handles.listener = match walls.traps_killably {
        Some(killable) => confine::seccomp_with_listener(walls.filter, killable).map(Some),
        None => confine::seccomp(walls.filter).map(|()| None),
    }
    .at(Stage::Seccomp)?;
    let (outer, inner) = terminal.unzip();
    handles.terminal = outer;
    Ok(inner)
}

/// The caller keeps its own ids, and no other id exists inside.
fn map_identity([users, groups]: &[String; 2]) -> Result<()> {
    // The files below belong to root while a process is not dumpable.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    let own = openat(CWD, c"/proc/self", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    write_file(own.as_fd(), c"setgroups", b"deny")?;
    write_file(own.as_fd(), c"uid_map", users.as_bytes())?;
    write_file(own.as_fd(), c"gid_map", groups.as_bytes())
}

/// Returns the socket of its name server.
fn make_network() -> Result<OwnedFd> {
    confine::unshare(libc::CLONE_NEWNET)?;
    let resolver = rustix::net::socket_with(
        AddressFamily::INET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    sockets::bring_up_loopback(resolver.as_fd())?;
    rustix::net::bind(&resolver, &SocketAddrV4::new(GATEWAY, 53))?;
    Ok(resolver)
}

/// Returns the supervisor's side and the command's. Init leads the terminal's session.
fn open_terminal() -> Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let outer = pty::openpt(flags)?;
    pty::unlockpt(&outer)?;
    let inner = pty::ioctl_tiocgptpeer(&outer, flags)?;
    process::ioctl_tiocsctty(&inner)?;
    Ok((outer, inner))
}

/// The capabilities that init has now are left to it, but no program will be given any.
fn forgo_new_privileges() -> Result<()> {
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
    Ok(())
}

/// Affects the calling thread alone.
pub fn drop_capabilities() -> Result<()> {
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
}
