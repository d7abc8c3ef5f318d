//! One command, as it is handed to a sandbox.

use rustix::termios::{Termios, Winsize};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use stockade_jail::Stream;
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

impl Job {
    /// The command's environment. `scratch` stands in for scratch paths that are not mounted;
    /// `proxy` is the sandbox's proxy, and whether it is the only way out.
    pub fn environment(
        &self,
        policy: &Policy,
        scratch: Option<&Path>,
        proxy: Option<(SocketAddr, bool)>,
    ) -> BTreeMap<OsString, OsString> {
        let mut env = BTreeMap::<OsString, OsString>::new();
        if let Some(scratch) = scratch {
            env.extend(policy.env.scratch.iter().map(|name| (name.into(), scratch.into())));
            if let Some(config) = policy.git_config_instead() {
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
        env.insert("PWD".into(), self.cwd.clone().into());
        env.extend(self.env.iter().map(|(name, value)| (name.into(), value.into())));
        env
    }
}
