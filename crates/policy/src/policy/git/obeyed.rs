//! The files that git's config makes it obey or run: includes, hooks, and the scripts that those
//! and its commands name.

use super::config::{self, Config};
use super::read::{self, entries, real_or_closed};
use crate::error::{ErrorKind, Result};
use crate::policy::Caller;
use crate::policy::names::{NAMES, is_packaged};
use crate::policy::paths::Recorder;
use crate::text::quoted;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const MAX_INCLUDES: usize = 1024;
/// A longer hook is a program, not a script.
const MAX_SCRIPT_BYTES: u64 = 256 << 10;

/// What some config files name. A relative path starts at the top of a working tree.
#[derive(Debug, Clone, Default)]
pub(crate) struct Named {
    /// The files themselves, and the programs that they name by a path. These need not exist.
    pub paths: BTreeSet<PathBuf>,
    pub hook_directories: BTreeSet<PathBuf>,
    /// The config files alone.
    pub files: BTreeSet<PathBuf>,
    /// Files without which git would quietly do something else, and those that it only reads.
    pub needed: BTreeSet<PathBuf>,
    pub useful: BTreeSet<PathBuf>,
    /// What may be the paths of keys for signing.
    pub keys: BTreeSet<PathBuf>,
    /// Words of commands, which matter only if they name a script.
    words: BTreeSet<PathBuf>,
}

impl Named {
    pub fn xdg_directory(caller: &Caller) -> PathBuf {
        let configured = caller.env.get(OsStr::new("XDG_CONFIG_HOME")).filter(|it| !it.is_empty());
        configured.map_or(caller.home.join(".config"), PathBuf::from).join("git")
    }

    /// By the config of the system and the user, which holds for every repository.
    pub fn globally(recorder: &Recorder, caller: &Caller) -> Result<Self> {
        let variable = |name: &str| caller.env.get(OsStr::new(name)).map(PathBuf::from);
        let system = variable("GIT_CONFIG_SYSTEM").unwrap_or("/etc/gitconfig".into());
        let mut files = vec![
            system,
            Self::xdg_directory(caller).join("config"),
            caller.home.join(".gitconfig"),
        ];
        files.extend(variable("GIT_CONFIG_GLOBAL"));
        files.retain(|file| file.is_absolute());
        let mut named = Self::default();
        named.add_files(recorder, files, &caller.home)?;
        Ok(named)
    }

    pub fn add_files(
        &mut self,
        recorder: &Recorder,
        mut pending: Vec<PathBuf>,
        home: &Path,
    ) -> Result<()> {
        let mut seen = BTreeSet::new();
        while let Some(file) = pending.pop() {
            self.paths.insert(file.clone());
            self.files.insert(file.clone());
            let Some(real) = real_or_closed(recorder, &file) else { continue };
            // An include starts beside the name that its file was given by, even if that is a link.
            let beside =
                file.parent().and_then(|dir| real_or_closed(recorder, dir)).unwrap_or_default();
            if !seen.insert((real, beside.clone())) {
                continue;
            }
            if seen.len() > MAX_INCLUDES {
                return Err(ErrorKind::Policy.because(format!(
                    "the git config in {} includes more than {MAX_INCLUDES} files to protect",
                    quoted(&beside)
                )));
            }
            let config = Config::read(recorder, &file)?;
            for path in config.includes() {
                pending.push(beside.join(config::expand(recorder, path, home)?));
            }
            for (key, value) in config.settings() {
                if NAMES.git.keys.matches(key.as_bytes()) {
                    self.keys.insert(config::expand(recorder, value, home)?);
                }
                if key == "core.hookspath" {
                    self.hook_directories.insert(config::expand(recorder, value, home)?);
                } else if NAMES.git.needed.matches(key.as_bytes()) {
                    self.needed.insert(config::expand(recorder, value, home)?);
                } else if NAMES.git.useful.matches(key.as_bytes()) {
                    self.useful.insert(config::expand(recorder, value, home)?);
                } else if NAMES.git.commands.matches(key.as_bytes()) {
                    self.add_command(recorder, value, home)?;
                }
            }
        }
        Ok(())
    }

    fn add_command(&mut self, recorder: &Recorder, command: &Path, home: &Path) -> Result<()> {
        let text = command.as_os_str().as_bytes();
        let text = text.strip_prefix(b"!").unwrap_or(text);
        let mut arguments = shlex::bytes::split(text).unwrap_or_default();
        // Some of these are run as they stand, with no shell.
        arguments.push(text.into());
        for (index, argument) in arguments.iter().enumerate() {
            let path = config::expand(recorder, OsStr::from_bytes(argument).as_ref(), home)?;
            if index == 0
                && argument.contains(&b'/')
                && !argument.iter().any(|it| b"$=;(".contains(it))
            {
                self.paths.insert(path);
            } else {
                self.words.insert(path);
            }
        }
        self.words.extend(words(text));
        Ok(())
    }

    /// Everything that git would obey or run from the working tree `tree`, whether it exists or not.
    pub fn in_tree(&self, recorder: &Recorder, tree: &Path) -> Result<Vec<PathBuf>> {
        let mut named = Vec::from_iter(self.paths.iter().map(|path| tree.join(path)));
        let mut words = self.words.clone();
        for dir in self.hook_directories.iter().map(|dir| tree.join(dir)) {
            // husky's hooks, in `.husky/_`, run the scripts in the directory above.
            let above = dir.parent().filter(|_| dir.ends_with("_")).map(Path::to_owned);
            for dir in above.into_iter().chain([dir]) {
                add_hooks(recorder, &dir, tree, &mut named, &mut words)?;
                named.push(dir);
            }
        }
        let scripts = words.iter().filter(|word| !is_packaged(word)).map(|it| tree.join(it));
        named.extend(scripts.filter(|path| is_script(recorder, path)));
        Ok(named)
    }
}

fn add_hooks(
    recorder: &Recorder,
    dir: &Path,
    tree: &Path,
    named: &mut Vec<PathBuf>,
    all_words: &mut BTreeSet<PathBuf>,
) -> Result<()> {
    for hook in entries(recorder, dir)?.iter().map(|entry| entry.path()) {
        // No hook has a dot in its name, and samples do.
        if hook.extension().is_some() {
            continue;
        }
        named.push(hook.clone());
        let Ok(Some(text)) = read::bytes(recorder, &hook, MAX_SCRIPT_BYTES) else { continue };
        let lines = text.split(|&byte| byte == b'\n');
        for word in lines.filter(|line| !line.trim_ascii_start().starts_with(b"#")).flat_map(words)
        {
            for manager in NAMES.git.hook_managers.iter().filter(|it| word == Path::new(&it[0])) {
                named.extend(manager[1..].iter().map(|name| tree.join(name)));
            }
            all_words.extend([dir.join(&word), word]);
        }
    }
    Ok(())
}

/// What could be a path in a shell's text. One after a variable, as in `$top/lint.sh`, is relative.
fn words(text: &[u8]) -> Vec<PathBuf> {
    let is_in_path =
        |byte: &u8| byte.is_ascii_alphanumeric() || b"_./@+-$".contains(byte) || *byte >= 0x80;
    let mut words = Vec::new();
    for word in text.split(|byte| !is_in_path(byte)).filter(|word| !word.is_empty()) {
        words.push(OsStr::from_bytes(word).into());
        if let (b'$' | b'/', Some(slash)) = (word[0], memchr::memchr(b'/', word)) {
            words.push(OsStr::from_bytes(&word[slash + 1..]).into());
        }
    }
    words
}

fn is_script(recorder: &Recorder, path: &Path) -> bool {
    // A bare word would be looked for on PATH, but a shell also takes one for a script's name.
    let has_ending = path.extension().is_some_and(|it| NAMES.git.scripts.matches(it.as_bytes()));
    let meta = recorder.resolver().resolve(path).and_then(|at| at.path.metadata());
    meta.is_ok_and(|meta| meta.is_file() && (has_ending || meta.permissions().mode() & 0o111 != 0))
}
