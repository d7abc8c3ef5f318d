//! What in a repository that a run has made would have the host's git run a command.

use super::config::Config;
use super::read::{self, pointed_at};
use super::{git_dir_at, vouching_repository};
use crate::policy::names::{NAMES, name_of};
use crate::policy::paths::{Node, Recorder, is_missing};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// No hook has a longer name.
const LONGEST_HOOK: usize = 64;
/// Any other makes git start `git-remote-NAME`.
const SCHEMES: [&[u8]; 5] = [b"https", b"http", b"ssh", b"git", b"file"];
/// The names that make a directory git's, and that it takes commands from.
pub(crate) const STEERING: [&[u8]; 7] =
    [b"HEAD", b"objects", b"refs", b"commondir", b"config", b"config.worktree", b"hooks"];

/// The config that must take the place of the one at `file`, unless that is harmless as it is.
/// `is_ours` says whether a working tree may be at a real path.
pub(crate) fn harmless_config(file: &Path, is_ours: impl Fn(&Path) -> bool) -> Option<Vec<u8>> {
    let text = match read::open_real(file).and_then(|it| read::contents(&it, MAX_CONFIG_BYTES)) {
        Ok(text) => text,
        Err(error) if is_missing(&error) => return None,
        Err(_) => return Some(Vec::new()),
    };
    let may_be_tree =
        |value: &Path| file.with_file_name(value).canonicalize().is_ok_and(|it| is_ours(&it));
    Some(harmless(text.clone(), may_be_tree)).filter(|harmless| *harmless != text)
}

/// The harmless settings in the config `text`. They come as git itself would write them, so that
/// nothing rests on two parsers agreeing.
pub fn harmless(text: Vec<u8>, may_be_tree: impl Fn(&Path) -> bool) -> Vec<u8> {
    let mut config = Config::parse(text).unwrap_or_default();
    let is_plain = |text: &[u8]| !text.iter().any(u8::is_ascii_control);
    config.0.retain(|section| section.subsection.as_deref().is_none_or(is_plain));
    for section in &mut config.0 {
        let mut settings = std::mem::take(&mut section.settings);
        settings.retain(|(key, value)| match &*section.dotted(key) {
            "core.worktree" => may_be_tree(value),
            key => {
                let value = value.as_os_str().as_bytes();
                let is_text =
                    key == "branch.description" || is_plain(value) && !names_helper(value);
                NAMES.git.harmless.matches(key.as_bytes()) && is_text && !value.is_empty()
            }
        });
        section.settings = settings;
    }
    config.text()
}

/// Whether `value`, taken for a URL, would make git start a program that it names.
pub(super) fn names_helper(value: &[u8]) -> bool {
    let (scheme, rest) = value.split_at(memchr::memchr(b':', value).unwrap_or(value.len()));
    let is_option = scheme.starts_with(b"-") && !rest.is_empty();
    is_option || rest.starts_with(b"::") || rest.starts_with(b"://") && !SCHEMES.contains(&scheme)
}

/// The hooks and the state in the git directory `dir` that git would act on.
pub(crate) fn live_files(dir: &Path) -> Vec<PathBuf> {
    let mut live = Vec::from_iter(NAMES.git.state.iter().map(|name| dir.join(name)));
    live.retain(|path| path.symlink_metadata().is_ok());
    let hooks = dir.join("hooks");
    if !hooks.is_symlink() {
        let entries = hooks.read_dir().into_iter().flatten().flatten();
        let can_be_hook = |name: &[u8]| name.len() <= LONGEST_HOOK && !name.contains(&b'.');
        live.extend(
            entries.filter(|it| can_be_hook(it.file_name().as_bytes())).map(|it| it.path()),
        );
    }
    live
}

/// Whether `path` is the state of a git command, or the link by which `git init` tries a filesystem.
pub(crate) fn is_in_use(path: &Path) -> bool {
    let name = name_of(path);
    NAMES.git.state.iter().any(|it| it.as_bytes() == name)
        || name.len() == 7 && path.read_link().is_ok_and(|text| text == Path::new("testing"))
}

/// The git directory that the pointer `file` leads git to: a `.git` that is no directory, or a `commondir`.
pub(crate) fn target_of(file: &Path) -> Option<PathBuf> {
    let recorder = Recorder::default();
    let target = if file.ends_with("commondir") {
        pointed_at(&recorder, file)
    } else {
        git_dir_at(&recorder, file)
    };
    target.ok().flatten()
}

/// Whether the git directory `dir` has been made to point back at the working tree `tree` since
/// `moment`, as when the host adds a worktree or checks out a submodule.
pub(crate) fn has_claimed(dir: &Path, tree: &Path, moment: i64) -> bool {
    let is_new = |name| {
        let meta = dir.join(name).metadata();
        meta.is_ok_and(|meta| Node::stamp(meta.ctime(), meta.ctime_nsec()) >= moment)
    };
    vouching_repository(&Recorder::default(), dir, tree).is_ok_and(|it| it.is_some())
        && (is_new("gitdir") || is_new("config"))
}
