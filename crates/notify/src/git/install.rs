//! Putting a checked file in place. It is a copy that is checked and installed, because the command
//! may still have its own file open.

use super::super::Notifier;
use super::super::name::Name;
use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use stockade_jail::Shown;
use stockade_jail::sys::errno;
use stockade_policy::git::names::{Checked, Object};
use stockade_policy::git::{Checker, refs};
use stockade_policy::paths::Node;
use stockade_policy::project::{redacted, restored};
use stockade_policy::text::quoted;

const MAX_CONFIG_BYTES: u64 = 16 << 20;

pub(super) fn is_packed(kind: Checked) -> bool {
    matches!(kind, Checked::Object(Object::Pack | Object::PackIndex))
}

impl Notifier {
    pub(super) fn with_checker<T>(&self, check: impl FnOnce(&Checker) -> T) -> T {
        let policy = &self.policy;
        check(&Checker {
            git: &policy.git,
            guarded: &|| policy.git_guarded(),
            may_read: &|path| policy.files.is_readable(path),
            staged: &|_| None,
        })
    }

    pub(super) fn install(
        &self,
        from: &Name,
        to: &Name,
        kind: Checked,
        flags: RenameFlags,
        keeps_source: bool,
    ) -> Result<()> {
        self.before_removal(from)?;
        if flags.contains(RenameFlags::NOREPLACE) && to.metadata().is_ok() {
            return Err(Errno::EXIST);
        }
        // Calls are answered one at a time, so the command cannot open it. git takes it for a lock.
        let name = format!(
            "tmp_stockade_{}_{}.lock",
            std::process::id(),
            rustix::thread::gettid().as_raw_pid()
        );
        let copy = Name {
            path: to.path.with_file_name(name),
            kind: None,
            writer: to.writer,
            has_slash: false,
        };
        let installed = self
            .copy_for_checking(from, &copy, to)
            .and_then(|()| self.check_and_place(&copy, to, kind));
        if installed != Ok(true) {
            let _ = copy.unlink(AtFlags::empty());
        }
        installed?;
        if keeps_source { Ok(()) } else { from.unlink(AtFlags::empty()) }
    }

    fn copy_for_checking(&self, from: &Name, copy: &Name, to: &Name) -> Result<()> {
        let mut source = from.open(OFlags::RDONLY, Mode::empty())?;
        let meta = source.metadata().map_err(errno)?;
        let _ = copy.unlink(AtFlags::empty());
        let mut file = copy.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, Mode::RUSR)?;
        let mut fill = || {
            if self.policy.files.redacted.contains_key(&to.path) {
                let mut edited = Vec::new();
                (&source).take(MAX_CONFIG_BYTES).read_to_end(&mut edited)?;
                file.write_all(&restored(&refs::on_host(&to.path).unwrap_or_default(), &edited))?;
            } else {
                // No more than is there now, however the command goes on writing.
                io::copy(&mut (&mut source).take(meta.len()), &mut file)?;
            }
            // git compares the index's time with those of the files in it.
            file.set_modified(meta.modified()?)
        };
        fill().map_err(errno)?;
        let mode = if to.path.ends_with("config") {
            to.metadata()?.mode()
        } else {
            meta.mode() & 0o664 | 0o400
        };
        fs::fchmod(file, Mode::from_raw_mode(mode & 0o777))
    }

    /// Returns whether `copy` has become `to`.
    fn check_and_place(&self, copy: &Name, to: &Name, kind: Checked) -> Result<bool> {
        match self.with_checker(|checker| checker.check(&to.path, kind, &copy.path)) {
            Ok(None) => {}
            Ok(Some(news)) => self.journal.warn(news),
            Err(objection) => {
                return self.refuse(format!(
                    "{} was not replaced: the new one {objection}",
                    quoted(&to.path)
                ));
            }
        }
        if kind.holds_refs() {
            self.record_refs(&to.path)?;
        }
        if let Checked::Object(_) = kind {
            self.git.objects.borrow_mut().insert(Node::from(&copy.metadata()?).identity());
            self.move_object(copy, to)?;
        } else if self.policy.files.redacted.contains_key(&to.path) {
            return self.rewrite_under_cover(&copy.path, &to.path).map(|()| false);
        } else {
            copy.rename_to(to, RenameFlags::empty())?;
        }
        Ok(true)
    }

    /// An object that is there already stays.
    pub(super) fn move_object(&self, from: &Name, to: &Name) -> Result<()> {
        if to.metadata().is_ok() {
            from.unlink(AtFlags::empty())
        } else {
            from.rename_to(to, RenameFlags::empty())
        }
    }

    /// A rename would take away the mount that hides the credentials in the config at `path`.
    fn rewrite_under_cover(&self, source: &Path, path: &Path) -> Result<()> {
        let text = std::fs::read(source).map_err(errno)?;
        let _turn = self.journal.turn_to_cover();
        let file = File::options().write(true).open(path).map_err(errno)?;
        file.write_all_at(&text, 0)
            .and_then(|()| file.set_len(text.len() as u64))
            .map_err(errno)?;
        if !self.jail.has_namespaces() {
            return Ok(());
        }
        self.jail.cover(path, Shown::File(&redacted(&text).unwrap_or(text)))
    }
}
