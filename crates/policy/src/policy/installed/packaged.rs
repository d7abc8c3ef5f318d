//! The files in `/etc` that are just as their packages have them. Anyone can download those, so
//! they are no secret whatever they look like.

use md5::{Digest, Md5};
use std::cell::OnceCell;
use std::collections::HashSet;

/// In each of dpkg's records, a line has the path of a file and the MD5 digest of its contents.
const RECORDS: [&str; 2] = ["/var/lib/dpkg/status", "/var/lib/ucf/hashfile"];

/// The digests are read when first needed.
#[derive(Default)]
pub(super) struct Packaged(OnceCell<HashSet<String>>);

impl Packaged {
    pub(super) fn has(&self, contents: &[u8]) -> bool {
        let read = || {
            let mut digests = HashSet::new();
            for text in RECORDS.iter().flat_map(std::fs::read_to_string) {
                let words = text
                    .lines()
                    .filter(|line| line.contains("/etc/"))
                    .flat_map(str::split_whitespace);
                digests.extend(words.filter(|word| word.len() == 32).map(str::to_owned));
            }
            digests
        };
        self.0.get_or_init(read).contains(&hex::encode(Md5::digest(contents)))
    }
}
