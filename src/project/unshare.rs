//! Giving a workspace its own copy of each file that is hard-linked to one outside it.

use crate::tree::{self, open_directory};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid};
use std::fs::{File, FileTimes};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Replaces the file that has these `names`, which are real paths, by a copy that has only those.
pub fn unshare(names: &[PathBuf]) -> io::Result<()> {
    let temporary = format!(".stockade-copy-{}", std::process::id());
    let mut first = None;
    for path in names {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let dir = open_directory(parent)?;
        let made = match &first {
            None => copy(&dir, name.as_ref(), &temporary),
            Some((from, its_name)) => {
                Ok(fs::linkat(from, *its_name, &dir, &temporary, AtFlags::empty())?)
            }
        };
        let replaced = made.and_then(|()| Ok(fs::renameat(&dir, &temporary, &dir, name)?));
        if replaced.is_err() {
            let _ = fs::unlinkat(&dir, &temporary, AtFlags::empty());
        }
        tree::naming(path, replaced)?;
        first.get_or_insert((dir, name));
    }
    Ok(())
}

fn copy(dir: &std::os::fd::OwnedFd, from: &Path, to: &str) -> io::Result<()> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut source = File::from(fs::openat(dir, from, flags, Mode::empty())?);
    let meta = source.metadata()?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(dir, to, flags, Mode::RUSR | Mode::WUSR)?);
    // The kernel shares the blocks where the filesystem can.
    io::copy(&mut source, &mut file)?;
    // Only root can give a file away, or give it a group that it is not in.
    let _ = fs::fchown(&file, Some(Uid::from_raw(meta.uid())), Some(Gid::from_raw(meta.gid())));
    fs::fchmod(&file, Mode::from_raw_mode((meta.mode() & 0o777) as _))?;
    file.set_times(FileTimes::new().set_accessed(meta.accessed()?).set_modified(meta.modified()?))
}
