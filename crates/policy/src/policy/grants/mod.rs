//! Turning the paths that profiles name into rules on real paths.

mod expand;
mod settle;
mod toolchains;

use super::caller::Caller;
use super::files::{Access, Rule};
use super::globs::{Globber, could_be_opened_up};
use super::home::KeptContents;
use super::installed::public::Public;
use super::installed::{Moved, moved_places};
use super::links::{Suspicion, WritableTrees};
use super::paths::{Kind, Recorder, Resolved, Resolver, is_glob, is_within};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::profile::{Layer, Origin};
use crate::text::quoted;
use std::path::{Path, PathBuf};
use std::sync::Arc;

struct Wanted {
    at: Resolved,
    access: Access,
    origin: Origin,
    optional: bool,
}

impl Wanted {
    fn refusal(&self, cause: &str) -> Error {
        ErrorKind::Policy.because(format!("{}: {} {cause}", self.origin, quoted(&self.at.path)))
    }

    fn rule(&self) -> Rule {
        Rule { access: self.access, origin: self.origin.clone(), node: self.at.node }
    }

    /// What is wrong with granting this kind of file in this way.
    fn misfit(&self) -> Option<&'static str> {
        use {Access::*, Kind::Directory};
        match (self.access, self.at.node.map(|node| node.kind)) {
            _ if is_within(&self.at.path, "/proc".as_ref()) => {
                Some("is in /proc, which is the run's own")
            }
            _ if self.at.path.as_os_str() == "/dev" && self.access != Deny => {
                Some("is the run's own; name the devices in it that you mean")
            }
            (Deny | Mask | Protect, _) | (Scratch, None | Some(Directory)) => None,
            (Scratch, _) => Some("is not a directory"),
            (_, None) if is_glob(self.at.path.as_os_str()) => Some(
                "does not exist; globs work only in `deny`, `mask`, `protect` and [filesystem.optional]",
            ),
            (_, None) => Some("does not exist; create it, or list it in [filesystem.optional]"),
            (Device, Some(Kind::Device | Directory)) | (Socket, Some(Kind::Socket)) => None,
            (Device, _) => Some("is not a device"),
            (Socket, _) => Some("is not a unix socket"),
            (_, Some(Kind::Device)) => Some("is a device; grant it with --device or `devices`"),
            (_, Some(Kind::Socket)) => {
                Some("is a socket; grant it with --socket-path or `sockets`")
            }
            _ => None,
        }
    }
}

/// Collects what is asked for, then settles it into [`Files`](super::Files).
pub(crate) struct Grants<'a> {
    pub caller: &'a Caller,
    pub cwd: &'a Path,
    pub recorder: &'a Recorder,
    resolver: Resolver,
    globber: Globber,
    wanted: Vec<Wanted>,
    /// Trees where a run, this one or an earlier one, may have planted a link.
    untrusted: WritableTrees<'a>,
    unmatched: Vec<Origin>,
    /// Where each glob of the entry that is being expanded starts, and the rest of it.
    globs: Vec<(PathBuf, PathBuf)>,
    patterns: Vec<(glob::Pattern, Rule)>,
    /// Paths that no rule may leave more open than this.
    reserved: Vec<Wanted>,
    /// Links to keep besides those on the way to a grant.
    links: Vec<(PathBuf, PathBuf)>,
    pub moved: Vec<Moved>,
    pub kept: Option<KeptContents>,
    /// Granted wherever no other rule says anything.
    pub public: Option<Arc<Public>>,
}

impl<'a> Grants<'a> {
    pub(crate) fn new(caller: &'a Caller, cwd: &'a Path, recorder: &'a Recorder) -> Self {
        let mut untrusted = WritableTrees::new(caller, recorder);
        untrusted.add_workspace(cwd);
        Self {
            caller,
            cwd,
            recorder,
            resolver: recorder.resolver(),
            globber: Globber::new(recorder),
            wanted: Vec::with_capacity(128),
            untrusted,
            unmatched: Vec::new(),
            globs: Vec::new(),
            patterns: Vec::new(),
            reserved: Vec::new(),
            links: Vec::new(),
            moved: moved_places(caller),
            kept: None,
            public: None,
        }
    }

    pub(crate) fn is_untrusted(&self, path: &Path) -> bool {
        self.untrusted.contains(path)
    }

    pub(crate) fn add_layer(&mut self, layer: &Layer) -> Result<()> {
        let listed = &layer.profile.filesystem;
        let optional = &listed.optional;
        for (key, access, entries) in [
            ("filesystem.read", Access::Read, &listed.read),
            ("filesystem.write", Access::Write, &listed.write),
            ("filesystem.protect", Access::Protect, &listed.protect),
            ("filesystem.deny", Access::Deny, &listed.deny),
            ("filesystem.mask", Access::Mask, &listed.mask),
            ("filesystem.scratch", Access::Scratch, &listed.scratch),
            ("filesystem.devices", Access::Device, &listed.devices),
            ("filesystem.sockets", Access::Socket, &listed.sockets),
            ("filesystem.optional.read", Access::Read, &optional.read),
            ("filesystem.optional.write", Access::Write, &optional.write),
            ("filesystem.optional.scratch", Access::Scratch, &optional.scratch),
            ("filesystem.optional.devices", Access::Device, &optional.devices),
            ("filesystem.optional.sockets", Access::Socket, &optional.sockets),
        ] {
            let optional = key.starts_with("filesystem.optional");
            for (index, entry) in entries.iter().enumerate() {
                let origin = layer.origin(key, index, entry);
                if access == Access::Read && origin.is_from("system") && entry.starts_with("~") {
                    self.add_toolchain(entry, &origin)?;
                    continue;
                }
                for path in self.expand(entry, access, optional, &origin)? {
                    self.add(&path, access, origin.clone(), optional)?;
                }
                for (base, glob) in std::mem::take(&mut self.globs) {
                    self.add_pattern(&base, &glob, access, &origin);
                }
            }
        }
        Ok(())
    }

    /// Keeps a glob that starts at `base`, for the files that come to match it during a run.
    fn add_pattern(&mut self, base: &Path, glob: &Path, access: Access, origin: &Origin) {
        let literal = glob.iter().take_while(|part| !is_glob(part));
        let Some(start) = self.look_up(&base.join(PathBuf::from_iter(literal.clone()))) else {
            return;
        };
        let start = glob::Pattern::escape(&start.path.to_string_lossy());
        let whole = Path::new(&start).join(PathBuf::from_iter(glob.iter().skip(literal.count())));
        let rule = Rule { access, origin: origin.clone(), node: None };
        self.patterns.extend(super::patterns::compile(whole.as_os_str()).map(|it| (it, rule)));
    }

    pub(crate) fn look_up(&mut self, path: &Path) -> Option<Resolved> {
        self.resolver.resolve(path).ok()
    }

    /// Whether the user has granted the directory `dir` or one above it.
    pub(crate) fn is_granted(&self, dir: &Path) -> bool {
        let mut grants =
            self.wanted.iter().filter(|it| matches!(it.access, Access::Read | Access::Write));
        grants.any(|it| !it.origin.is_built_in() && is_within(dir, &it.at.path))
    }

    pub(crate) fn has(&mut self, dir: &Path, name: &str) -> bool {
        self.look_up(&dir.join(name)).is_some_and(|at| at.node.is_some())
    }

    pub(crate) fn planted_link_on<'b>(
        &self,
        at: &'b Resolved,
        suspicion: Suspicion,
    ) -> Option<&'b Path> {
        self.untrusted.planted_link(at, suspicion)
    }

    pub(crate) fn keep_links(&mut self, links: Vec<(PathBuf, PathBuf)>) {
        self.links.extend(links);
    }

    /// Whether the real path `path` is in some grant.
    pub(crate) fn shows(&self, path: &Path) -> bool {
        let mut grants =
            self.wanted.iter().filter(|it| matches!(it.access, Access::Read | Access::Write));
        grants.any(|it| is_within(path, &it.at.path))
    }

    /// Makes the home scratch, unless a rule gives or denies the host's. Returns the default
    /// scratch paths in it, which are then only directories.
    pub(crate) fn add_home(&mut self, origin: &Origin) -> Result<Vec<PathBuf>> {
        let home = &self.caller.home;
        if home.parent().is_none() || self.shows(home) || !self.is_unruled(home) {
            return Ok(Vec::new());
        }
        let is_inner = |it: &mut Wanted| {
            it.access == Access::Scratch
                && it.origin.is_built_in()
                && it.at.path.parent() == Some(home)
        };
        let inner = Vec::from_iter(self.wanted.extract_if(.., is_inner).map(|it| it.at.path));
        self.add(home, Access::Scratch, origin.clone(), true).map(|()| inner)
    }

    pub(crate) fn has_own_home(&self) -> bool {
        self.wanted.iter().any(|it| it.access == Access::Scratch && it.at.path == self.caller.home)
    }

    pub(crate) fn can_write(&self, path: &Path) -> bool {
        self.wanted.iter().any(|it| it.access == Access::Write && is_within(path, &it.at.path))
    }

    /// Whether the real path `path` is in no writable grant, and nothing hides it.
    pub(crate) fn is_unruled(&self, path: &Path) -> bool {
        let mut rules =
            self.wanted.iter().filter(|it| matches!(it.access, Access::Deny | Access::Mask));
        !self.can_write(path) && !rules.any(|it| is_within(path, &it.at.path))
    }

    /// Denies the credential stores of each other home that a grant would show.
    pub(crate) fn deny_other_homes_credentials(&mut self, layers: &[Arc<Layer>]) -> Result<()> {
        let mut homes = Vec::new();
        for wanted in &self.wanted {
            let is_directory = wanted.at.node.is_some_and(|node| node.kind == Kind::Directory);
            let is_grant = matches!(wanted.access, Access::Read | Access::Write);
            if is_grant && is_directory && !wanted.origin.is_from("system") {
                homes.extend(self.caller.homes.around(&wanted.at.path, &mut self.resolver));
            }
        }
        homes.retain(|home| *home != self.caller.home);
        homes.sort();
        homes.dedup();
        for layer in layers.iter().filter(|it| it.origin("", 0, "").is_from("credentials")) {
            for (index, entry) in layer.profile.filesystem.deny.iter().enumerate() {
                let Ok(store) = entry.strip_prefix("~") else { continue };
                for home in &homes {
                    let origin = layer.origin("filesystem.deny", index, entry);
                    self.add(&home.join(store), Access::Deny, origin, false)?;
                }
            }
        }
        Ok(())
    }

    /// Asks for `access` to the absolute `path`.
    pub(crate) fn add(
        &mut self,
        path: &Path,
        access: Access,
        origin: Origin,
        optional: bool,
    ) -> Result<()> {
        let restricts = access.restricts();
        let at = match self.resolver.resolve(path) {
            Ok(at) => at,
            Err(_) if optional || restricts && !could_be_opened_up(path) => return Ok(()),
            Err(error) if restricts && error.raw_os_error() == Some(libc::ELOOP) => return Ok(()),
            Err(error) => return Err(error).or_refuse(ErrorKind::Policy, origin),
        };
        if optional && at.node.is_none() && access != Access::Scratch {
            return Ok(());
        }
        if access == Access::Mask && at.node.is_some_and(|node| node.kind == Kind::Directory) {
            return self.mask_directory(path, &at.path, origin);
        }
        let wanted = Wanted { at, access, origin, optional };
        match wanted.misfit() {
            Some(_) if optional => return Ok(()),
            Some(cause) => return Err(wanted.refusal(cause)),
            None if access == Access::Write => self.untrusted.add(&wanted.at.path),
            None => {}
        }
        self.wanted.push(wanted);
        Ok(())
    }

    /// Masks each file in the directory at `path`, which is really at `real`.
    fn mask_directory(&mut self, path: &Path, real: &Path, origin: Origin) -> Result<()> {
        let all = Path::new("**/*");
        self.add(path, Access::Protect, origin.clone(), false)?;
        self.add_pattern(real, all, Access::Mask, &origin);
        let doing = format_args!("{origin}: {}", quoted(real));
        for file in self.globber.expand(real, all).or_refuse(ErrorKind::Policy, doing)? {
            if file.symlink_metadata().is_ok_and(|meta| !meta.is_dir() && !meta.is_symlink()) {
                self.add(&file, Access::Mask, origin.clone(), false)?;
            }
        }
        Ok(())
    }

    /// Keeps the absolute `path` protected or denied, whatever the profiles say.
    pub(crate) fn reserve(
        &mut self,
        path: &Path,
        access: Access,
        reason: &'static str,
    ) -> Result<()> {
        let origin = Origin::implied(reason);
        match self.resolver.resolve(path) {
            Ok(at) => self.reserved.push(Wanted { at, access, origin, optional: true }),
            Err(error) if self.is_untrusted(path) && could_be_opened_up(path) => {
                return Err(error)
                    .or_refuse(ErrorKind::Policy, format_args!("{origin}: {}", quoted(path)));
            }
            Err(_) => {}
        }
        Ok(())
    }

    /// Forgets every `deny`, `mask` and `protect`.
    pub(crate) fn drop_restrictions(&mut self) {
        self.wanted.retain(|wanted| !wanted.access.restricts());
        self.patterns.clear();
    }
}
