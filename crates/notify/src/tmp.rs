//! A private `/tmp` where nothing can be mounted: a call that names a path there is made again with
//! the path of the run's own directory. No wall rests on this, since Landlock closes the host's.

use super::Notifier;
use super::caller::Caller;
use super::decode::{FileCall, Place};
use super::restate::{Argument, Changes};
use rustix::fs::{self, CWD, Mode, OFlags, ResolveFlags};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use stockade_policy::TMP_DIRECTORIES;

/// The kernel reads no more of a `#!` line.
const SHEBANG_BYTES: usize = 256;
const MAX_ARGUMENTS: u64 = 1 << 16;

impl Notifier {
    /// Where `path` is, if it is in the run's `/tmp`.
    pub(super) fn in_own_tmp(&self, path: impl AsRef<OsStr>) -> Option<PathBuf> {
        self.plan.in_own_tmp(&self.policy, path.as_ref().as_ref())
    }

    /// The path to use instead of the one at `place`.
    fn moved(&self, caller: &Caller, place: Place) -> Option<PathBuf> {
        let path = PathBuf::from(caller.string(place.path?).ok()?);
        if path.is_absolute() {
            return self.in_own_tmp(path);
        }
        // `mkdir -p` goes down one name at a time, so it can cross into the run's `/tmp`, or out
        // of it to a grant. Few names can, and only for those is the directory looked up.
        let first = path.iter().next().filter(|name| *name != "..")?;
        if first == "tmp" || first == "var" {
            return self.in_own_tmp(caller.join(place.dir, &path).ok()?);
        }
        let mut tops = TMP_DIRECTORIES.iter().map(Path::new);
        let top = tops.find(|top| self.in_own_tmp(top.join(first)).is_none())?;
        let is_at_top = caller.join(place.dir, "".as_ref()).ok()? == self.in_own_tmp(top)?;
        is_at_top.then(|| top.join(path))
    }

    /// What `call` needs in order to act on the run's `/tmp`. It is empty if that is nothing.
    pub(super) fn changes_for_tmp(&self, caller: &Caller, call: FileCall) -> Changes {
        let position = |address| caller.call.arguments.iter().position(|&it| it == address);
        let moved = |place: Place| Some((position(place.path?)?, self.moved(caller, place)?));
        let mut paths = Vec::from_iter(call.places().filter_map(moved));
        match (call, &paths[..]) {
            // The kernel follows a link without asking.
            (FileCall::MakeLink { target, .. }, [_]) => {
                let inside = caller.string(target).ok().and_then(|it| self.in_own_tmp(it));
                paths.extend(position(target).zip(inside));
            }
            (FileCall::Exec(_), [(position, program)]) => {
                if let Some(changes) = self.changes_for_script(caller, *position, program) {
                    return changes;
                }
            }
            _ => {}
        }
        paths.into_iter().map(|(position, path)| (position, Argument::text(path))).collect()
    }

    pub(super) fn opens_fifo_in_tmp(&self, caller: &Caller, call: FileCall) -> bool {
        let FileCall::Open { at, .. } = call else { return false };
        let path = at.path.and_then(|it| self.in_own_tmp(caller.string(it).ok()?));
        path.is_some_and(|it| it.metadata().is_ok_and(|meta| meta.file_type().is_fifo()))
    }

    /// Starts the interpreter of `script` as the kernel would, if that is in `/tmp` too, as in a venv.
    fn changes_for_script(
        &self,
        caller: &Caller,
        position: usize,
        script: &Path,
    ) -> Option<Changes> {
        let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file =
            fs::openat2(CWD, script, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok()?;
        fs::access(script, fs::Access::EXEC_OK).ok()?;
        let mut start = [0; SHEBANG_BYTES];
        let length = rustix::io::read(file, &mut start).ok()?;
        let line = start[..length].strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
        let mut words = line.trim_ascii().splitn(2, u8::is_ascii_whitespace);
        let interpreter = self.in_own_tmp(OsStr::from_bytes(words.next()?))?;
        let mut argv = vec![Argument::text(&interpreter)];
        argv.extend(words.map(|it| Argument::text(OsStr::from_bytes(it.trim_ascii()))));
        argv.push(Argument::text(script));
        let given = caller.call.arguments[position + 1];
        for index in 1..MAX_ARGUMENTS {
            let pointer = caller.bytes(given.checked_add(8 * index)?, 8).ok()?;
            let pointer = u64::from_ne_bytes(*pointer.first_chunk()?);
            argv.push(Argument::Number(pointer));
            if pointer == 0 {
                let program = Argument::text(interpreter);
                return Some(vec![(position, program), (position + 1, Argument::List(argv))]);
            }
        }
        None
    }
}
