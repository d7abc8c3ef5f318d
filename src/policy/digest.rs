//! SHA-256 of files, remembered for large ones.

use super::paths::Node;
use crate::profile::Digest;
use sha2::{Digest as _, Sha256};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

/// Hashing less than this is as quick as looking it up.
const WORTH_REMEMBERING: u64 = 128 << 10;

/// Where digests are remembered. Every policy keeps runs from writing here.
pub fn cache_dir() -> Option<PathBuf> {
    let configured = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = configured.filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("stockade"))
}

pub fn of_bytes(bytes: &[u8]) -> Digest {
    Digest(Sha256::digest(bytes).into())
}

pub fn of_reader(mut file: impl Read) -> io::Result<Digest> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 64 << 10]);
    while let length @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    Ok(Digest(hasher.finalize().into()))
}

/// The digest of the file at `path`, and which file in which state that was.
pub fn of_file(path: &Path) -> io::Result<(Digest, Node)> {
    let file = File::open(path)?;
    let meta = file.metadata()?;
    let node = Node::from(&meta);
    let cache = cache_dir().filter(|_| meta.len() >= WORTH_REMEMBERING);
    let entry = cache.map(|dir| dir.join(format!("{}-{}", node.device, node.inode)));
    let state = format!("{} {} ", meta.len(), node.stamp);
    let recall = |entry| std::fs::read_to_string(entry).ok()?.strip_prefix(&state)?.parse().ok();
    if let Some(digest) = entry.as_ref().and_then(recall) {
        return Ok((digest, node));
    }
    let entry = entry.filter(|_| ctime_will_show_writes(&file, node));
    let digest = of_reader(&file)?;
    if Node::from(&file.metadata()?) != node {
        return Err(io::Error::other("it changed while it was being read"));
    }
    if let Some(entry) = entry {
        // Failing to remember costs only time.
        let _ = remember(&entry, &format!("{state}{digest}"));
    }
    Ok((digest, node))
}

fn ctime_will_show_writes(file: &File, node: Node) -> bool {
    const SECOND: i64 = 1_000_000_000;
    const TMPFS: u32 = 0x0102_1994;
    // A write in the same tick of the filesystem's clock would leave ctime as it is.
    let tick = if node.stamp % SECOND == 0 { 2 * SECOND } else { SECOND / 50 };
    let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |now| now.as_nanos() as i64);
    // So would a store through a mapping: always on tmpfs, and elsewhere while its page is dirty.
    now - node.stamp > tick
        && rustix::fs::fstatfs(file).is_ok_and(|fs| i128::from(fs.f_type) != i128::from(TMPFS))
        && !file.sync_data().is_err_and(|error| error.kind() != io::ErrorKind::InvalidInput)
}

fn remember(entry: &Path, text: &str) -> io::Result<()> {
    let dir = entry.parent().unwrap_or(entry);
    std::fs::create_dir_all(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(text.as_bytes())?;
    file.persist(entry)?;
    Ok(())
}
