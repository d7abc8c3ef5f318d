//! One command, as it is handed to a sandbox.

use rustix::termios::{Termios, Winsize};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use stockade_jail::Stream;
use stockade_policy::plan::home::{OWN_HOME, OWN_TMP};
use stockade_policy::{Policy, Program};

#[derive(Debug)]
pub struct Job {
    /// Tells the commands of one sandbox apart.
    pub id: u64,
    pub program: Program,
    pub argv: Vec<OsString>,
    pub cwd: PathBuf,
    /// Variables on top of the policy's.
    pub env: BTreeMap<String, String>,
    pub streams: [Stream; 3],
    /// Its other descriptors, by number.
    pub others: Vec<(i32, Stream)>,
    /// Where the command's events are sent.
    pub events: OwnedFd,
    /// The modes and size of the private terminal, if there is to be one.
    pub terminal: Option<(Termios, Winsize)>,
    /// The command starts as that terminal's foreground job.
    pub is_foreground: bool,
}

/// The command that a sandbox is built for.
pub struct First<'a> {
    pub job: &'a Job,
    /// Is called before the command starts, and again with the sandbox's root if that has stand-ins.
    pub before_start: &'a mut dyn FnMut(Option<&OwnedFd>) -> stockade_policy::error::Result<()>,
}

/// The directories that hold a sandbox's scratch, each with the path that the run knows it by.
#[derive(Default)]
pub struct Places {
    pub dirs: Vec<(PathBuf, OwnedFd)>,
    /// Other filesystems can be mounted in them.
    pub has_mounts: bool,
}

impl Places {
    /// Those in the directory that stands in for scratch paths.
    pub fn in_directory(scratch: &Path, policy: &Policy) -> Self {
        let names = [(PathBuf::from("/tmp"), OWN_TMP), (policy.caller.home.clone(), OWN_HOME)];
        let open =
            |(path, name)| Some((path, crate::tree::open_directory(&scratch.join(name)).ok()?));
        Self { dirs: names.into_iter().filter_map(open).collect(), has_mounts: false }
    }
}

impl Job {
    /// The path to execute, where the sandbox has no mounts and has its home at `home`.
    pub fn program_path(&self, policy: &Policy, home: Option<&Path>) -> PathBuf {
        let inside = policy.in_own_home(&self.program.path).filter(|_| self.program.is_in_home);
        home.zip(inside).map_or(self.program.path.clone(), |(home, inside)| home.join(inside))
    }

    /// The command's environment. `scratch` and `home` stand in for paths that are not mounted;
    /// `proxy` is the sandbox's proxy, and whether it is the only way out.
    pub fn environment(
        &self,
        policy: &Policy,
        scratch: Option<&Path>,
        home: Option<&Path>,
        proxy: Option<(SocketAddr, bool)>,
    ) -> BTreeMap<OsString, OsString> {
        let mut env = BTreeMap::<OsString, OsString>::new();
        if let Some(scratch) = scratch {
            env.extend(
                policy.env.scratch.iter().map(|name| (name.into(), scratch.join(OWN_TMP).into())),
            );
            // These ignore TMPDIR. The host's xcrun trusts its cache, so a run must not share that.
            for name in ["TMPPREFIX", "xcrun_db", "CLANG_MODULE_CACHE_PATH"] {
                if cfg!(target_os = "macos") {
                    env.insert(name.into(), scratch.join(OWN_TMP).join(format!(".{name}")).into());
                }
            }
            if let Some(config) = policy.git_config_instead().filter(|_| home.is_none()) {
                env.insert("GIT_CONFIG_GLOBAL".into(), config.into());
            }
        }
        if let Some((address, is_only_way)) = proxy {
            let url = format!("http://{address}");
            env.insert("STOCKADE_PROXY".into(), url.as_str().into());
            let local = "localhost,127.0.0.1,::1";
            let settings = [
                ("http_proxy", &*url),
                ("https_proxy", &url),
                ("no_proxy", local),
                ("NODE_USE_ENV_PROXY", "1"),
            ];
            if is_only_way {
                for (name, value) in settings {
                    env.insert(name.into(), value.into());
                    env.insert(name.to_uppercase().into(), value.into());
                }
            }
        }
        env.extend(policy.env.variables.iter().map(|(name, it)| (name.clone(), it.value.clone())));
        let cwd = if self.cwd == policy.cwd { &policy.cwd_as_entered } else { &self.cwd };
        env.insert("PWD".into(), cwd.into());
        if let Some(home) = home {
            move_home(&mut env, policy, home);
        }
        env.extend(self.env.iter().map(|(name, value)| (name.into(), value.into())));
        env
    }
}

fn move_home(env: &mut BTreeMap<OsString, OsString>, policy: &Policy, home: &Path) {
    if policy.env.variables.get(OsStr::new("HOME")).is_some_and(|it| it.origin.is_built_in()) {
        env.insert("HOME".into(), home.into());
    }
    for (name, dir) in policy.anchors() {
        env.entry(name.into()).or_insert(dir.into());
    }
    // What the run installs in its home is found as if that were at the usual path.
    if let Some(search) = env.get_mut(OsStr::new("PATH")) {
        let own = |dir: &Path| policy.in_own_home(dir).map(|inside| home.join(inside));
        let dirs = std::env::split_paths(search).map(|dir| own(&dir).unwrap_or(dir));
        *search = std::env::join_paths(dirs).unwrap_or(search.clone());
    }
}
