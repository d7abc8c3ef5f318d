//! Making the copy of `/etc` that a plan names, and removing those that are no longer used.

use crate::caller::make_own_directory;
use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::Duration;
use stockade_jail::spec::Step;
use stockade_policy::installed::public::{ETC, Stamp, stamp_of};
use stockade_policy::plan::linux::EtcCopy;

/// A copy that no sandbox is using is removed once it is this old.
const LIFE: Duration = Duration::from_secs(24 * 3600);

/// Returns a lock, which keeps the copy from being removed. It is made only if `may_write`.
pub fn open_or_make(copy: &EtcCopy, may_write: bool) -> io::Result<File> {
    let dir = match File::open(&copy.dir) {
        Err(error) if may_write && error.kind() == io::ErrorKind::NotFound => {
            make(copy)?;
            File::open(&copy.dir)?
        }
        opened => opened?,
    };
    dir.lock_shared()?;
    // Another user's could hold anything.
    let meta = dir.metadata()?;
    if meta.uid() != rustix::process::geteuid().as_raw() || meta.nlink() == 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(dir)
}

fn make(copy: &EtcCopy) -> io::Result<()> {
    let parent = EtcCopy::parent();
    make_own_directory(&parent)?;
    remove_unused(&parent)?;
    let new = tempfile::tempdir_in(&parent)?;
    let place = |path: &CStr| new.path().join(OsStr::from_bytes(&path.to_bytes()["etc/".len()..]));
    for step in &copy.steps {
        match step {
            Step::Directory { path, mode } => {
                fs::create_dir(place(path))?;
                fs::set_permissions(place(path), Permissions::from_mode(*mode))?;
            }
            Step::File { path, mode, contents } => {
                fs::write(place(path), contents)?;
                fs::set_permissions(place(path), Permissions::from_mode(mode | 0o400))?;
            }
            Step::Link { path, target } => {
                symlink(OsStr::from_bytes(target.to_bytes()), place(path))?
            }
            _ => return Err(io::ErrorKind::InvalidInput.into()),
        }
    }
    let examined =
        copy.public.examined.iter().map(|(path, stamp)| (Path::new(path), *stamp)).collect();
    for path in &copy.copied {
        let inside = path.strip_prefix(ETC).map_err(io::Error::other)?;
        copy_tree(path, &new.path().join(inside), &examined)?;
    }
    fs::set_permissions(new.path(), Permissions::from_mode(0o755))?;
    match fs::rename(new.path(), &copy.dir) {
        Err(_) if copy.dir.is_dir() => Ok(()),
        renamed => renamed,
    }
}

/// Fails if anything is no longer as it was when it was found to be public.
fn copy_tree(from: &Path, to: &Path, examined: &HashMap<&Path, Stamp>) -> io::Result<()> {
    let check = |meta: Metadata| match examined.get(from) == Some(&stamp_of(&meta)) {
        true => Ok(meta),
        false => Err(io::Error::other("it has changed")),
    };
    if let Ok(text) = from.read_link() {
        return symlink(text, to);
    }
    let mut source = File::open(from)?;
    let copy = if check(source.metadata()?)?.is_dir() {
        fs::create_dir(to)?;
        for entry in from.read_dir()? {
            let name = entry?.file_name();
            copy_tree(&from.join(&name), &to.join(name), examined)?;
        }
        File::open(to)?
    } else {
        let mut copy = File::create_new(to)?;
        io::copy(&mut source, &mut copy)?;
        copy
    };
    let meta = check(source.metadata()?)?;
    copy.set_modified(meta.modified()?)?;
    copy.set_permissions(Permissions::from_mode(meta.mode() & 0o755 | 0o600))
}

fn remove_unused(parent: &Path) -> io::Result<()> {
    for entry in parent.read_dir()?.flatten() {
        let is_old = entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > LIFE);
        if is_old
            && let Ok(dir) = File::open(entry.path())
            && dir.try_lock().is_ok()
        {
            // Half of one must never be found under its name.
            let spent = entry.path().with_extension("spent");
            let _ = fs::rename(entry.path(), &spent).and_then(|()| crate::tree::remove(&spent));
        }
    }
    Ok(())
}
