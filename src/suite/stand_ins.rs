//! Giving a world the shape of the host: the same links, and empty stand-ins for its files.
//! Only names and types are looked at, never contents.

use super::world::{World, below};
use std::io;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use stockade_jail::sys::lock;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::paths::{Kind, Resolved, Resolver};
use stockade_policy::text::quoted;

/// Where the absolute `path` leads on the host. One that cannot be followed is taken as written.
pub fn follow(resolver: &mut Resolver, path: &Path) -> Resolved {
    let as_written = |_| Resolved { path: below("/".as_ref(), path), ..Resolved::default() };
    resolver.resolve(path).unwrap_or_else(as_written)
}

impl World {
    /// The path in this world that stands for the host's `real`.
    pub(super) fn decoy_of(&self, real: &Path) -> PathBuf {
        below(&self.root, real)
    }

    /// Makes the links that lead to `at`, each pointing into this world.
    pub(super) fn copy_links(&self, at: &Resolved) -> Result<()> {
        for (link, text) in &at.links {
            let target = self.decoy_of(&link.with_file_name("").join(text));
            self.make(link, |path| std::os::unix::fs::symlink(&target, path))?;
        }
        // Nothing could be made through a link that dangles.
        let targets = at.links.iter().flat_map(|(link, _)| link.canonicalize());
        for dir in targets.filter(|target| target.is_dir()) {
            self.make(&dir, |path| std::fs::create_dir(path))?;
        }
        Ok(())
    }

    /// Makes something empty of the same kind as the host has at `at`, unless a fixture is there.
    pub(super) fn stand_in(&self, at: &Resolved) -> Result<()> {
        match at.node.map(|node| node.kind) {
            None | Some(Kind::Device) => Ok(()),
            Some(Kind::Directory) => self.make(&at.path, |path| std::fs::create_dir(path)),
            Some(Kind::Socket) => self.listen(&at.path),
            Some(Kind::File | Kind::Other) => {
                self.make(&at.path, |path| std::fs::File::create_new(path).map(drop))
            }
        }
    }

    /// Makes a socket that stands for `real`, and accepts connections while the world lasts.
    pub(super) fn listen(&self, real: &Path) -> Result<()> {
        self.make(real, |path| {
            // A socket's address has room for only about 100 bytes.
            let short = self.root.join(".s");
            lock(&self.servers).push(UnixListener::bind(&short)?);
            std::fs::rename(short, path)
        })
    }

    fn make(&self, real: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let path = self.decoy_of(real);
        match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            // A fixture is there, or in the way.
            _ => return Ok(()),
        }
        std::fs::create_dir_all(path.parent().unwrap_or(&path))
            .and_then(|()| create(&path))
            .or_refuse(ErrorKind::Setup, format_args!("cannot make a decoy for {}", quoted(real)))
    }
}
