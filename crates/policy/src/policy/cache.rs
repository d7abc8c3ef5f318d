//! Remembering what was learned by reading a large file, for as long as that file is unchanged.

use super::paths::{Node, is_settled};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io;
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

/// The cache in [`directory`]. By default it is only read.
#[derive(Debug, Clone, Copy, Default)]
pub struct Cache {
    pub write: Option<WriteEntry>,
}

/// Writes an entry, whole or not at all.
pub type WriteEntry = fn(&Path, &[u8]) -> io::Result<()>;

/// No result depends on whether entries are written.
impl PartialEq for Cache {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Cache {
    fn entry(key: &[u8]) -> PathBuf {
        directory().join(hex::encode(&Sha256::digest(key)[..16]))
    }

    pub(crate) fn read(self, key: &[u8]) -> Option<Vec<u8>> {
        std::fs::read(Self::entry(key)).ok()
    }

    pub(crate) fn store(self, key: &[u8], bytes: &[u8]) {
        if let Some(write) = self.write {
            // Failing to remember costs only time.
            let _ = write(&Self::entry(key), bytes);
        }
    }

    /// What `compute` makes of `file`, which is open at `path`, and which file in which state that
    /// was. `topic` tells apart the things that can be computed.
    pub(super) fn get_or_compute(
        self,
        topic: &[u8],
        path: &Path,
        file: &File,
        compute: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> io::Result<(Vec<u8>, Node)> {
        let meta = file.metadata()?;
        let node = Node::from(&meta);
        let state = format!("{} {} {} {} ", node.device, node.inode, meta.len(), node.stamp);
        let key = [topic, b"\0", path.as_os_str().as_encoded_bytes()].concat();
        let is_large = meta.len() >= WORTH_REMEMBERING;
        if is_large
            && let Some(stored) = self.read(&key)
            && let Some([known @ .., b'\n']) = stored.strip_prefix(state.as_bytes())
        {
            return Ok((known.to_vec(), node));
        }
        let is_worth_storing = is_large && ctime_will_show_writes(file, node);
        let computed = compute()?;
        if Node::from(&file.metadata()?) != node {
            return Err(io::Error::other("it changed while it was being read"));
        }
        if is_worth_storing {
            self.store(&key, &[state.as_bytes(), &computed, b"\n"].concat());
        }
        Ok((computed, node))
    }
}

fn ctime_will_show_writes(file: &File, node: Node) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    // A store through a mapping leaves ctime as it is: always on tmpfs, and elsewhere while its
    // page is dirty.
    is_settled(node.stamp, SystemTime::now())
        && rustix::fs::fstatfs(file).is_ok_and(|fs| i128::from(fs.f_type) != i128::from(TMPFS))
        && !file.sync_data().is_err_and(|error| error.kind() != io::ErrorKind::InvalidInput)
}
