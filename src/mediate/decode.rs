//! The many system calls that take a path, reduced to the few things that they do.

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW};
use rustix::fs::OFlags;

/// How a call names a file.
#[derive(Debug, Clone, Copy)]
pub struct Place {
    pub dir: i32,
    /// The address of the path. Absent if `dir` is itself the file.
    pub path: Option<u64>,
    pub follow: bool,
    pub may_be_empty: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Change {
    Mode(u32),
    Owner(u32, u32),
    /// The address of two times, and the nanoseconds in a unit of their fraction, if they have one.
    Times {
        address: u64,
        unit: Option<i64>,
    },
    SetAttribute {
        name: u64,
        value: u64,
        size: usize,
        flags: u32,
    },
    RemoveAttribute {
        name: u64,
    },
}

#[derive(Debug, Clone, Copy)]
pub enum FileCall {
    Look(Place),
    Exec(Place),
    Open { at: Place, flags: OFlags, mode: u32 },
    MakeDirectory { at: Place, mode: u32 },
    MakeNode { at: Place, mode: u32 },
    MakeLink { at: Place, target: u64 },
    Remove { at: Place, directory: bool },
    Rename { from: Place, to: Place, flags: u32 },
    HardLink { from: Place, to: Place },
    Truncate { at: Place, length: u64 },
    Change { at: Place, change: Change },
}

impl FileCall {
    pub fn decode(name: &str, a: &[u64; 6]) -> Option<Self> {
        const NOFOLLOW: u64 = AT_SYMLINK_NOFOLLOW as u64;
        const CWD: u64 = AT_FDCWD as u64;
        let at = |dir: u64, path: u64, flags: u64| Place {
            dir: dir as i32,
            path: Some(path),
            follow: flags & NOFOLLOW == 0,
            may_be_empty: flags as i32 & AT_EMPTY_PATH != 0,
        };
        let (file, entry) = (|path| at(CWD, path, 0), |dir, path| at(dir, path, NOFOLLOW));
        let descriptor = Place { path: None, ..at(a[0], 0, 0) };
        // These calls act on their descriptor when given no path.
        let at_or_descriptor = |flags| if a[1] == 0 { descriptor } else { at(a[0], a[1], flags) };
        let by_prefix = || match name.as_bytes()[0] {
            b'f' => descriptor,
            b'l' => entry(CWD, a[0]),
            _ => file(a[0]),
        };
        let open = |dir, path, flags: u64, mode: u64| {
            let flags = OFlags::from_bits_retain(flags as u32);
            let follow =
                !flags.contains(OFlags::NOFOLLOW) && !flags.contains(OFlags::CREATE | OFlags::EXCL);
            Self::Open { at: Place { follow, ..at(dir, path, 0) }, flags, mode: mode as u32 }
        };
        let change = |at, change| Self::Change { at, change };
        let times = |address, unit| Change::Times { address, unit };
        Some(match name {
            "stat" | "lstat" | "access" | "chdir" => Self::Look(by_prefix()),
            "newfstatat" | "faccessat2" => Self::Look(at(a[0], a[1], a[3])),
            "statx" => Self::Look(at(a[0], a[1], a[2] & NOFOLLOW)),
            "faccessat" => Self::Look(at(a[0], a[1], 0)),
            "execve" => Self::Exec(file(a[0])),
            "execveat" => Self::Exec(at(a[0], a[1], a[4])),
            "open" => open(CWD, a[0], a[1], a[2]),
            "openat" => open(a[0], a[1], a[2], a[3]),
            "creat" => {
                open(CWD, a[0], (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64, a[1])
            }
            "mkdir" => Self::MakeDirectory { at: entry(CWD, a[0]), mode: a[1] as u32 },
            "mkdirat" => Self::MakeDirectory { at: entry(a[0], a[1]), mode: a[2] as u32 },
            "mknod" => Self::MakeNode { at: entry(CWD, a[0]), mode: a[1] as u32 },
            "mknodat" => Self::MakeNode { at: entry(a[0], a[1]), mode: a[2] as u32 },
            "symlink" => Self::MakeLink { target: a[0], at: entry(CWD, a[1]) },
            "symlinkat" => Self::MakeLink { target: a[0], at: entry(a[1], a[2]) },
            "unlink" | "rmdir" => Self::Remove { at: entry(CWD, a[0]), directory: name == "rmdir" },
            "unlinkat" => {
                Self::Remove { at: entry(a[0], a[1]), directory: a[2] as i32 & AT_REMOVEDIR != 0 }
            }
            "rename" => Self::Rename { from: entry(CWD, a[0]), to: entry(CWD, a[1]), flags: 0 },
            "renameat" => Self::Rename { from: entry(a[0], a[1]), to: entry(a[2], a[3]), flags: 0 },
            "renameat2" => {
                Self::Rename { from: entry(a[0], a[1]), to: entry(a[2], a[3]), flags: a[4] as u32 }
            }
            "link" => Self::HardLink { from: entry(CWD, a[0]), to: entry(CWD, a[1]) },
            "linkat" => {
                let follow = a[4] as i32 & AT_SYMLINK_FOLLOW != 0;
                Self::HardLink {
                    from: Place { follow, ..entry(a[0], a[1]) },
                    to: entry(a[2], a[3]),
                }
            }
            "truncate" => Self::Truncate { at: file(a[0]), length: a[1] },
            "chmod" | "fchmod" => change(by_prefix(), Change::Mode(a[1] as u32)),
            "fchmodat" => change(at(a[0], a[1], 0), Change::Mode(a[2] as u32)),
            "fchmodat2" => change(at(a[0], a[1], a[3]), Change::Mode(a[2] as u32)),
            "chown" | "fchown" | "lchown" => {
                change(by_prefix(), Change::Owner(a[1] as u32, a[2] as u32))
            }
            "fchownat" => change(at(a[0], a[1], a[4]), Change::Owner(a[2] as u32, a[3] as u32)),
            "utime" => change(file(a[0]), times(a[1], None)),
            "utimes" => change(file(a[0]), times(a[1], Some(1000))),
            "futimesat" => change(at_or_descriptor(0), times(a[2], Some(1000))),
            "utimensat" => change(at_or_descriptor(a[3]), times(a[2], Some(1))),
            "setxattr" | "lsetxattr" | "fsetxattr" => change(
                by_prefix(),
                Change::SetAttribute {
                    name: a[1],
                    value: a[2],
                    size: a[3] as usize,
                    flags: a[4] as u32,
                },
            ),
            "removexattr" | "lremovexattr" | "fremovexattr" => {
                change(by_prefix(), Change::RemoveAttribute { name: a[1] })
            }
            _ => return None,
        })
    }
}

pub fn is_writing(flags: OFlags) -> bool {
    !flags.contains(OFlags::PATH)
        && flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC)
}
