//! Writing a run's private git state, and showing it to the run where there are no mounts.

use super::super::Notifier;
use super::super::caller::Caller;
use super::super::decode::Place;
use super::super::name::{Name, Writer};
use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use stockade_git::private;
use stockade_jail::sys::errno;
use stockade_policy::git::names::is_state;
use stockade_policy::git::{GitHome, GitWrite};
use stockade_policy::plan::linux::Intercept;

/// The private file that the link at `name` in the git directory leads to.
fn behind(home: &GitHome, name: &Path) -> Name {
    Name { path: home.private().join(name), kind: None, writer: Writer::Private, has_slash: false }
}

impl Notifier {
    /// The private file that the run sees at the real path `path`.
    pub(in super::super) fn private_at(&self, path: &Path) -> Option<Name> {
        let mut homes = self.policy.git.homes.iter();
        homes.find_map(|home| {
            Some(behind(
                home,
                path.strip_prefix(&home.view).ok().filter(|it| it.file_name().is_some())?,
            ))
        })
    }

    /// The same, for a call that only reads, in a sandbox whose view is as empty as the host's.
    pub(in super::super) fn private_to_read(&self, caller: &Caller, at: Place) -> Option<Name> {
        if !self.intercepts(Intercept::PRIVATE) {
            return None;
        }
        // This spares most calls a look at their paths.
        let given = caller.string(at.path?).ok()?;
        given.as_encoded_bytes().windows(3).find(|it| it == b"git")?;
        self.locate(caller, at).filter(|name| name.writer == Writer::Private)
    }

    pub(super) fn open_private(&self, name: &Name, flags: OFlags, mode: Mode) -> Result<File> {
        name.open(flags, mode | Mode::RUSR)
    }

    /// The places and the relative name of the private `name`, with the host's state there taken over.
    fn claim<'a>(&'a self, name: &'a Name) -> Result<(&'a GitHome, &'a Path)> {
        let home = self.home_of(&name.path)?;
        let inside = name.path.strip_prefix(&home.git_dir).map_err(|_| Errno::ACCESS)?;
        if inside.to_str().is_some_and(is_state) {
            private::take_over(home, inside).map_err(errno)?;
        }
        match name.metadata() {
            Ok(meta) if meta.is_dir() => Err(Errno::ISDIR),
            Ok(_) if !private::is_linked(home, inside) => Err(Errno::ACCESS),
            _ => Ok((home, inside)),
        }
    }

    /// Opens the private file that `name`, in the git directory, is or will be a link to.
    pub(super) fn make_private(&self, name: &Name, flags: OFlags, mode: Mode) -> Result<File> {
        let (home, inside) = self.claim(name)?;
        let file = behind(home, inside);
        if !private::is_linked(home, inside) && flags.contains(OFlags::CREATE) {
            // The file first, since a link is taken away only with its file.
            name.split()?;
            fs::create_dir_all(file.path.parent().unwrap_or(&file.path)).map_err(errno)?;
            let _ = file.unlink(AtFlags::empty());
            let opened = self.open_private(&file, flags, mode)?;
            return private::link(home, inside).map(|()| opened).map_err(errno);
        }
        name.metadata()?;
        self.open_private(&file, flags, mode)
    }

    /// So that a directory with nothing in it is there in the next run too.
    pub(super) fn mirror_directory(&self, name: &Name) -> Result<()> {
        let home = self.home_of(&name.path)?;
        let mirror =
            behind(home, name.path.strip_prefix(&home.git_dir).map_err(|_| Errno::ACCESS)?).path;
        let _ = fs::remove_dir_all(&mirror);
        fs::create_dir_all(mirror).map_err(errno)
    }

    pub(super) fn remove_private(&self, name: &Name, flags: AtFlags) -> Result<()> {
        if flags.contains(AtFlags::REMOVEDIR) {
            name.unlink(flags)?;
            let home = self.home_of(&name.path)?;
            // An editor can have left files there that have no link.
            let _ = fs::remove_dir_all(
                behind(home, name.path.strip_prefix(&home.git_dir).map_err(|_| Errno::ACCESS)?)
                    .path,
            );
            return Ok(());
        }
        let (home, inside) = self.claim(name)?;
        name.unlink(flags)?;
        let _ = behind(home, inside).unlink(flags);
        Ok(())
    }

    /// Moves a file to or from a private name, which can be on another filesystem.
    pub(super) fn move_by_copy(
        &self,
        from: &Name,
        to: &Name,
        flags: RenameFlags,
        keeps_source: bool,
    ) -> Result<()> {
        if flags.contains(RenameFlags::NOREPLACE) && to.metadata().is_ok() {
            return Err(Errno::EXIST);
        }
        let source = match from.git_write() {
            Some(GitWrite::Private { .. }) => {
                self.make_private(from, OFlags::RDONLY, Mode::empty())?
            }
            _ => {
                self.before_removal(from).and_then(|()| from.open(OFlags::RDONLY, Mode::empty()))?
            }
        };
        if from.path == to.path {
            return Ok(());
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
        let mut copy =
            self.git_open(to, flags, Mode::from_raw_mode(0o644)).ok_or(Errno::ACCESS)??;
        let length = source.metadata().map_err(errno)?.len();
        io::copy(&mut source.take(length), &mut copy).map_err(errno)?;
        if keeps_source {
            Ok(())
        } else {
            self.git_remove(from, false).unwrap_or(Err(Errno::ACCESS))
        }
    }
}
