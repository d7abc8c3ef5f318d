//! The many system calls that take a path, reduced to the few things that they do.

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::fs::OFlags;

/// How a call names a file.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    pub dir: i32,
    /// The address of the path. Absent if `dir` is itself the file.
    pub path: Option<u64>,
    pub follow: bool,
    pub may_be_empty: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Change {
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
pub(crate) enum FileCall {
    Look(Place),
    /// `to` is the address of the result. There is a `mask` if the call is statx.
    Stat {
        at: Place,
        to: u64,
        mask: Option<u32>,
    },
    /// access(2), and its mode.
    Access(Place, i32),
    /// The value of the extended attribute `name`, or else the list of names.
    ReadAttributes {
        at: Place,
        name: Option<u64>,
        to: u64,
        size: u64,
    },
    Exec(Place),
    Open {
        at: Place,
        flags: OFlags,
        mode: u32,
    },
    MakeDirectory {
        at: Place,
        mode: u32,
    },
    MakeNode {
        at: Place,
        mode: u32,
    },
    MakeLink {
        at: Place,
        target: u64,
    },
    Remove {
        at: Place,
        directory: bool,
    },
    Rename {
        from: Place,
        to: Place,
        flags: u32,
    },
    HardLink {
        from: Place,
        to: Place,
    },
    Truncate {
        at: Place,
        length: u64,
    },
    Change {
        at: Place,
        change: Change,
    },
}

impl Place {
    /// As the `*at` calls name a file, with their `AT_` flags.
    pub(crate) fn at(dir: u64, path: u64, flags: u64) -> Self {
        Self {
            dir: dir as i32,
            path: Some(path),
            follow: flags as i32 & AT_SYMLINK_NOFOLLOW == 0,
            may_be_empty: flags as i32 & AT_EMPTY_PATH != 0,
        }
    }

    /// What a path leads to.
    pub(crate) fn file(path: u64) -> Self {
        Self::at(AT_FDCWD as u64, path, 0)
    }

    /// A name in a directory, even if it is a link.
    pub(crate) fn entry(path: u64) -> Self {
        Self::entry_at(AT_FDCWD as u64, path)
    }

    pub(crate) fn entry_at(dir: u64, path: u64) -> Self {
        Self::at(dir, path, AT_SYMLINK_NOFOLLOW as u64)
    }

    pub(crate) fn descriptor(fd: u64) -> Self {
        Self { path: None, ..Self::at(fd, 0, 0) }
    }

    /// For the calls that act on their descriptor when the path is null.
    pub(crate) fn at_or_descriptor(dir: u64, path: u64, flags: u64) -> Self {
        if path == 0 { Self::descriptor(dir) } else { Self::at(dir, path, flags) }
    }
}

impl Change {
    pub(crate) fn mode(mode: u64) -> Self {
        Self::Mode(mode as u32)
    }

    pub(crate) fn owner(user: u64, group: u64) -> Self {
        Self::Owner(user as u32, group as u32)
    }

    pub(crate) fn times(address: u64, unit: Option<i64>) -> Self {
        Self::Times { address, unit }
    }

    pub(crate) fn set_attribute([_, name, value, size, flags, _]: [u64; 6]) -> Self {
        Self::SetAttribute { name, value, size: size as usize, flags: flags as u32 }
    }

    pub(crate) fn of(self, at: Place) -> FileCall {
        FileCall::Change { at, change: self }
    }
}

impl FileCall {
    pub(crate) fn places(self) -> impl Iterator<Item = Place> {
        let (first, second) = match self {
            Self::Rename { from, to, .. } | Self::HardLink { from, to } => (from, Some(to)),
            Self::Look(at)
            | Self::Access(at, _)
            | Self::Exec(at)
            | Self::ReadAttributes { at, .. }
            | Self::Stat { at, .. }
            | Self::Open { at, .. }
            | Self::MakeDirectory { at, .. }
            | Self::MakeNode { at, .. }
            | Self::MakeLink { at, .. }
            | Self::Remove { at, .. }
            | Self::Truncate { at, .. }
            | Self::Change { at, .. } => (at, None),
        };
        [first].into_iter().chain(second)
    }

    pub(crate) fn open([path, flags, mode, ..]: [u64; 6]) -> Self {
        Self::openat([AT_FDCWD as u64, path, flags, mode, 0, 0])
    }

    pub(crate) fn chmod([path, mode, ..]: [u64; 6]) -> Self {
        Change::mode(mode).of(Place::file(path))
    }

    pub(crate) fn fchmod([fd, mode, ..]: [u64; 6]) -> Self {
        Change::mode(mode).of(Place::descriptor(fd))
    }

    pub(crate) fn fchmodat([dir, path, mode, ..]: [u64; 6]) -> Self {
        Change::mode(mode).of(Place::at(dir, path, 0))
    }

    pub(crate) fn fchmodat2([dir, path, mode, flags, ..]: [u64; 6]) -> Self {
        Change::mode(mode).of(Place::at(dir, path, flags))
    }

    pub(crate) fn chown([path, user, group, ..]: [u64; 6]) -> Self {
        Change::owner(user, group).of(Place::file(path))
    }

    pub(crate) fn lchown([path, user, group, ..]: [u64; 6]) -> Self {
        Change::owner(user, group).of(Place::entry(path))
    }

    pub(crate) fn fchown([fd, user, group, ..]: [u64; 6]) -> Self {
        Change::owner(user, group).of(Place::descriptor(fd))
    }

    pub(crate) fn fchownat([dir, path, user, group, flags, _]: [u64; 6]) -> Self {
        Change::owner(user, group).of(Place::at(dir, path, flags))
    }

    pub(crate) fn statx([dir, path, flags, mask, to, _]: [u64; 6]) -> Self {
        Self::Stat { at: Place::at(dir, path, flags), to, mask: Some(mask as u32) }
    }

    pub(crate) fn fstatat([dir, path, to, flags, ..]: [u64; 6]) -> Self {
        Self::Stat { at: Place::at(dir, path, flags), to, mask: None }
    }

    pub(crate) fn openat([dir, path, flags, mode, ..]: [u64; 6]) -> Self {
        let flags = OFlags::from_bits_retain(flags as u32);
        let follow =
            !flags.contains(OFlags::NOFOLLOW) && !flags.contains(OFlags::CREATE | OFlags::EXCL);
        Self::Open { at: Place { follow, ..Place::at(dir, path, 0) }, flags, mode: mode as u32 }
    }
}

pub(crate) fn is_writing(flags: OFlags) -> bool {
    !flags.contains(OFlags::PATH)
        && flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC)
}

/// Whether an open with `flags` gives a file to read and nothing more.
pub(crate) fn is_reading(flags: OFlags) -> bool {
    !flags.intersects(OFlags::ACCMODE | OFlags::PATH | OFlags::DIRECTORY)
}

/// Whether an open with `flags` can only give a directory to list.
pub(crate) fn is_listing(flags: OFlags) -> bool {
    flags.contains(OFlags::DIRECTORY) && !flags.intersects(OFlags::ACCMODE | OFlags::PATH)
}
