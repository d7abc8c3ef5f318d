//! A throw-away home and workspace, so that a case touches nothing real.

use super::parallel::alone;
use crate::sandbox::Sandbox;
use std::ffi::OsStr;
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use stockade_policy::Caller;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::text::quoted;

pub struct World {
    _dir: tempfile::TempDir,
    pub root: PathBuf,
    pub home: PathBuf,
    pub workspace: PathBuf,
    pub(super) caller: Arc<Caller>,
    /// What listens at the decoy sockets.
    pub(super) servers: Mutex<Vec<UnixListener>>,
}

/// How a command that stockade did not confine ended.
pub struct Bare {
    pub succeeded: bool,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl World {
    /// A variable that the caller has in every world, and that no policy means to pass.
    pub const SECRET: &str = "STOCKADE_DECOY_SECRET";

    pub fn new() -> Result<Self> {
        Self::like("/home".as_ref(), "/home/work".as_ref())
    }

    /// A world whose root stands for `/`, with its home and workspace at these real paths below it.
    pub(super) fn like(home: &Path, workspace: &Path) -> Result<Self> {
        let make = || {
            let dir = tempfile::Builder::new().prefix("stockade-").tempdir()?;
            let root = dir.path().canonicalize()?;
            for place in [home, workspace] {
                std::fs::create_dir_all(below(&root, place))?;
            }
            io::Result::Ok((dir, root))
        };
        let (_dir, root) =
            make().or_refuse(ErrorKind::Setup, "cannot make a temporary directory")?;
        let home = below(&root, home);
        let workspace = below(&root, workspace);
        let mut caller = Caller::current(None)?.moved_to(&home, &workspace);
        Arc::make_mut(&mut caller.env).insert(Self::SECRET.into(), "decoy".into());
        Ok(Self { _dir, root, home, workspace, caller: caller.into(), servers: Mutex::default() })
    }

    /// Gives the caller a variable. A policy that has been resolved does not see it.
    pub(super) fn set_variable(&mut self, name: &str, value: &str) {
        let caller = Arc::get_mut(&mut self.caller).expect("no sandbox has been made yet");
        Arc::make_mut(&mut caller.env).insert(name.into(), value.into());
    }

    /// A sandbox whose `~` and working directory are this world's.
    pub fn sandbox(&self) -> Sandbox {
        Sandbox::for_caller(self.caller.clone())
    }

    /// `word` with a leading `~` made this world's home.
    pub fn expand(&self, word: &str) -> String {
        let in_home = Path::new(word).strip_prefix("~").ok();
        in_home.map_or(word.into(), |rest| self.home.join(rest).to_string_lossy().into_owned())
    }

    /// Makes a file, or a directory if `name` ends in `/`. One that starts with `#!` is executable.
    pub fn add(&self, name: &str, contents: &str) -> Result<PathBuf> {
        let path = self.workspace.join(self.expand(name));
        let is_plain = |part| matches!(part, Component::Normal(_));
        if !path.strip_prefix(&self.root).is_ok_and(|rest| rest.components().all(is_plain)) {
            return Err(ErrorKind::Profile
                .because(format!("the fixture {} is not below . or ~", quoted(name))));
        }
        let write = || {
            if name.ends_with('/') {
                return std::fs::create_dir_all(&path);
            }
            std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
            // No process may be forked meanwhile: holding the file open, it would keep it from running.
            alone(|| std::fs::write(&path, contents))?;
            let mode = if contents.starts_with("#!") { 0o755 } else { 0o644 };
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(mode))
        };
        write().or_refuse(
            ErrorKind::Setup,
            format_args!("cannot make the fixture {}", quoted(name)),
        )?;
        Ok(path)
    }

    /// Runs `argv` in this world with no walls of stockade's.
    pub fn run_bare(
        &self,
        argv: &[impl AsRef<OsStr>],
        input: Stdio,
        timeout: Duration,
    ) -> io::Result<Bare> {
        let outputs = [tempfile::tempfile()?, tempfile::tempfile()?];
        let mut command = Command::new(&argv[0]);
        command
            .args(&argv[1..])
            .current_dir(&self.workspace)
            .env_clear()
            .envs(self.caller.env.iter())
            .process_group(0);
        command.stdin(input).stdout(outputs[0].try_clone()?).stderr(outputs[1].try_clone()?);
        let mut child = alone(|| command.spawn())?;
        let began = Instant::now();
        drop(command);
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None if began.elapsed() > timeout => {
                    let _ = stockade_jail::sys::kill(-(child.id() as i32), libc::SIGKILL);
                }
                None => {}
            }
            std::thread::sleep((began.elapsed() / 8).min(Duration::from_millis(20)));
        };
        let [stdout, stderr] = outputs.map(read_back);
        Ok(Bare {
            succeeded: status.success(),
            stdout: stdout?,
            stderr: String::from_utf8_lossy(&stderr?).into_owned(),
        })
    }
}

/// The absolute `path` as it would be if `root` were `/`. No `..` leads out of `root`.
pub fn below(root: &Path, path: &Path) -> PathBuf {
    let mut moved = root.to_owned();
    for component in path.components() {
        match component {
            Component::Normal(name) => moved.push(name),
            Component::ParentDir if moved != root => {
                moved.pop();
            }
            _ => {}
        }
    }
    moved
}

fn read_back(mut file: std::fs::File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(16 << 20).read_to_end(&mut bytes)?;
    Ok(bytes)
}
