//! SHA-256 of files, remembered for large ones.

use super::cache::Cache;
use super::paths::Node;
use crate::profile::Digest;
use sha2::{Digest as _, Sha256};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub fn of_bytes(bytes: &[u8]) -> Digest {
    Digest(Sha256::digest(bytes).into())
}

pub fn of_reader(mut file: impl Read) -> io::Result<Digest> {
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    Ok(Digest(hasher.finalize().into()))
}

/// The digest of the file at `path`, and which file in which state that was.
pub(crate) fn of_file(path: &Path, cache: Cache) -> io::Result<(Digest, Node)> {
    let file = File::open(path)?;
    let hash = || Ok(of_reader(&file)?.to_string().into());
    let (text, node) = cache.get_or_compute(b"digest", path, &file, hash)?;
    Ok((String::from_utf8_lossy(&text).parse().map_err(io::Error::other)?, node))
}
