//! Init raises the walls around itself, in this order. Any failure ends it before a command starts.

use super::mounts;
use crate::GATEWAY;
use crate::error::{During, Failure, Phase};
use crate::fork_config::ForkConfig;
use crate::landlock::Ruleset;
use crate::protocol::{InitConfig, ReadyFds, decode_list};
use crate::spec::{HOSTNAME, Rights};
use crate::sys::confine::{self, write_file};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{self, Errno};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{self, DumpableBehavior};
use rustix::pty::{self, OpenptFlags};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet};
use std::ffi::CStr;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, OwnedFd};

const OTHER_NAMESPACES: i32 =
    libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWCGROUP;

/// The first half, which runs while the supervisor is still working out the spec.
pub fn enter_namespaces(config: &ForkConfig) -> Result<ReadyFds, Failure> {
    let mut fds = ReadyFds::default();
    if config.has_namespaces {
        map_identity(config).during(Phase::Identity)?;
    } else {
        process::set_child_subreaper(Some(process::getpid())).during(Phase::Process)?;
    }
    // Init has the caller's memory, secrets and all. This keeps the command from reading it.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).during(Phase::Process)?;
    forgo_new_privileges().during(Phase::Privileges)?;
    if config.has_own_network {
        fds.resolver = Some(make_network().during(Phase::Network)?);
    }
    if config.has_namespaces {
        confine::unshare(OTHER_NAMESPACES).during(Phase::Namespaces)?;
        rustix::system::sethostname(HOSTNAME.as_bytes()).during(Phase::Identity)?;
    }
    fds.stat = open_if_there(c"/proc/self/stat");
    fds.children = open_if_there(c"/proc/thread-self/children");
    Ok(fds)
}

/// The second half: the root, capabilities, Landlock, and seccomp last. Adds to `fds` what the
/// supervisor is to hold, and returns the command's side of the terminal.
pub fn confine_self(
    config: &InitConfig,
    has_namespaces: bool,
    ruleset: Option<&Ruleset>,
    fds: &mut ReadyFds,
) -> Result<Option<OwnedFd>, Failure> {
    if config.measures_memory {
        // So that each new page is a fault, which the kernel counts.
        thread::disable_transparent_huge_pages(true).during(Phase::Process)?;
    }
    if let Some(socket) = fds.resolver.as_ref().filter(|_| config.adds_address) {
        let address = Ipv4Addr::new(127, 0, 0, 2);
        confine::add_loopback_address(socket.as_fd(), address).during(Phase::Network)?;
    }
    if has_namespaces {
        fds.tmpfs = Some(mounts::enter_new_root(config, ruleset)?);
    }
    if has_namespaces && config.measures_memory {
        fds.shared_memory = open_if_there(c"/proc/sysvipc/shm");
    }
    let mut terminal = None;
    if config.has_terminal {
        let (master, slave) = open_terminal().during(Phase::Terminal)?;
        fds.terminal = Some(master);
        terminal = Some(slave);
    }
    confine::drop_capabilities().during(Phase::Privileges)?;
    if let Some(ruleset) = ruleset {
        enforce_landlock(config, ruleset, terminal.as_ref())?;
    }
    if config.has_listener {
        let listener = confine::seccomp_with_listener(config.filter, config.waits_killably);
        fds.listener = Some(listener.during(Phase::Seccomp)?);
    } else {
        confine::seccomp(config.filter).during(Phase::Seccomp)?;
    }
    Ok(terminal)
}

pub fn open_if_there(path: &CStr) -> Option<OwnedFd> {
    open(path, OFlags::CLOEXEC, Mode::empty()).ok()
}

fn map_identity(config: &ForkConfig) -> io::Result<()> {
    // The files below belong to root while a process is not dumpable.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    let own = open(c"/proc/self", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    write_file(own.as_fd(), c"setgroups", b"deny")?;
    write_file(own.as_fd(), c"uid_map", config.uid_map.as_bytes())?;
    write_file(own.as_fd(), c"gid_map", config.gid_map.as_bytes())
}

/// Init keeps the capabilities that it has now, but no program will be given any.
fn forgo_new_privileges() -> io::Result<()> {
    thread::set_no_new_privs(true)?;
    if !thread::capabilities(None)?.effective.contains(CapabilitySet::SETPCAP) {
        return Ok(());
    }
    let no_root = CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED;
    thread::set_capabilities_secure_bits(thread::capabilities_secure_bits()? | no_root)?;
    for bit in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        match thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel has.
            Err(Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}

/// Returns the socket of its name server.
fn make_network() -> io::Result<OwnedFd> {
    confine::unshare(libc::CLONE_NEWNET)?;
    let flags = SocketFlags::CLOEXEC;
    let resolver = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
    confine::bring_up_loopback(resolver.as_fd())?;
    rustix::net::bind(&resolver, &SocketAddrV4::new(GATEWAY, 53))?;
    Ok(resolver)
}

/// Returns the master side and the slave side. Init leads the terminal's session.
fn open_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    process::ioctl_tiocsctty(&slave)?;
    Ok((master, slave))
}

fn enforce_landlock(
    config: &InitConfig,
    ruleset: &Ruleset,
    terminal: Option<&OwnedFd>,
) -> Result<(), Failure> {
    for (index, rule) in decode_list(config.landlock_rules).enumerate() {
        rule.and_then(|rule| ruleset.add(&rule)).during(Phase::LandlockRule(index))?;
    }
    if let Some(terminal) = terminal {
        let rights = Rights::READ | Rights::WRITE | Rights::IOCTL;
        ruleset.allow(terminal.as_fd(), rights).during(Phase::Landlock)?;
    }
    confine::landlock_restrict(ruleset.fd.as_fd()).during(Phase::Landlock)
}
