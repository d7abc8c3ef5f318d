//! Copying and hashing a file at the cost of its data: a run can make a hole of any size in no time.

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use sha2::{Digest as _, Sha256};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use stockade_policy::profile::Digest;

const BLOCK: usize = 64 << 10;
static ZEROS: [u8; BLOCK] = [0; BLOCK];

/// Where the first data at or after `offset` is.
fn next_data(file: &File, offset: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(offset)) {
        Ok(start) => Ok(Some(start)),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Copies `source` to the empty file `target`, keeping its holes.
pub fn copy(source: &File, mut target: &File) -> io::Result<()> {
    let mut offset = 0;
    while let Some(start) = next_data(source, offset)? {
        offset = seek(source, SeekFrom::Hole(start))?;
        seek(source, SeekFrom::Start(start))?;
        seek(target, SeekFrom::Start(start))?;
        io::copy(&mut source.take(offset - start), &mut target)?;
    }
    target.set_len(source.metadata()?.len())
}

/// A digest of the contents, whichever of their zeros are holes.
pub fn digest(file: &File) -> io::Result<Digest> {
    let size = file.metadata()?.len();
    let mut hasher = Sha256::new_with_prefix(size.to_le_bytes());
    let mut buffer = vec![0; BLOCK];
    let mut offset = 0;
    while let Some(data) = next_data(file, offset)?.filter(|&data| data < size) {
        let start = data - data % BLOCK as u64;
        let block = &mut buffer[..(size - start).min(BLOCK as u64) as usize];
        file.read_exact_at(block, start)?;
        if *block != ZEROS[..block.len()] {
            hasher.update(start.to_le_bytes());
            hasher.update(&*block);
        }
        offset = start + block.len() as u64;
    }
    Ok(Digest(hasher.finalize().into()))
}
