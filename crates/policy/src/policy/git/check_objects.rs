//! Checking that an object is what its name says. The other checks rest on that, and so does
//! history: git takes the first object that it finds under a name.

use super::names::Object;
use super::objection::{Objection, unchecked};
use super::objects::{at_most, hash_kind};
use gix_pack::index::verify::{Mode, PackContext, integrity};
use gix_utils::progress::Discard;
use sha2::Digest;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

/// An object in a pack is unpacked in memory.
const MAX_PACKED_BYTES: u64 = 1 << 30;
/// A small loose file can inflate to a thousand times its size.
const MAX_LOOSE_BYTES: u64 = 64 << 30;

/// Whether the file at `source` may become `path`. `pack` is the pack that an index would be for.
pub(super) fn check(
    path: &Path,
    kind: Object,
    source: &Path,
    pack: &Path,
    hash_len: usize,
) -> Result<(), Objection> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let file = || File::open(source).map_err(unchecked);
    let hash = hash_kind(hash_len);
    let never = || false;
    let is_true = match kind {
        Object::Loose => {
            let contents =
                sirocco::inflate::Reader::new(sirocco::Format::Zlib, BufReader::new(file()?))
                    .take(MAX_LOOSE_BYTES);
            let digest = if hash_len == 32 {
                digest::<sha2::Sha256>(contents)
            } else {
                digest::<sha1::Sha1>(contents)
            };
            digest.is_ok_and(|it| it == name(path.parent().unwrap_or(path)) + &name(path))
        }
        Object::Lfs => digest::<sha2::Sha256>(file()?).is_ok_and(|it| it == name(path)),
        // git pairs an index with a pack by this checksum, and does not compute it.
        Object::Pack => gix_pack::data::File::at(source, hash)
            .is_ok_and(|it| it.verify_checksum(&mut Discard, &never).is_ok()),
        Object::PackIndex => {
            let index = gix_pack::index::File::at(source, hash).map_err(unchecked)?;
            let data = gix_pack::data::File::at(pack, hash)
                .map_err(unchecked)?
                .with_decode_limits(at_most(MAX_PACKED_BYTES));
            let options = integrity::Options { verify_mode: Mode::HashCrc32, ..Default::default() };
            let verified = index.verify_integrity(
                Some(PackContext { data: &data, options }),
                &mut Discard,
                &never,
            );
            verified.map_err(unchecked).map(|_| true)?
        }
    };
    if is_true { Ok(()) } else { Err("is not what its name says".into()) }
}

/// In hexadecimal.
fn digest<D: Digest>(mut contents: impl Read) -> io::Result<String> {
    let mut hasher = D::new();
    let mut buffer = [0; 16 << 10];
    while let length @ 1.. = contents.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    Ok(hex::encode(hasher.finalize()))
}
