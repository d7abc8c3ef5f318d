//! The sandbox's root filesystem, as a list of steps.
//!
//! One tmpfs is both the root and all scratch space. Its `proc` directory is the staging directory:
//! masks, and whatever else must cover a path of the host's, are made there and mounted into place. The
//! last mount, the real `/proc`, hides it.

use super::landlock::rights_of;
use crate::plan::Setup;
use crate::policy::paths::is_within;
use crate::policy::{Access, GENERATED_FILES, PathMap, Policy, Rule};
use crate::profile::Guarantee;
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use stockade_jail::GATEWAY;
use stockade_jail::spec::{
    CPath, HOSTNAME, Mode, NEW_ROOT, PINNED_DESCRIPTOR, Rights, Source, Step, c_path,
};

/// Holds a link to a pinned script's descriptor, so that the script keeps its name.
pub const PINNED_SCRIPTS: &str = "/dev/pinned";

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
}

fn inside(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

pub(crate) fn steps(policy: &Policy, setup: &Setup, is_root: bool) -> Vec<Step<'static>> {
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
        root.add_file(path, contents.clone());
    }
    // Scratch and the like have their own mounts by now.
    root.steps.push(Step::SealRoot);
    root.mount(Source::Proc, "proc".as_ref(), Mode::ReadOnly, Rights::empty());
    if is_root {
        for name in ROOT_ONLY {
            root.steps.push(bind(c_path("mask"), &Path::new("/proc").join(name), true));
        }
    }
    let mut steps = root.made_steps;
    steps.extend(root.bulk_read_only);
    steps.push(Step::Seal(Mode::ReadOnly));
    steps.extend(root.bulk_devices);
    steps.push(Step::Seal(Mode::Devices));
    steps.extend(root.steps);
    steps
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
        let Some(path) = self.prepare(path).map(c_path) else { return };
        let step = if is_directory {
            Step::Directory { path, mode: 0o755 }
        } else {
            Step::File { path, mode: 0, contents: b"".into() }
        };
        self.made_steps.push(step);
    }

    fn add_rule(&mut self, path: &Path, rule: &Rule) {
        let (area, &(Area::Host(above) | Area::Own(_, above))) = self.area_of(path);
        let is_on_root = area.as_os_str() == "/";
        let is_read_only = |access| matches!(access, Access::Read | Access::Protect);
        match rule.access {
            Access::Deny if !above.shows_host() => return,
            access if access == above && access.shows_host() => return,
            access if is_read_only(access) && is_read_only(above) => return,
            Access::Scratch if is_on_root => return self.add_scratch_in_place(path),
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
            Access::Scratch => own(self, 0o1777, Mode::Writable),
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

    /// A directory of the root, mounted on itself so that it stays writable when the root is sealed.
    fn add_scratch_in_place(&mut self, path: &Path) {
        let Some(made) = self.prepare(path) else { return };
        self.made_steps.push(Step::Directory { path: c_path(&made), mode: 0o1777 });
        self.steps.push(bind(while_building(path), path, false));
        self.areas.insert(path.into(), Area::Own(made, Access::Scratch));
    }

    /// The host's directory, or a copy-on-write view of it.
    fn writable(&mut self, path: &Path) -> Source<'static> {
        let Some(overlay) = self.setup.overlays.get(path) else {
            return Source::Host(c_path(path));
        };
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
        Source::Overlay(
            [lower, upper.join("upper"), upper.join("work")].map(|it| c_path(new_root.join(it))),
        )
    }

    /// Keeps the directories and links that lead to narrower rules in `grant` from being renamed.
    ///
    /// A name that is a mount point anywhere in the namespace cannot be renamed or removed. Making
    /// it one in a hidden second view leaves the visible one whole, so renames across it still work.
    fn pin_ancestors(&mut self, grant: &Path) {
        let files = &self.policy.files;
        let links = files.fixed_links.iter().filter(|link| link.starts_with(grant));
        let narrower = files.below(grant).filter(|(_, rule)| rule.access != Access::Write);
        let is_in_grant = |path: &&Path| {
            *path != grant
                && path
                    .ancestors()
                    .take_while(|it| it.starts_with(grant))
                    .all(|it| files.is_writable(it))
        };
        let parents =
            narrower.map(|it| it.0).chain(links.clone()).flat_map(|it| it.ancestors().skip(1));
        let parents: BTreeSet<&Path> =
            parents.filter(|it| it.starts_with(grant)).filter(is_in_grant).collect();
        let links: Vec<&Path> = links.map(PathBuf::as_path).filter(is_in_grant).collect();
        if parents.is_empty() && links.is_empty() {
            return;
        }
        let (cover, _) = self.staging_directory(0);
        let (_, view) = self.staging_directory(0);
        let built = Source::Staging(c_path(Path::new("..").join(inside(grant))));
        self.mount(built, &view, Mode::ReadOnly, Rights::empty());
        let links = links.into_iter().map(|link| (link, Source::Staging(c_path("mask"))));
        // Children first: a covered directory cannot be entered.
        let parents = parents.into_iter().rev().map(|dir| (dir, cover.clone()));
        for (path, cover) in links.chain(parents) {
            let target = view.join(path.strip_prefix(grant).unwrap_or(path));
            self.mount(cover, &target, Mode::ReadOnly, Rights::empty());
        }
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
        if !is_generated && let Some(path) = self.prepare(path) {
            self.made_steps.push(Step::Link { path: c_path(path), target: c_path(target) });
        }
    }

    fn add_file(&mut self, path: &Path, contents: Vec<u8>) {
        if let Some(path) = self.prepare(path) {
            let contents = contents.into();
            return self.made_steps.push(Step::File { path: c_path(path), mode: 0o644, contents });
        }
        let source = self.staging_file(contents);
        self.mount(source, path, Mode::ReadOnly, Rights::empty());
    }
}
