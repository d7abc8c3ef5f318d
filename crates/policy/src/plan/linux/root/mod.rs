//! The sandbox's root filesystem, as a list of steps.
//!
//! One tmpfs is both the root and all scratch space. Its `proc` directory is the staging directory:
//! masks, and whatever else must cover a path of the host's, are made there and mounted into place. The
//! last mount, the real `/proc`, hides it.

mod home;
mod pins;

use super::etc::EtcCopy;
use super::host::Host;
use super::landlock::rights_of;
use crate::plan::home::{Fixture, HomePlan};
use crate::plan::{BUNDLE, Overlay, Setup};
use crate::policy::installed::public::ETC;
use crate::policy::paths::is_within;
use crate::policy::{Access, GENERATED_FILES, PathMap, Policy, Rule};
use crate::profile::Guarantee;
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use stockade_jail::spec::{CPath, HOSTNAME, Mode, NEW_ROOT, Rights, Source, Step, c_path};
use stockade_jail::{GATEWAY, PINNED_DESCRIPTOR};

/// Holds a link to a pinned script's descriptor, so that the script keeps its name.
pub const PINNED_SCRIPTS: &str = "/dev/pinned";
/// Holds the certificates by which a run trusts its inspector.
pub(super) const TRUST_FILES: &str = "/dev/trust";

/// Files of `/proc` that only root can read.
const ROOT_ONLY: [&str; 7] = [
    "kpagecount",
    "kpageflags",
    "kpagecgroup",
    "pagetypeinfo",
    "slabinfo",
    "timer_list",
    "vmallocinfo",
];

/// What a directory of the new root is made of.
enum Area {
    Host(Access),
    /// A directory of the tmpfs, at this path relative to the new root.
    Own(PathBuf, Access),
    /// A kept home. The supervisor makes what is needed in it.
    Kept,
}

pub(super) struct Root {
    pub steps: Vec<Step<'static>>,
    pub etc: Option<EtcCopy>,
    pub home: Option<HomePlan>,
    /// Each scratch path, and where its files are in the tmpfs.
    pub scratch: Vec<(PathBuf, PathBuf)>,
}

struct Builder<'a> {
    policy: &'a Policy,
    setup: &'a Setup,
    /// Directories, files and links. They come first, so that mounts can be reordered.
    made_steps: Vec<Step<'static>>,
    /// The system's own read-only paths and devices, which are bound and sealed in bulk.
    bulk_read_only: Vec<Step<'static>>,
    bulk_devices: Vec<Step<'static>>,
    steps: Vec<Step<'static>>,
    areas: PathMap<Area>,
    made: foldhash::HashSet<OsString>,
    staged: usize,
    /// What is to be in the copy of `/etc`, if there is one.
    copied: Option<Vec<PathBuf>>,
    pinned: BTreeSet<PathBuf>,
    fixtures: Vec<(PathBuf, Fixture)>,
    scratch: Vec<(PathBuf, PathBuf)>,
}

fn inside(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

pub(super) fn plan(
    policy: &Policy,
    setup: &Setup,
    host: &Host,
    trust_source: Option<&Path>,
) -> Root {
    let areas = PathMap::from_iter([("/".into(), Area::Own(PathBuf::new(), Access::Empty))]);
    let mut root = Builder {
        policy,
        setup,
        made_steps: Vec::new(),
        bulk_read_only: Vec::new(),
        bulk_devices: Vec::new(),
        steps: Vec::new(),
        areas,
        made: Default::default(),
        staged: 0,
        copied: (!host.no_etc_copy && EtcCopy::suits(policy)).then(Vec::new),
        pinned: BTreeSet::new(),
        fixtures: Vec::new(),
        scratch: Vec::new(),
    };
    root.made_steps.push(Step::File { path: c_path("proc/mask"), mode: 0, contents: b"".into() });
    for (path, rule) in policy.files.rules.iter().filter(|(path, _)| path.parent().is_some()) {
        root.add_rule(path, rule);
    }
    root.add_git_places();
    root.add_terminals();
    for (path, target) in &policy.files.links {
        root.add_link(path, target);
    }
    if let Some(name) = &setup.pinned_script {
        let descriptor = format!("/proc/self/fd/{PINNED_DESCRIPTOR}");
        root.add_link(&Path::new(PINNED_SCRIPTS).join(name), descriptor.as_ref());
    }
    if !policy.waives(Guarantee::Network) {
        let resolver = format!("nameserver {GATEWAY}\n");
        let hosts = format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n");
        let sources = "passwd: files\ngroup: files\nhosts: files dns\n".to_owned();
        for (path, contents) in GENERATED_FILES.into_iter().zip([hosts, resolver, sources]) {
            root.add_file(path.as_ref(), contents.into());
        }
    }
    for (path, contents) in &setup.replaced_files {
        root.replace_file(path, contents.clone());
    }
    if let Some(dir) = trust_source {
        root.add_trust_files(dir);
    }
    for dir in policy.home.directories.iter().filter(|dir| policy.in_own_home(dir).is_some()) {
        root.add_mount_point(dir, true);
    }
    for (path, contents) in &policy.home.seeds {
        root.add_seed(path, contents.clone());
    }
    // Scratch and the like have their own mounts by now.
    root.steps.push(Step::SealRoot);
    root.mount(Source::Proc, "proc".as_ref(), Mode::ReadOnly, Rights::empty());
    if host.is_root {
        for name in ROOT_ONLY {
            root.steps.push(bind(c_path("mask"), &Path::new("/proc").join(name), true));
        }
    }
    let mut steps = root.made_steps;
    let etc = root.copied.zip(policy.public.clone()).map(|(copied, public)| {
        let made = steps.extract_if(.., |step| step.path().to_bytes().starts_with(b"etc/"));
        EtcCopy::new(made.collect(), copied, public)
    });
    steps.extend(etc.iter().map(|copy| bind(c_path(&copy.dir), ETC.as_ref(), false)));
    steps.extend(root.bulk_read_only);
    steps.push(Step::Seal(Mode::ReadOnly));
    steps.extend(root.bulk_devices);
    steps.push(Step::Seal(Mode::Devices));
    steps.extend(root.steps);
    let home =
        policy.written_home().map(|kept| HomePlan { dir: kept.files(), fixtures: root.fixtures });
    Root { steps, etc, home, scratch: root.scratch }
}

fn bind(source: CPath<'static>, target: &Path, is_optional: bool) -> Step<'static> {
    Step::Bind { source, target: while_building(target), is_optional }
}

/// Where the sandbox's `path` is while the root is being built.
fn while_building(path: &Path) -> CPath<'static> {
    c_path(OsStr::from_bytes(&[NEW_ROOT.to_bytes(), path.as_os_str().as_bytes()].concat()))
}

impl Builder<'_> {
    fn area_of(&self, path: &Path) -> (&Path, &Area) {
        self.areas.nearest(path).expect("the root is an area")
    }

    /// Where to make `path`, with its parents made, unless it is the host's and so already there.
    fn prepare(&mut self, path: &Path) -> Option<PathBuf> {
        let (at, Area::Own(backing, access)) = self.area_of(path) else { return None };
        let mut made = backing.clone();
        let mode = if *access == Access::Deny { 0o111 } else { 0o755 };
        let below = path.as_os_str().as_bytes().get(at.as_os_str().len()..)?;
        let mut names = below
            .split(|&byte| byte == b'/')
            .filter(|name| !name.is_empty())
            .map(OsStr::from_bytes);
        let last = names.next_back()?;
        for name in names {
            made.push(name);
            if self.made.insert(made.clone().into()) {
                self.made_steps.push(Step::Directory { path: c_path(&made), mode });
            }
        }
        made.push(last);
        self.made.insert(made.clone().into()).then_some(made)
    }

    fn mount(&mut self, source: Source<'static>, target: &Path, mode: Mode, rights: Rights) {
        // It only covers a file that this host may not have.
        let is_optional = GENERATED_FILES.iter().any(|it| target.as_os_str() == *it);
        let target = c_path(inside(target));
        self.steps.push(Step::Mount { source, target, mode, rights, is_optional });
    }

    /// A new name in the staging directory, as a mount's source and relative to the new root.
    fn staging_name(&mut self) -> (Source<'static>, PathBuf) {
        self.staged += 1;
        let name = self.staged.to_string();
        (Source::Staging(c_path(&name)), Path::new("proc").join(name))
    }

    fn staging_directory(&mut self, mode: u32) -> (Source<'static>, PathBuf) {
        let (source, path) = self.staging_name();
        self.made_steps.push(Step::Directory { path: c_path(&path), mode });
        (source, path)
    }

    fn staging_file(&mut self, contents: Vec<u8>) -> Source<'static> {
        let (source, path) = self.staging_name();
        self.made_steps.push(Step::File {
            path: c_path(path),
            mode: 0o644,
            contents: contents.into(),
        });
        source
    }

    fn add_mount_point(&mut self, path: &Path, is_directory: bool) {
        self.add_fixture(path, || if is_directory { Fixture::Directory } else { Fixture::File });
        let Some(path) = self.prepare(path).map(c_path) else { return };
        let step = if is_directory {
            Step::Directory { path, mode: 0o755 }
        } else {
            Step::File { path, mode: 0, contents: b"".into() }
        };
        self.made_steps.push(step);
    }

    fn add_rule(&mut self, path: &Path, rule: &Rule) {
        let (top, area) = self.area_of(path);
        let (above, is_in_tmpfs) = match *area {
            Area::Host(access) => (access, false),
            Area::Own(_, access) => (access, true),
            Area::Kept => (Access::Scratch, false),
        };
        let is_on_root = top.as_os_str() == "/";
        let policy = self.policy;
        if path == policy.caller.home
            && let Some(kept) = policy.written_home().or_else(|| policy.borrowed_home())
        {
            return self.add_kept_home(path, &kept.files());
        }
        if above == Access::Scratch {
            self.pin_way_through_scratch(path);
        }
        let is_read_only = |access| matches!(access, Access::Read | Access::Protect);
        match rule.access {
            Access::Deny if !above.shows_host() => return,
            access if access == above && access.shows_host() => return,
            access if is_read_only(access) && is_read_only(above) => return,
            Access::Scratch if is_on_root || above == Access::Scratch && is_in_tmpfs => {
                return self.add_scratch_in_place(path);
            }
            Access::Read if is_on_root && self.add_without_mount(path, rule) => return,
            Access::Mask if !above.shows_host() => {
                return self.add_file(path, self.policy.stand_in(path));
            }
            _ => self.add_mount_point(path, rule.is_directory()),
        }
        // The rule on the root lets all that is mounted be read. Scratch and devices get theirs by path.
        let has_own_rule = matches!(rule.access, Access::Write | Access::Socket);
        let rights =
            if has_own_rule { rights_of(rule.access, self.policy) } else { Rights::empty() };
        // This rule holds on the host's mounts too, where `/proc/self/exe` leads until the first exec.
        let rights = rights - Rights::EXECUTE;
        let own = |root: &mut Self, permissions, mode| {
            let (source, backing) = root.staging_directory(permissions);
            root.areas.insert(path.into(), Area::Own(backing, rule.access));
            (source, mode)
        };
        let (source, mode) = match rule.access {
            Access::Empty if above == Access::Empty => return,
            Access::Empty => own(self, 0o755, Mode::ReadOnly),
            Access::Scratch => {
                let mount = own(self, self.scratch_mode(path), Mode::Writable);
                self.scratch.push((path.into(), Path::new("proc").join(self.staged.to_string())));
                mount
            }
            Access::Deny if rule.is_directory() => {
                let has_way_through =
                    self.policy.files.below(path).any(|it| it.1.access != Access::Deny);
                own(self, if has_way_through { 0o111 } else { 0 }, Mode::ReadOnly)
            }
            Access::Deny => (Source::Staging(c_path("mask")), Mode::ReadOnly),
            Access::Mask => (self.staging_file(self.policy.stand_in(path)), Mode::ReadOnly),
            Access::Write => (self.writable(path), Mode::Writable),
            Access::Device => (Source::Host(c_path(path)), Mode::Devices),
            Access::Read | Access::Protect | Access::Socket => {
                (Source::Host(c_path(path)), Mode::ReadOnly)
            }
        };
        let is_systems = rule.origin.is_from("system") && !is_within(path, &self.policy.cwd);
        match (source, mode) {
            (Source::Host(source), Mode::ReadOnly) if is_on_root && is_systems => {
                self.bulk_read_only.push(bind(source, path, false));
            }
            (Source::Host(source), Mode::Devices) if is_on_root && is_systems => {
                self.bulk_devices.push(bind(source, path, false));
            }
            (source, _) => self.mount(source, path, mode, rights),
        }
        if rule.access.shows_host() {
            self.areas.insert(path.into(), Area::Host(rule.access));
        }
        if rule.access == Access::Write {
            self.pin_ancestors(path);
        }
    }

    /// Returns whether the read-only `path` needs no mount: it is in the copy of `/etc`, or it is to
    /// have other contents.
    fn add_without_mount(&mut self, path: &Path, rule: &Rule) -> bool {
        if self.setup.replaced_files.iter().any(|(replaced, _)| replaced == path) {
            return true;
        }
        let is_public = || self.policy.public.as_ref().is_some_and(|it| it.has_in_etc(path));
        let is_copied = self.copied.is_some()
            && is_within(path, ETC.as_ref())
            && (rule.origin.is_public() || rule.origin.is_built_in() && is_public());
        if is_copied {
            self.prepare(path);
            self.copied.get_or_insert_default().push(path.into());
            self.areas.insert(path.into(), Area::Host(Access::Read));
        }
        is_copied
    }

    /// ssh and GnuPG mistrust a home that everyone may write.
    fn scratch_mode(&self, path: &Path) -> u32 {
        if path == self.policy.caller.home { 0o700 } else { 0o1777 }
    }

    /// It is mounted on itself, so that it stays writable when the root is sealed.
    fn add_scratch_in_place(&mut self, path: &Path) {
        let Some(made) = self.prepare(path) else { return };
        self.made_steps
            .push(Step::Directory { path: c_path(&made), mode: self.scratch_mode(path) });
        self.steps.push(bind(while_building(path), path, false));
        self.scratch.push((path.into(), made.clone()));
        self.areas.insert(path.into(), Area::Own(made, Access::Scratch));
    }

    /// The host's directory, or a copy-on-write view of it.
    fn writable(&mut self, path: &Path) -> Source<'static> {
        match self.setup.overlays.get(path) {
            Some(overlay) => self.overlay(path, overlay).0,
            None => Source::Host(c_path(path)),
        }
    }

    /// Also returns where the layer's files are.
    fn overlay(&mut self, path: &Path, overlay: &Overlay) -> (Source<'static>, PathBuf) {
        let (_, lower) = self.staging_directory(0o700);
        let (_, upper) = self.staging_directory(0o700);
        // Mounted under short names, so that no path of the user's is spliced into an option.
        self.mount(Source::Host(c_path(path)), &lower, Mode::ReadOnly, Rights::empty());
        match &overlay.directory {
            Some(kept) => {
                self.mount(Source::Host(c_path(kept)), &upper, Mode::Writable, Rights::empty())
            }
            None => self.made_steps.extend(["upper", "work"].map(|name| Step::Directory {
                path: c_path(upper.join(name)),
                mode: overlay.mode,
            })),
        }
        let new_root = Path::new(NEW_ROOT.to_str().unwrap_or_default());
        let parts = [lower, upper.join("upper"), upper.join("work")];
        (Source::Overlay(parts.map(|it| c_path(new_root.join(it)))), upper.join("upper"))
    }

    fn add_git_places(&mut self) {
        let policy = self.policy;
        for home in &policy.git.homes {
            self.add_mount_point(&home.view, true);
            self.mount(
                Source::Host(c_path(home.private())),
                &home.view,
                Mode::ReadOnly,
                Rights::empty(),
            );
        }
        // git-lfs stores each file that `git status` asks it about.
        for dir in &policy.git.lfs_caches {
            let (scratch, _) = self.staging_directory(0o755);
            self.mount(
                scratch,
                dir,
                Mode::Writable,
                rights_of(Access::Scratch, policy) - Rights::EXECUTE,
            );
        }
    }

    fn add_trust_files(&mut self, dir: &Path) {
        let setup = self.setup;
        let files =
            setup.trust_files.iter().map(|&(name, _)| (name, Path::new(TRUST_FILES).join(name)));
        for (name, path) in files.chain(setup.system_bundle.clone().map(|path| (BUNDLE, path))) {
            if path.starts_with(TRUST_FILES) {
                self.add_mount_point(&path, false);
            }
            self.mount(
                Source::Host(c_path(dir.join(name))),
                &path,
                Mode::ReadOnly,
                Rights::empty(),
            );
        }
    }

    fn add_terminals(&mut self) {
        let terminals = Path::new("/dev/pts");
        self.add_mount_point(terminals, true);
        self.mount(
            Source::Devpts,
            terminals,
            Mode::Devices,
            rights_of(Access::Device, self.policy),
        );
        for (name, target) in [
            ("/dev/ptmx", "pts/ptmx"),
            ("/dev/fd", "/proc/self/fd"),
            ("/dev/stdin", "/proc/self/fd/0"),
            ("/dev/stdout", "/proc/self/fd/1"),
            ("/dev/stderr", "/proc/self/fd/2"),
        ] {
            self.add_link(name.as_ref(), target.as_ref());
        }
    }

    fn add_link(&mut self, path: &Path, target: &Path) {
        let is_generated = !self.policy.waives(Guarantee::Network)
            && GENERATED_FILES.iter().any(|it| path.as_os_str() == *it);
        if is_generated || self.add_fixture(path, || Fixture::Link(target.into())) {
            return;
        }
        if let Some(path) = self.prepare(path) {
            self.made_steps.push(Step::Link { path: c_path(path), target: c_path(target) });
        }
    }

    /// In the copy of `/etc`, each different text would need a whole copy of its own.
    fn replace_file(&mut self, path: &Path, contents: Vec<u8>) {
        if self.copied.is_none() || !is_within(path, ETC.as_ref()) {
            return self.add_file(path, contents);
        }
        self.add_mount_point(path, false);
        let source = self.staging_file(contents);
        self.mount(source, path, Mode::ReadOnly, Rights::empty());
    }

    fn add_file(&mut self, path: &Path, contents: Vec<u8>) {
        let is_copy = self.policy.files.redacted.contains_key(path);
        if self.add_fixture(path, || {
            if is_copy { Fixture::Copy(contents.clone()) } else { Fixture::File }
        }) && is_copy
        {
            return;
        }
        if let Some(path) = self.prepare(path) {
            let contents = contents.into();
            return self.made_steps.push(Step::File { path: c_path(path), mode: 0o644, contents });
        }
        let source = self.staging_file(contents);
        self.mount(source, path, Mode::ReadOnly, Rights::empty());
    }
}
