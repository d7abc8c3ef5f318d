//! A Landlock ruleset: made by the supervisor, filled in and enforced by init.

use crate::spec::{Landlock, PathRule, Rights};
use crate::sys::confine;
use ::landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, RulesetAttr, RulesetError, Scope,
};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};

#[derive(Debug)]
pub struct Ruleset {
    pub fd: OwnedFd,
    pub handled: Handled,
}

/// The bits of the rights that a ruleset judges.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Handled {
    of_directories: u64,
    of_files: u64,
}

/// Fails, rather than handle less, if the kernel lacks any of it.
fn create(
    rights: BitFlags<AccessFs>,
    scopes: BitFlags<Scope>,
) -> std::result::Result<Option<OwnedFd>, RulesetError> {
    let mut ruleset = ::landlock::Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(rights)?;
    if !scopes.is_empty() {
        ruleset = ruleset.scope(scopes)?;
    }
    Ok(ruleset.create()?.into())
}

impl Ruleset {
    /// A ruleset that so far allows only `streams` to be opened again.
    pub fn new(spec: &Landlock, streams: &[BorrowedFd]) -> Result<Self> {
        let abi = ABI::from(i32::from(spec.abi));
        let mut rights = AccessFs::from_all(abi);
        rights.set(AccessFs::ResolveUnix, spec.handles_unix_paths);
        let mut scopes = BitFlags::EMPTY;
        scopes.set(Scope::AbstractUnixSocket, spec.scopes_abstract_sockets);
        scopes.set(Scope::Signal, spec.scopes_signals);
        let fd = create(rights, scopes)
            .map_err(|error| Errno::from_raw_os_error(*::landlock::Errno::from(error)))?;
        let of_files = (rights & AccessFs::from_file(abi)).bits();
        let handled = Handled { of_directories: rights.bits(), of_files };
        let ruleset = Self { fd: fd.ok_or(Errno::NOSYS)?, handled };
        for &stream in streams {
            ruleset.allow_stream(stream)?;
        }
        Ok(ruleset)
    }

    pub fn allow(&self, file: BorrowedFd, rights: Rights) -> Result<()> {
        use AccessFs::*;
        let create = MakeReg | MakeDir | MakeSym | MakeSock | MakeFifo;
        let mut access = BitFlags::EMPTY;
        for (right, flags) in [
            (Rights::LIST, ReadDir.into()),
            (Rights::READ, ReadFile.into()),
            (Rights::EXECUTE, Execute.into()),
            (Rights::WRITE, WriteFile | Truncate | RemoveFile | RemoveDir | Refer | create),
            (Rights::IOCTL, IoctlDev.into()),
            (Rights::CONNECT, ResolveUnix.into()),
        ] {
            access.set(flags, rights.contains(right));
        }
        let mut access = access.bits() & self.handled.of_directories;
        if access != 0 && !FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode).is_dir() {
            access &= self.handled.of_files;
        }
        if access == 0 {
            return Ok(());
        }
        confine::landlock_allow(self.fd.as_fd(), file, access)
    }

    pub fn add(&self, rule: &PathRule) -> Result<()> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        match rustix::fs::openat2(CWD, &*rule.path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        {
            Ok(file) => {
                self.allow(file.as_fd(), rule.rights)?;
                // procfs makes a new inode, with no rule on it, for a name that nobody holds open.
                if rule.path.to_bytes().starts_with(b"/proc/") {
                    let _ = file.into_raw_fd();
                }
                Ok(())
            }
            Err(Errno::NOENT | Errno::LOOP | Errno::ACCESS) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Lets `/dev/stdout` and its like be opened again, for no more than they already allow.
    fn allow_stream(&self, stream: BorrowedFd) -> Result<()> {
        let rights = match rustix::fs::fcntl_getfl(stream)? & (OFlags::ACCMODE | OFlags::PATH) {
            OFlags::RDONLY => Rights::READ,
            OFlags::WRONLY => Rights::WRITE,
            OFlags::RDWR => Rights::READ | Rights::WRITE,
            _ => Rights::empty(),
        };
        match self.allow(stream, rights) {
            // A pipe or socket, which Landlock does not judge.
            Err(Errno::BADFD) => Ok(()),
            result => result,
        }
    }
}
