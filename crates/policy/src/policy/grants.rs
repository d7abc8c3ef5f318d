//! Turning the paths that profiles name into rules on real paths.

use super::caller::Caller;
use super::files::{Access, Files, Rule};
use super::globs::{Globber, could_be_opened_up};
use super::links::{self, Suspicion, WritableTrees};
use super::paths::{Kind, Recorder, Resolved, Resolver, is_glob, is_within};
use super::patterns;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::profile::{Layer, Origin};
use crate::text::quoted;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const WHOLE: &str = "the grant of /";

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
            (Deny | Protect, _) | (Scratch, None | Some(Directory)) => None,
            (Scratch, _) => Some("is not a directory"),
            (_, None) if is_glob(self.at.path.as_os_str()) => Some(
                "does not exist; globs work only in `deny`, `protect` and [filesystem.optional]",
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

/// Collects what is asked for, then settles it into [`Files`].
pub struct Grants<'a> {
    pub caller: &'a Caller,
    cwd: &'a Path,
    pub recorder: &'a Recorder,
    resolver: Resolver,
    globber: Globber,
    wanted: Vec<Wanted>,
    /// Trees where a run, this one or an earlier one, may have planted a link.
    untrusted: WritableTrees<'a>,
    unmatched: Vec<Origin>,
    /// Paths that no rule may leave more open than this.
    reserved: Vec<Wanted>,
}

impl<'a> Grants<'a> {
    pub fn new(caller: &'a Caller, cwd: &'a Path, recorder: &'a Recorder) -> Self {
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
            reserved: Vec::new(),
        }
    }

    pub fn is_untrusted(&self, path: &Path) -> bool {
        self.untrusted.contains(path)
    }

    pub fn add_layer(&mut self, layer: &Layer) -> Result<()> {
        let listed = &layer.profile.filesystem;
        let optional = &listed.optional;
        for (key, access, entries) in [
            ("filesystem.read", Access::Read, &listed.read),
            ("filesystem.write", Access::Write, &listed.write),
            ("filesystem.protect", Access::Protect, &listed.protect),
            ("filesystem.deny", Access::Deny, &listed.deny),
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
                let is_toolchain = access == Access::Read && origin.is_from("system");
                let real = self.caller.real_home.as_ref().filter(|_| is_toolchain);
                let real = real.and_then(|home| Some(home.join(entry.strip_prefix("~").ok()?)));
                for path in self.expand(entry, access, optional, &origin)?.into_iter().chain(real) {
                    self.add(&path, access, origin.clone(), optional)?;
                }
            }
        }
        Ok(())
    }

    /// The absolute paths that one entry of a list stands for.
    fn expand(
        &mut self,
        entry: &Path,
        access: Access,
        optional: bool,
        origin: &Origin,
    ) -> Result<Vec<PathBuf>> {
        let text = entry.as_os_str().as_bytes();
        let is_padded = text.trim_ascii() != text
            && !self.recorder.reading(&self.caller.absolute(entry, self.cwd)).exists();
        if text.is_empty() || is_padded {
            let cause = "the path is empty, or has a space before or after it";
            return Err(ErrorKind::Policy.because(format!("{origin}: {cause}")));
        }
        let restricts = matches!(access, Access::Deny | Access::Protect);
        let literal = self.caller.absolute(entry, self.cwd);
        if !optional && !restricts {
            return Ok(vec![literal]);
        }
        if origin.is_built_in() {
            return self.expand_one(entry, restricts, origin);
        }
        // A file may really have a name that looks like a pattern.
        let is_there = self.recorder.reading(&literal).symlink_metadata().is_ok();
        let mut paths = Vec::new();
        match self.expand_all(entry, restricts, origin) {
            Ok(expanded) => paths = expanded,
            Err(_) if is_there && !is_glob(entry.as_os_str()) => {}
            Err(error) => return Err(error),
        }
        if is_there && !paths.contains(&literal) {
            paths.push(literal);
        }
        if restricts && paths.is_empty() {
            self.unmatched.push(origin.clone());
        }
        Ok(paths)
    }

    /// Expands a pattern that the user wrote.
    fn expand_all(
        &mut self,
        entry: &Path,
        restricts: bool,
        origin: &Origin,
    ) -> Result<Vec<PathBuf>> {
        let refusal = |cause| ErrorKind::Policy.because(format!("{origin}: {cause}"));
        let mut paths = Vec::new();
        for pattern in patterns::expand_braces(entry.as_os_str()).map_err(refusal)? {
            if let Some(cause) = patterns::problem(&pattern) {
                return Err(refusal(cause));
            }
            paths.extend(self.expand_one(pattern.as_ref(), restricts, origin)?);
        }
        Ok(paths)
    }

    /// Expands the variable and the globs of a pattern that has no braces.
    fn expand_one(
        &mut self,
        pattern: &Path,
        restricts: bool,
        origin: &Origin,
    ) -> Result<Vec<PathBuf>> {
        let (bases, rest) = match patterns::split_variable(pattern) {
            Some((name, rest)) => (self.directories_in(name, restricts, origin)?, rest),
            None => {
                let (base, rest) = self.caller.split(pattern, self.cwd);
                (vec![base.to_owned()], rest)
            }
        };
        let mut paths = Vec::new();
        for base in bases {
            if is_glob(rest.as_os_str()) {
                paths
                    .extend(self.globber.expand(&base, rest).or_refuse(ErrorKind::Policy, origin)?);
            } else {
                paths.push(base.join(rest).components().collect());
            }
        }
        Ok(paths)
    }

    /// The places that the variable `name` stands for in a rule.
    fn directories_in(
        &self,
        name: &OsStr,
        restricts: bool,
        origin: &Origin,
    ) -> Result<Vec<PathBuf>> {
        let Some(value) = self.caller.env.get(name).filter(|value| !value.is_empty()) else {
            if restricts && !origin.is_built_in() {
                let cause = "that variable is not set, so the rule would cover nothing";
                return Err(ErrorKind::Policy.because(format!("{origin}: {cause}")));
            }
            return Ok(Vec::new());
        };
        if restricts {
            // It may be a list, as KUBECONFIG is.
            let listed = std::env::split_paths(value).filter(|it| it.as_os_str() != value);
            let named = listed.chain([value.into()]).filter(|it| !it.as_os_str().is_empty());
            return Ok(named.map(|path| self.caller.absolute(&path, self.cwd)).collect());
        }
        // A variable must not open the whole home, nor narrow a venv in the workspace.
        let dir = Path::new(value);
        let real =
            dir.is_absolute().then(|| self.recorder.reading(dir).canonicalize().ok()).flatten();
        let fits =
            |real: &PathBuf| self.caller.can_be_workspace(real) && !real.starts_with(self.cwd);
        Ok(Vec::from_iter(real.filter(fits).map(|_| dir.to_owned())))
    }

    /// Denies the credential stores of each other home that a grant would show.
    pub fn deny_other_homes_credentials(&mut self, layers: &[Arc<Layer>]) -> Result<()> {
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
    pub fn add(
        &mut self,
        path: &Path,
        access: Access,
        origin: Origin,
        optional: bool,
    ) -> Result<()> {
        let restricts = matches!(access, Access::Deny | Access::Protect);
        let at = match self.resolver.resolve(path) {
            Ok(at) => at,
            Err(_) if optional || restricts && !could_be_opened_up(path) => return Ok(()),
            Err(error) if restricts && error.raw_os_error() == Some(libc::ELOOP) => return Ok(()),
            Err(error) => return Err(error).or_refuse(ErrorKind::Policy, origin),
        };
        if optional && at.node.is_none() && access != Access::Scratch {
            return Ok(());
        }
        // A directory called `.env` is often a Python environment rather than secrets.
        let is_default =
            access == Access::Deny && origin.is_built_in() && at.path.parent() == Some(self.cwd);
        if is_default
            && at.node.is_some_and(|node| node.kind == Kind::Directory)
            && at.path.ends_with(".env")
            && self.recorder.reading(&at.path.join("pyvenv.cfg")).exists()
        {
            return Ok(());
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

    /// Keeps the absolute `path` protected or denied, whatever the profiles say.
    pub fn reserve(&mut self, path: &Path, access: Access, reason: &'static str) -> Result<()> {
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

    /// Forgets every `deny` and `protect`.
    pub fn drop_restrictions(&mut self) {
        self.wanted.retain(|wanted| !matches!(wanted.access, Access::Deny | Access::Protect));
    }

    pub fn settle(mut self) -> Result<Files> {
        let mut files =
            Files { unmatched: std::mem::take(&mut self.unmatched), ..Files::default() };
        let (mut protected, mut diverted, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
        // The root comes last, so that a rule for a directory at the top is the more specific.
        self.wanted.sort_by_key(|wanted| wanted.at.path.as_os_str() == "/");
        for wanted in std::mem::take(&mut self.wanted) {
            match wanted.access {
                Access::Protect => protected.push(wanted),
                Access::Deny => restrict(&mut files, wanted),
                _ if self.planted_link(&wanted).is_some() => diverted.push(wanted),
                Access::Scratch => scratch.push(wanted),
                _ => grant(&mut files, wanted, self.recorder)?,
            }
        }
        for wanted in scratch {
            let on_host = files.access(&wanted.at.path).is_some_and(Access::shows_host);
            if wanted.optional && on_host && self.holds_only_own_files(&wanted.at.path) {
                continue;
            }
            if wanted.at.node.is_some() || !on_host {
                grant(&mut files, wanted, self.recorder)?;
            } else if !wanted.optional {
                return Err(wanted.refusal("is inside a grant, so it must exist; create it"));
            }
        }
        // A link that a run could have made leads only to what is granted anyway.
        for mut wanted in diverted {
            let standing = files.access(&wanted.at.path);
            if wanted.access == Access::Scratch
                || !standing.is_some_and(|it| it.includes(wanted.access))
            {
                if let Some(link) = self.planted_link(&wanted).filter(|_| !wanted.optional) {
                    let cause = links::explain(link, &wanted.at);
                    return Err(ErrorKind::Policy.because(format!("{}: it {cause}", wanted.origin)));
                }
                continue;
            }
            files.links.extend(wanted.at.links.iter().cloned());
            if wanted.access == Access::Read && !wanted.origin.is_built_in() {
                wanted.access = Access::Protect;
                protected.push(wanted);
            }
        }
        for wanted in protected {
            restrict(&mut files, wanted);
        }
        for wanted in self.reserved.drain(..) {
            reserve(&mut files, wanted, self.recorder);
        }
        self.add_empty_directories(&mut files);
        Ok(files)
    }

    /// Whether `dir` is there only because stockade made its own directory in it.
    fn holds_only_own_files(&self, dir: &Path) -> bool {
        let is_own = |path: PathBuf| self.reserved.iter().any(|own| own.at.path == path);
        self.reserved.iter().any(|own| own.at.path.parent() == Some(dir))
            && self
                .recorder
                .reading(dir)
                .read_dir()
                .is_ok_and(|mut entries| entries.all(|it| it.is_ok_and(|it| is_own(it.path()))))
    }

    fn planted_link<'b>(&self, wanted: &'b Wanted) -> Option<&'b Path> {
        let is_default = wanted.origin.is_built_in();
        let suspicion = if is_default { Suspicion::ThisRun } else { Suspicion::Checkouts };
        self.untrusted.planted_link(&wanted.at, suspicion)
    }

    fn add_empty_directories(&self, files: &mut Files) {
        let empty =
            |reason| Rule { access: Access::Empty, origin: Origin::implied(reason), node: None };
        files.rules.insert("/dev".into(), empty("default"));
        for dir in [&self.caller.home, self.cwd] {
            let replaceable = match files.governing(dir) {
                Some((at, rule)) => {
                    matches!(rule.access, Access::Scratch | Access::Empty) && at != dir
                }
                None => dir.parent().is_some(),
            };
            if replaceable {
                files.rules.insert(dir.to_owned(), empty("default"));
            }
        }
        files.links.extend(self.caller.home_links.iter().cloned());
    }
}

fn grant(files: &mut Files, wanted: Wanted, recorder: &Recorder) -> Result<()> {
    // The root is always the sandbox's own, so a grant of it is a grant of what it holds.
    if wanted.at.path.parent().is_none() {
        for entry in recorder
            .reading("/".as_ref())
            .read_dir()
            .or_refuse(ErrorKind::Policy, &wanted.origin)?
            .flatten()
        {
            let (path, Ok(meta)) = (entry.path(), entry.metadata()) else { continue };
            if let Ok(target) = path.read_link() {
                files.links.insert(path, target);
            } else if entry.file_name() != "proc"
                && files.rules.get(&path).is_none_or(|it| it.origin.is_implied_by(WHOLE))
            {
                let rule = Rule { node: Some((&meta).into()), ..wanted.rule() };
                files.add(path, Rule { origin: Origin::implied(WHOLE), ..rule });
            }
        }
    }
    files.add(wanted.at.path.clone(), wanted.rule());
    files.links.extend(wanted.at.links);
    Ok(())
}

fn restrict(files: &mut Files, wanted: Wanted) {
    let rule = wanted.rule();
    if rule.node.is_none() {
        files.absent.push((wanted.at.path, rule));
        return;
    }
    files.fixed_links.extend(wanted.at.links.into_iter().map(|(link, _)| link));
    // Protecting a path does not grant it.
    if rule.access == Access::Deny || files.is_writable(&wanted.at.path) {
        files.add(wanted.at.path, rule);
    }
}

fn reserve(files: &mut Files, wanted: Wanted, recorder: &Recorder) {
    let path = wanted.at.path.clone();
    let open = |access: Access| access.shows_host() && access < wanted.access;
    let is_open =
        |access| open(access) && (wanted.access == Access::Deny || access == Access::Write);
    for (_, rule) in files.rules.iter_mut().filter(|(at, _)| is_within(at, &path)) {
        if is_open(rule.access) {
            (rule.access, rule.origin) = (wanted.access, wanted.origin.clone());
        }
    }
    let is_exposed = files.access(&path).is_some_and(is_open);
    if is_exposed && wanted.at.node.is_none() && could_be_made(&path) {
        recorder.give_up();
        files.add(path.clone(), wanted.rule());
        files.unmade.push(path);
    } else if is_exposed {
        restrict(files, wanted);
    } else {
        files.fixed_links.extend(wanted.at.links.into_iter().map(|(link, _)| link));
    }
}

fn could_be_made(path: &Path) -> bool {
    let nearest = path.ancestors().find(|dir| dir.exists());
    nearest.is_some_and(|dir| {
        dir.is_dir() && rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok()
    })
}
