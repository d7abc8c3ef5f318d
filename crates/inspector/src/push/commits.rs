//! The commits at the start of a pack (gitformat-pack). Each is named by its hash, so whatever
//! cannot be read here only leaves an ancestry unproven.

use gix_hash::{Kind, ObjectId};
use gix_object::CommitRefIter;
use gix_pack::data::Entry;
use gix_pack::data::entry::Header;
use sirocco::Format;
use sirocco::inflate::Decoder;
use std::collections::{HashMap, HashSet};

const PACK_HEADER: usize = 12;
const MAX_OBJECT: u64 = 4 << 20;
const MAX_INFLATED: usize = 32 << 20;
const MAX_COMMITS: usize = 100_000;

#[derive(Default)]
pub struct Graph {
    commits: HashMap<ObjectId, Vec<u8>>,
}

impl Graph {
    pub fn of_pack(pack: &[u8], hash: Kind) -> Self {
        let mut graph = Self::default();
        graph.read(pack, hash);
        graph
    }

    /// Stops where the pack or the budget ends.
    fn read(&mut self, pack: &[u8], hash: Kind) -> Option<()> {
        let count = u32::from_be_bytes(*pack.get(8..)?.first_chunk()?);
        let mut decoder = Box::new(Decoder::new(Format::Zlib));
        let mut by_offset = HashMap::new();
        let (mut offset, mut budget) = (PACK_HEADER, MAX_INFLATED);
        for _ in 0..MAX_COMMITS.min(count as usize) {
            let entry = Entry::from_bytes(pack.get(offset..)?, offset as u64, hash).ok()?;
            let size = Some(entry.decompressed_size).filter(|&it| it <= MAX_OBJECT)? as usize;
            budget = budget.checked_sub(size)?;
            let mut data = vec![0; size + 1];
            let start = entry.data_offset as usize;
            let progress = decoder.decompress(pack.get(start..)?, &mut data, true).ok()?;
            let end = (progress.done && progress.output.len() == size)
                .then_some(start + progress.consumed)?;
            data.truncate(size);
            let base = match entry.header {
                Header::RefDelta { base_id } => self.commits.get(&base_id),
                Header::OfsDelta { base_distance } => by_offset
                    .get(&(offset as u64).checked_sub(base_distance)?)
                    .map(|id| &self.commits[id]),
                _ => None,
            };
            let commit = match base {
                Some(base) => Some(patched(base, &data)?),
                None => (entry.header == Header::Commit).then_some(data),
            };
            if let Some(commit) = commit {
                budget = budget.checked_sub(commit.len())?;
                let id = gix_object::compute_hash(hash, gix_object::Kind::Commit, &commit).ok()?;
                by_offset.insert(offset as u64, id);
                self.commits.insert(id, commit);
            }
            offset = end;
        }
        Some(())
    }

    /// Succeeds if `old` is an ancestor of `new`. Otherwise gives the ancestors that the pack lacks.
    pub fn search(&self, new: ObjectId, old: ObjectId) -> Result<(), Vec<ObjectId>> {
        let (mut pending, mut seen, mut beyond) = (vec![new], HashSet::new(), Vec::new());
        while let Some(id) = pending.pop() {
            match self.commits.get(&id) {
                _ if id == old => return Ok(()),
                _ if !seen.insert(id) => {}
                Some(commit) => {
                    pending.extend(CommitRefIter::from_bytes(commit, id.kind()).parent_ids())
                }
                None => beyond.push(id),
            }
        }
        Err(beyond)
    }
}

/// What the instructions in `delta` make of `base`.
pub fn patched(base: &[u8], mut delta: &[u8]) -> Option<Vec<u8>> {
    // The sizes of the base and of the result.
    for _ in 0..2 {
        while delta.split_off_first()? & 0x80 != 0 {}
    }
    let mut result = Vec::new();
    while let Some(&instruction) = delta.split_off_first() {
        if instruction & 0x80 == 0 {
            result.extend(delta.split_off(..usize::from(instruction)).filter(|it| !it.is_empty())?);
        } else {
            // Its low bits say which bytes follow: four of an offset, and three of a length.
            let mut fields = [0; 8];
            for bit in (0..7).filter(|bit| instruction & 1 << bit != 0) {
                fields[bit] = *delta.split_off_first()?;
            }
            let fields = u64::from_le_bytes(fields);
            let length = if fields >> 32 == 0 { 0x10000 } else { fields >> 32 };
            result.extend(base.get(fields as u32 as usize..)?.get(..length as usize)?);
        }
        if result.len() as u64 > MAX_OBJECT {
            return None;
        }
    }
    Some(result)
}
