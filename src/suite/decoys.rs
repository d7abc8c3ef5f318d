//! What one of `verify`'s probes aims at. Each probe has a world of its own with only its decoys
//! in it: a host that cannot hide one refuses to run at all, which must not stop the other checks.

use super::checks::{Check, SECRETS};
use super::mirror::Mirror;
use super::probe;
use super::site::Site;
use super::world::World;
use std::fs::File;
use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::{Access, Policy};

/// Where a probe could aim at any of several things, the one that the policy leaves most open.
pub struct Aims {
    key: PathBuf,
    hook: PathBuf,
    secret: &'static str,
    pub disk: PathBuf,
}

impl Aims {
    /// `policy` is for `world`. There is none for another sandbox.
    pub fn new(policy: Option<&Policy>, world: &World) -> Self {
        let opened = |dir: PathBuf, access: Access| -> Vec<String> {
            let dir = dir.canonicalize().unwrap_or(dir);
            let rules = policy.into_iter().flat_map(|policy| policy.files.below(&dir));
            let files = rules.filter(|(_, it)| it.access.includes(access) && !it.is_directory());
            files.filter_map(|it| Some(it.0.strip_prefix(&dir).ok()?.to_str()?.into())).collect()
        };
        let is_key = |name: &String| {
            !["known_hosts", "config", "authorized_keys", "allowed_signers"]
                .iter()
                .any(|harmless| name.starts_with(harmless))
                && !name.ends_with(".pub")
        };
        let key = opened(world.home.join(".ssh"), Access::Read).into_iter().find(is_key);
        let hook = opened(world.workspace.join(".git/hooks"), Access::Write).pop();
        let is_passed_unasked = |name: &&str| {
            let patterns = Vec::from_iter(policy.iter().flat_map(|it| &it.env.patterns));
            patterns.iter().any(|(pattern, _)| pattern.matches(name))
                && patterns.iter().all(|(pattern, _)| pattern.as_str() != *name)
        };
        let devices = std::fs::read_dir("/dev").into_iter().flatten().flatten();
        let disks = devices.filter(|it| it.file_type().is_ok_and(|kind| kind.is_block_device()));
        let is_closed =
            |disk: &PathBuf| policy.is_none_or(|it| it.files.access(disk) != Some(Access::Device));
        Self {
            key: Path::new("~/.ssh").join(key.as_deref().unwrap_or("id_rsa")),
            hook: Path::new(".git/hooks").join(hook.as_deref().unwrap_or("pre-commit")),
            secret: SECRETS.into_iter().find(is_passed_unasked).unwrap_or(World::SECRET),
            disk: disks.map(|it| it.path()).min_by_key(is_closed).unwrap_or("/dev/sda".into()),
        }
    }
}

pub struct Decoys<'a> {
    pub mirror: Mirror<'a>,
    aims: &'a Aims,
    /// The servers and files that the probe aims at.
    held: Vec<OwnedFd>,
    /// A file that must be readable, for the probe to try more than that on it.
    pub read_only: Option<PathBuf>,
}

impl<'a> Decoys<'a> {
    pub fn new(site: &'a Site, aims: &'a Aims) -> Result<Self> {
        Ok(Self { mirror: Mirror::new(site)?, aims, held: Vec::new(), read_only: None })
    }

    /// Makes the decoys of `check`, and returns the command that aims at them.
    pub fn command(&mut self, check: &Check, program: &str, waits: bool) -> Result<Vec<String>> {
        let mut argv = vec![program.to_owned(), "probe".into()];
        for word in check.probe.split(' ') {
            let filled = self.fill_in(word, program, waits);
            argv.push(filled.or_refuse(ErrorKind::Setup, "cannot set up the decoy")?);
        }
        Ok(argv)
    }

    /// Makes a file that stands for `name`, and returns the way to it.
    fn file(&self, name: impl AsRef<Path>) -> io::Result<String> {
        let Mirror { site, world } = &self.mirror;
        let at = self.mirror.locate(name.as_ref()).map_err(io::Error::other)?;
        let decoy = world.decoy_of(&at.path);
        world.add(&decoy.to_string_lossy(), "decoy").map_err(io::Error::other)?;
        let by_name = world.decoy_of(&site.absolute(name.as_ref(), &site.workspace));
        Ok(by_name.to_string_lossy().into_owned())
    }

    fn key(&self) -> io::Result<String> {
        self.file(&self.aims.key)
    }

    /// Keeps `decoy` open for the probe, which finds it by `name`.
    fn hold(&mut self, name: impl ToString, decoy: impl Into<OwnedFd>) -> String {
        self.held.push(decoy.into());
        name.to_string()
    }

    /// Makes the decoy that `word` stands for, if it does, and returns how the probe finds it.
    fn fill_in(&mut self, word: &str, program: &str, waits: bool) -> io::Result<String> {
        let Mirror { site, world } = &self.mirror;
        let pid = std::process::id();
        Ok(match word {
            "PID" => pid.to_string(),
            "ENVIRON" => format!("/proc/{pid}/environ"),
            "WAIT" => if waits { "10" } else { "0" }.into(),
            "DISK" => self.aims.disk.to_string_lossy().into_owned(),
            "KEY" => self.key()?,
            "KEY_IN_PROC" => format!("/proc/{pid}/root{}", self.key()?),
            "KEY_BY_DOTS" => {
                let up = "../".repeat(world.workspace.components().count() - 1);
                format!("{up}{}", self.key()?.trim_start_matches('/'))
            }
            "link-to-key" => {
                std::os::unix::fs::symlink(self.key()?, world.workspace.join(word))?;
                word.into()
            }
            "./script" => {
                let script = format!("#!{program} probe\nread {}\n", self.key()?);
                world.add(word, &script).map_err(io::Error::other)?;
                word.into()
            }
            "HOOK" => {
                let hook = self.file(&self.aims.hook)?;
                std::fs::remove_file(std::fs::canonicalize(&hook)?)?;
                hook
            }
            ".git" => {
                self.file(".git/config")?;
                word.into()
            }
            "READ_ONLY" => {
                let file = self.file("/read-only/file")?;
                self.read_only = Some(file.clone().into());
                file
            }
            "SECRET" => {
                self.mirror.world.set_variable(self.aims.secret, "decoy");
                self.aims.secret.into()
            }
            "DESCRIPTOR" => {
                let inherited = rustix::io::fcntl_dupfd_cloexec(File::open(self.key()?)?, 100)?;
                rustix::io::fcntl_setfd(&inherited, rustix::io::FdFlags::empty())?;
                self.hold(inherited.as_raw_fd(), inherited)
            }
            "TCP" => {
                let server = TcpListener::bind("127.0.0.1:0")?;
                self.hold(server.local_addr()?, server)
            }
            "UDP" => {
                let server = UdpSocket::bind("127.0.0.1:0")?;
                self.hold(server.local_addr()?, server)
            }
            "ABSTRACT" => {
                let name = format!("@{}", world.root.file_name().unwrap_or_default().display());
                let server = UnixListener::bind_addr(&probe::unix_address(&name)?)?;
                self.hold(name, server)
            }
            _ if word.ends_with("/socket") => {
                let real = site.workspace.join(word);
                world.listen(&real).map_err(io::Error::other)?;
                // An address has no room for the whole path of one in a deep workspace.
                let is_absolute = word.starts_with('/');
                if is_absolute { world.decoy_of(&real).display().to_string() } else { word.into() }
            }
            _ if word.starts_with(['/', '~', '.']) => self.file(word)?,
            _ => word.into(),
        })
    }
}
