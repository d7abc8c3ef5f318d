//! Reading an index as gitformat-index(5) lays it out.

use super::reader::Reader;
use super::{hash_len, read};
use crate::error::Result;
use crate::policy::cache::Cache;
use crate::policy::paths::Recorder;
use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const TYPE: u32 = 0o170000;
const NAME_LENGTH: u16 = 0x0fff;
const EXTENDED: u16 = 0x4000;
const SKIP_WORKTREE: u16 = 0x4000;

/// An entry, without what it remembers of the file's times and size.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Entry<'a> {
    pub path: Cow<'a, [u8]>,
    pub mode: u32,
    pub id: Cow<'a, [u8]>,
    /// Its stage, and the bits that keep git from looking at the file.
    flags: [u16; 2],
}

impl<'a> Entry<'a> {
    /// As git makes one for a file in a directory of a sparse index.
    pub(crate) fn skipped(path: Cow<'a, [u8]>, mode: u32, id: Cow<'a, [u8]>) -> Self {
        Self { path, mode, id, flags: [0, SKIP_WORKTREE] }
    }

    /// All that it says, as bytes.
    pub(crate) fn essence(&self) -> Vec<u8> {
        let [flags, extended] = self.flags.map(u16::to_be_bytes);
        [&self.mode.to_be_bytes()[..], &flags, &extended, &self.id, &self.path, b"\0"].concat()
    }

    pub(crate) fn is_skipped(&self) -> bool {
        self.flags[1] & SKIP_WORKTREE != 0
    }

    pub(crate) fn is_conflicted(&self) -> bool {
        self.flags[0] & 0x3000 != 0
    }

    pub(crate) fn is_directory(&self) -> bool {
        self.mode & TYPE == 0o040000
    }

    pub(crate) fn is_submodule(&self) -> bool {
        self.mode & TYPE == 0o160000
    }

    pub(crate) fn is_link(&self) -> bool {
        self.mode & TYPE == 0o120000
    }

    pub(crate) fn is_file(&self) -> bool {
        self.mode & TYPE == 0o100000
    }
}

#[derive(Default)]
pub(crate) struct Index<'a> {
    pub entries: Vec<Entry<'a>>,
    /// The sides of conflicts that have been resolved. git can make them entries again.
    pub resolved: Vec<Entry<'a>>,
    /// The signature and contents of each.
    pub extensions: Vec<(&'a [u8], &'a [u8])>,
}

impl<'a> Index<'a> {
    pub(crate) fn parse(bytes: &'a [u8], hash_len: usize) -> Option<Self> {
        let mut rest = Reader(&bytes[..bytes.len().checked_sub(hash_len)?]);
        let signature = rest.take(4)?;
        let version = rest.u32()?;
        if signature != b"DIRC" || !(2..=4).contains(&version) {
            return None;
        }
        let mut index = Self::default();
        let count = rest.u32()?;
        index.entries.reserve(bytes.len().div_ceil(64).min(count as usize));
        for _ in 0..count {
            let previous = index.entries.last().map_or(&[][..], |entry| &entry.path[..]);
            let entry = rest.entry(version, previous, hash_len)?;
            index.entries.push(entry);
        }
        while !rest.0.is_empty() {
            let signature = rest.take(4)?;
            let length = rest.u32()?;
            let contents = rest.take(length as usize)?;
            if signature == b"REUC" {
                index.resolved.extend(Reader(contents).resolved_entries(hash_len)?);
            }
            index.extensions.push((signature, contents));
        }
        Some(index)
    }

    /// If this is a split index, the id of its shared part, and the bitmaps that follow.
    fn link(&self, hash_len: usize) -> Option<(&'a [u8], &'a [u8])> {
        let (_, link) = self.extensions.iter().find(|(signature, _)| signature == b"link")?;
        link.split_at_checked(hash_len).filter(|(id, _)| id.iter().any(|&byte| byte != 0))
    }

    /// Makes a split index whole. Its first entries replace some of `shared`, and have no names.
    fn join(&mut self, shared: Self, bitmaps: &[u8]) -> Option<()> {
        let mut bitmaps = Reader(bitmaps);
        let deleted = bitmaps.bitmap(shared.entries.len())?;
        let replaced = bitmaps.bitmap(shared.entries.len())?;
        let mut replacements = self.entries.iter_mut();
        let mut kept = Vec::new();
        for (at, entry) in shared.entries.into_iter().enumerate() {
            if replaced[at] {
                replacements.next()?.path = entry.path;
            } else if !deleted[at] {
                kept.push(entry);
            }
        }
        self.entries.extend(kept);
        self.entries.sort_by(|a, b| (&a.path, a.flags[0]).cmp(&(&b.path, b.flags[0])));
        Some(())
    }
}

/// Gives `look` the index in `file`, of the git directory `dir`, as a whole.
pub(crate) fn inspect<T>(
    recorder: &Recorder,
    dir: &Path,
    mut file: &File,
    look: impl FnOnce(Index) -> T,
) -> io::Result<T> {
    let malformed = || io::Error::other("it is not an index of version 2, 3 or 4");
    let hash_len = hash_len(recorder, dir).map_err(io::Error::other)?;
    file.rewind()?;
    let bytes = read::contents(file, read::MAX_BYTES)?;
    let mut index = Index::parse(&bytes, hash_len).ok_or_else(malformed)?;
    let Some((id, bitmaps)) = index.link(hash_len) else { return Ok(look(index)) };
    let name = format!("sharedindex.{}", hex::encode(id));
    let shared =
        read::bytes(recorder, &dir.join(&name), read::MAX_BYTES).map_err(io::Error::other)?;
    let shared = shared.ok_or_else(|| io::Error::other(format!("its part {name} is missing")))?;
    let shared = Index::parse(&shared, hash_len).ok_or_else(malformed)?;
    index.join(shared, bitmaps).ok_or_else(malformed)?;
    Ok(look(index))
}

/// What `compute` makes of the index of the git directory `dir`, or nothing if there is none. It is
/// remembered by `topic`, so that a launch does not cost more in a larger checkout.
pub(super) fn remembered(
    recorder: &Recorder,
    cache: Cache,
    dir: &Path,
    topic: &[u8],
    compute: impl Fn(&[Entry]) -> Vec<u8>,
) -> Result<Vec<u8>> {
    let path = dir.join("index");
    let Some(file) = read::open(recorder, &path)? else { return Ok(Vec::new()) };
    let list = || inspect(recorder, dir, &file, |index| compute(&index.entries));
    match cache.get_or_compute(topic, dir, &file, list) {
        Ok((listed, _)) => Ok(listed),
        // The host's git may have replaced it meanwhile.
        Err(_) => read::naming(&path, list()),
    }
}

/// The paths of the submodules in the index of the git directory `dir`.
pub(crate) fn submodules(recorder: &Recorder, cache: Cache, dir: &Path) -> Result<Vec<PathBuf>> {
    let listed = remembered(recorder, cache, dir, b"gitlinks", |entries| {
        let submodules = entries.iter().filter(|entry| entry.is_submodule());
        Vec::from_iter(submodules.map(|entry| &*entry.path)).join(&0)
    })?;
    let paths = listed.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).collect())
}

impl<'a> Reader<'a> {
    fn entry(&mut self, version: u32, previous: &[u8], hash_len: usize) -> Option<Entry<'a>> {
        /// Version 4 could otherwise make a small file take any amount of memory.
        const MAX_PATH: usize = 1 << 16;
        let before = self.0.len();
        self.take(24)?;
        let mode = self.u32()?;
        self.take(12)?;
        let id = self.take(hash_len)?;
        let flags = self.u16()?;
        let extended = if flags & EXTENDED == 0 { 0 } else { self.u16()? };
        // Version 4 says how much of the last name to drop.
        let kept = if version == 4 { previous.len().checked_sub(self.varint()?)? } else { 0 };
        let rest = self.string()?;
        let path =
            if kept == 0 { Cow::Borrowed(rest) } else { [&previous[..kept], rest].concat().into() };
        // git trusts the stated length, so any other would make it read different entries.
        let stated = usize::from(flags & NAME_LENGTH);
        if path.len() > MAX_PATH || path.len().min(NAME_LENGTH.into()) != stated {
            return None;
        }
        if version != 4 {
            let length = before - self.0.len();
            self.take(length.next_multiple_of(8) - length)?;
        }
        Some(Entry {
            path,
            mode,
            id: id.into(),
            flags: [flags & !NAME_LENGTH & !EXTENDED, extended],
        })
    }

    fn resolved_entries(mut self, hash_len: usize) -> Option<Vec<Entry<'a>>> {
        let mut entries = Vec::new();
        while !self.0.is_empty() {
            let path = self.string()?;
            let modes = [self.string()?, self.string()?, self.string()?];
            for (stage, mode) in (1..).zip(modes) {
                let mode = u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?;
                if mode != 0 {
                    let id = self.take(hash_len)?;
                    entries.push(Entry {
                        path: path.into(),
                        mode,
                        id: id.into(),
                        flags: [stage << 12, 0],
                    });
                }
            }
        }
        Some(entries)
    }

    /// The first `length` bits of an EWAH bitmap: runs of equal words, each followed by literal ones.
    fn bitmap(&mut self, length: usize) -> Option<Vec<bool>> {
        let mut bits = Vec::new();
        if !self.0.is_empty() {
            self.take(4)?;
            let count = self.u32()? as usize;
            let mut words = Reader(self.take(count.checked_mul(8)?)?);
            self.take(4)?;
            while let Some(marker) = words.u64() {
                let run = ((marker >> 1) as u32 as usize).saturating_mul(64);
                bits.resize(bits.len().saturating_add(run).min(length), marker & 1 == 1);
                for _ in 0..marker >> 33 {
                    let word = words.u64()?;
                    bits.extend((0..64).map(|bit| word >> bit & 1 == 1));
                }
            }
        }
        bits.resize(length, false);
        Some(bits)
    }
}
