//! Reading the refs in a reftable, as git's Documentation/technical/reftable lays them out.

use super::reader::Reader;
use super::refs::Target;

/// A name that shares its start with the last could otherwise make a small file take any amount of memory.
const MAX_NAME: usize = 4096;

/// Each ref in `table`, with no target if it is deleted. git seeks by restart points and by an
/// index, so these must lead only to what is read here.
pub fn parse(table: &[u8]) -> Option<Vec<(Vec<u8>, Option<Target>)>> {
    let mut header = Reader(table.strip_prefix(b"REFT")?);
    let version = header.take(1)?[0];
    let block_size = header.u24()?;
    header.take(16)?;
    let (header_len, hash_len) = match (version, header.take(4)?) {
        (1, _) => (24, 20),
        (2, b"sha1") => (28, 20),
        (2, b"s256") => (28, 32),
        _ => return None,
    };
    let (body, footer) = table.split_at(table.len().checked_sub(header_len + 44)?);
    let index = Reader(footer.strip_prefix(body.get(..header_len)?)?).u64()? as usize;
    let mut refs = Vec::new();
    let mut blocks = Vec::new();
    let mut start = 0;
    loop {
        let type_at = if start == 0 { header_len } else { start };
        let Some(&kind @ (b'r' | b'i')) = body.get(type_at) else { break };
        let length = Reader(&body[type_at + 1..]).u24()?;
        let block = body.get(start..start + length)?;
        for_each_record(block, type_at - start + 4, |name, value_type, rest| {
            let number = rest.varint()?;
            match (kind, value_type) {
                (b'i', _) => blocks.binary_search(&number).ok().map(drop)?,
                (_, 0) => refs.push((name.to_vec(), None)),
                (_, 1 | 2) => refs.push((
                    name.to_vec(),
                    Some(Target::Id(rest.take(hash_len * value_type)?[..hash_len].into())),
                )),
                (_, 3) => refs.push((
                    name.to_vec(),
                    Some(Target::Name(rest.varint().and_then(|it| rest.take(it))?.into())),
                )),
                _ => return None,
            }
            Some(())
        })?;
        blocks.push(start);
        let is_padded = length < block_size && body.get(start + length) == Some(&0);
        if length > block_size && block_size != 0 {
            return None;
        }
        start += if is_padded { block_size } else { length };
    }
    let is_sorted = refs.is_sorted_by(|a, b| a.0 < b.0);
    (is_sorted && (index == 0 || blocks.contains(&index))).then_some(refs)
}

/// `visit` is given each record's name and type, and reads its value. The first is at `first`.
fn for_each_record(
    block: &[u8],
    first: usize,
    mut visit: impl FnMut(&[u8], usize, &mut Reader) -> Option<()>,
) -> Option<()> {
    let count_at = block.len().checked_sub(2)?;
    let end = count_at.checked_sub(3 * usize::from(Reader(&block[count_at..]).u16()?))?;
    let mut rest = Reader(block.get(first..end)?);
    let mut name = Vec::new();
    let mut whole_names = Vec::new();
    while !rest.0.is_empty() {
        let at = end - rest.0.len();
        let kept = rest.varint().filter(|&kept| kept <= name.len())?;
        let length_and_type = rest.varint()?;
        whole_names.extend((kept == 0).then_some(at));
        name.truncate(kept);
        name.extend(rest.take(length_and_type >> 3).filter(|it| kept + it.len() <= MAX_NAME)?);
        visit(&name, length_and_type & 7, &mut rest)?;
    }
    let mut restarts = Reader(&block[end..count_at]);
    while let Some(at) = restarts.u24() {
        whole_names.binary_search(&at).ok()?;
    }
    Some(())
}
