//! Reading git's files. One that git could obey and that cannot be read is an error, since taking
//! it for empty would leave what it names unprotected.

use crate::error::{Context, ErrorKind, Result};
use crate::policy::globs::could_be_opened_up;
use crate::policy::paths::Recorder;
use crate::text::quoted;
use rustix::fs::{Mode, OFlags};
use std::ffi::OsStr;
use std::fs::{DirEntry, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// No index or list of refs that git can work with comes near this.
pub const MAX_BYTES: u64 = 1 << 30;
const MAX_TEXT_BYTES: u64 = 64 << 20;

/// Names `path` in the refusal that a failure to read it causes.
pub(crate) fn naming<T>(path: &Path, result: io::Result<T>) -> Result<T> {
    let doing =
        format_args!("cannot tell what git obeys until {} is mended or removed", quoted(path));
    result.or_refuse(ErrorKind::Policy, doing)
}

/// Whether `error` shows that the host's git finds nothing at `path` either.
fn is_absent(path: &Path, error: &io::Error) -> bool {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => true,
        io::ErrorKind::PermissionDenied => !could_be_opened_up(path),
        _ => false,
    }
}

/// The regular file at `path`, unless git would find nothing to read there.
pub(crate) fn open(recorder: &Recorder, path: &Path) -> Result<Option<File>> {
    let open = || {
        let meta = recorder.reading(path).metadata()?;
        if meta.is_dir() || !meta.is_file() && path.canonicalize()? == Path::new("/dev/null") {
            return Ok(None);
        }
        if !meta.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        // A pipe may have taken its place since.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(Some(File::from(rustix::fs::open(path, flags, Mode::empty())?)))
    };
    match open() {
        Err(error) if is_absent(path, &error) => Ok(None),
        opened => naming(path, opened),
    }
}

/// The file at the real path `path`. A run that puts a link on the way must not have us read
/// another file for it.
pub(crate) fn open_real(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    #[cfg(target_os = "linux")]
    let file = rustix::fs::openat2(
        rustix::fs::CWD,
        path,
        flags,
        Mode::empty(),
        rustix::fs::ResolveFlags::NO_SYMLINKS,
    );
    #[cfg(not(target_os = "linux"))]
    let file = rustix::fs::open(
        path,
        flags | OFlags::from_bits_retain(libc::O_NOFOLLOW_ANY as u32),
        Mode::empty(),
    );
    let file = File::from(file?);
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// The rest of `file`, which must be no longer than `most`.
pub(crate) fn contents(file: &File, most: u64) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other(format!("it is larger than {} MiB", most >> 20));
    let length = file.metadata()?.len();
    if length > most {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(length as usize);
    file.take(most + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most { Err(too_large()) } else { Ok(bytes) }
}

/// The contents of the file at `path`, if there is one.
pub(crate) fn bytes(recorder: &Recorder, path: &Path, most: u64) -> Result<Option<Vec<u8>>> {
    open(recorder, path)?.map(|file| naming(path, contents(&file, most))).transpose()
}

/// The same for a text, which can be in any encoding.
pub(crate) fn text(recorder: &Recorder, path: &Path) -> Result<Option<Vec<u8>>> {
    bytes(recorder, path, MAX_TEXT_BYTES)
}

pub(crate) fn entries(recorder: &Recorder, dir: &Path) -> Result<Vec<DirEntry>> {
    match recorder.reading(dir).read_dir() {
        Err(error) if is_absent(dir, &error) => Ok(Vec::new()),
        listed => naming(dir, listed.and_then(Iterator::collect)),
    }
}

/// The real path that the pointer file `file` names.
pub(crate) fn pointed_at(recorder: &Recorder, file: &Path) -> Result<Option<PathBuf>> {
    let Some(text) = text(recorder, file)? else { return Ok(None) };
    let mut target = text.strip_prefix(b"gitdir: ").unwrap_or(&text);
    while let [rest @ .., b'\n' | b'\r'] = target {
        target = rest;
    }
    // git takes it as a C string.
    let target = target.split(|&byte| byte == 0).next().filter(|it| !it.is_empty());
    Ok(target.and_then(|it| real_or_closed(recorder, &file.with_file_name(OsStr::from_bytes(it)))))
}

/// A path behind a closed directory is kept as it is, for protecting it to fail: a run could have
/// closed that directory in order to open it again later.
pub(crate) fn real_or_closed(recorder: &Recorder, path: &Path) -> Option<PathBuf> {
    match recorder.reading(path).canonicalize() {
        Ok(real) => Some(real),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Some(path.to_owned()),
        Err(_) => None,
    }
}
