//! Remembering what was learned by reading a large file, for as long as that file is unchanged.

use super::digest;
use super::paths::Node;
use super::witness::is_settled;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// Reading less than this is as quick as looking it up.
const WORTH_REMEMBERING: u64 = 32 << 10;

/// Every policy keeps runs from writing here.
pub fn directory() -> PathBuf {
    let configured = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = configured.filter(|path| path.is_absolute());
    base.unwrap_or_else(|| crate::accounts::home_dir().join(".cache")).join("stockade")
}

/// What `learn` makes of `file`, which is open at `path`, and which file in which state that was.
/// `topic` tells apart the things that can be learned.
pub fn recall_or(
    topic: &str,
    path: &Path,
    file: &File,
    learn: impl FnOnce() -> io::Result<Vec<u8>>,
) -> io::Result<(Vec<u8>, Node)> {
    let meta = file.metadata()?;
    let node = Node::from(&meta);
    let name = || {
        format!(
            "{topic}-{}",
            hex::encode(&digest::of_bytes(path.as_os_str().as_encoded_bytes()).0[..16])
        )
    };
    let entry = (meta.len() >= WORTH_REMEMBERING).then(|| directory().join(name()));
    let state = format!("{} {} {} {} ", node.device, node.inode, meta.len(), node.stamp);
    let recall = |entry| {
        Some(
            std::fs::read(entry)
                .ok()?
                .strip_prefix(state.as_bytes())?
                .strip_suffix(b"\n")?
                .to_vec(),
        )
    };
    if let Some(known) = entry.as_ref().and_then(recall) {
        return Ok((known, node));
    }
    let entry = entry.filter(|_| ctime_will_show_writes(file, node));
    let learned = learn()?;
    if Node::from(&file.metadata()?) != node {
        return Err(io::Error::other("it changed while it was being read"));
    }
    // Failing to remember costs only time.
    let _ = entry.map(|entry| remember(&entry, &[state.as_bytes(), &learned, b"\n"].concat()));
    Ok((learned, node))
}

fn ctime_will_show_writes(file: &File, node: Node) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    // A store through a mapping leaves ctime as it is: always on tmpfs, and elsewhere while its
    // page is dirty.
    is_settled(node.stamp, SystemTime::now())
        && rustix::fs::fstatfs(file).is_ok_and(|fs| i128::from(fs.f_type) != i128::from(TMPFS))
        && !file.sync_data().is_err_and(|error| error.kind() != io::ErrorKind::InvalidInput)
}

fn remember(entry: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = entry.parent().unwrap_or(entry);
    std::fs::create_dir_all(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    file.persist(entry)?;
    Ok(())
}
