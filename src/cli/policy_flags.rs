//! The flags that make up a policy. They become a profile like any other, laid on top.

use super::print::{DOUBTFUL, tell};
use crate::{Guarantee, Profile, Sandbox};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::ffi::OsStr;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use stockade_policy::Caller;
use stockade_policy::profile::project::Project;
use stockade_policy::profile::{Count, HomeName, HostRule, Range, RequestRule, Size, Span};
use stockade_policy::text::quoted;

#[derive(clap::Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyFlags {
    /// A built-in profile, one of yours, or a file; laid over `workspace` unless it has `extends`
    #[arg(short, long, value_name = "NAME|FILE")]
    pub profile: Vec<PathBuf>,
    /// Make a path readable
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Make a path writable
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Make a path or glob unreadable
    #[arg(long, value_name = "PATH")]
    deny: Vec<PathBuf>,
    /// Show a one-line comment in place of a file or glob
    #[arg(long, value_name = "PATH")]
    mask: Vec<PathBuf>,
    /// Make a path or glob read-only
    #[arg(long, value_name = "PATH")]
    protect: Vec<PathBuf>,
    /// Allow a device
    #[arg(long, value_name = "PATH")]
    device: Vec<PathBuf>,
    /// Allow one unix socket of the host
    #[arg(long, value_name = "PATH")]
    socket_path: Vec<PathBuf>,
    /// The run's own home: a fresh one, one that is kept for this project, or one kept under a name
    #[arg(long, value_name = "fresh|project|NAME")]
    home: Option<HomeName>,
    /// The working directory and workspace
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// In a subdirectory, do not show the rest of the git checkout
    #[arg(long)]
    no_checkout: bool,
    /// Pass a variable, or set it
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Let only these files be executed
    #[arg(long, value_name = "PATH")]
    allow_exec: Vec<PathBuf>,
    /// Allow a system call that the built-in list omits
    #[arg(long, value_name = "NAME")]
    allow_syscall: Vec<String>,
    /// The digest that the program must have
    #[arg(long, value_name = "HEX")]
    pub sha256: Option<stockade_policy::profile::Digest>,
    /// Allow TCP to a name, *.wildcard, address, range, or '*' for any public host (ports 80 and 443 by default)
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<HostRule>,
    /// Refuse a host, whatever allows it
    #[arg(long, value_name = "HOST[:PORT]")]
    deny_host: Vec<HostRule>,
    /// Allow a host for some requests only, such as 'GET api.example.com/v1/**'
    #[arg(long, value_name = "'METHOD HOST/PATH'")]
    allow_http: Vec<RequestRule>,
    /// Give the command a placeholder for a variable; requests to HOST get the real value
    #[arg(long, value_name = "NAME@HOST", value_parser = SecretParser)]
    secret: Vec<(String, Vec<HostRule>)>,
    /// Let an inspected host be sent what looks like a key, or is in a masked file
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_keys: Vec<HostRule>,
    /// Let allowed hosts have addresses in this non-public range
    #[arg(long, value_name = "CIDR")]
    allow_private: Vec<Range>,
    /// Reach this port on the host's loopback
    #[arg(long, value_name = "N")]
    host_port: Vec<NonZeroU16>,
    /// Offer this port of the sandbox on the host's 127.0.0.1
    #[arg(long, value_name = "N")]
    publish: Vec<NonZeroU16>,
    /// Use the host's network; the same as --without network
    #[arg(long, value_name = "host", value_parser = ["host"], hide_possible_values = true)]
    net: Option<String>,
    /// Wall-clock limit, such as 30s: SIGTERM, then SIGKILL two seconds later
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// Memory limit for all processes together, such as 512M
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Limit on processes and threads
    #[arg(long, value_name = "N")]
    processes: Option<Count>,
    /// Cut output and end the run after this much, such as 10K
    #[arg(long, value_name = "SIZE")]
    max_output: Option<Size>,
    /// Refuse a policy that allows more than this profile does
    #[arg(long, value_name = "PROFILE")]
    pub ceiling: Vec<PathBuf>,
    /// Run without one of the guarantees
    #[arg(long, value_name = "GUARANTEE", value_parser = guarantee())]
    without: Vec<Guarantee>,
}

fn guarantee() -> impl TypedValueParser<Value = Guarantee> {
    PossibleValuesParser::new(Guarantee::ALL.iter().map(|it| it.name()))
        .try_map(|name| name.parse::<Guarantee>())
}

/// Unlike clap's own parsers, it does not print what it refuses, which may be a secret's value.
#[derive(Clone)]
struct SecretParser;

impl TypedValueParser for SecretParser {
    type Value = (String, Vec<HostRule>);

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        text: &OsStr,
    ) -> Result<Self::Value, clap::Error> {
        let parse = || {
            let parts =
                text.to_str().and_then(|it| it.split_once('@')).filter(|it| !it.0.contains('='));
            let (name, hosts) = parts
                .ok_or("write it as NAME@HOST, where NAME is a variable that holds the value")?;
            Ok((name.into(), hosts.split(',').map(str::parse).collect::<Result<_, String>>()?))
        };
        parse().map_err(|cause: String| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("--secret: {cause}\n"))
        })
    }
}

impl PolicyFlags {
    /// What the flags say, as a profile.
    pub fn rules(&self) -> Profile {
        let mut rules = Profile::default();
        let Profile { filesystem, network, limits, .. } = &mut rules;
        filesystem.read = self.read.clone();
        filesystem.write = self.write.clone();
        filesystem.deny = self.deny.clone();
        filesystem.mask = self.mask.clone();
        filesystem.protect = self.protect.clone();
        filesystem.home = self.home.clone();
        filesystem.devices = self.device.clone();
        filesystem.sockets = self.socket_path.clone();
        network.allow = self.allow_host.clone();
        network.deny = self.deny_host.clone();
        network.http = self.allow_http.clone();
        network.allow_keys = self.allow_keys.clone();
        network.private = self.allow_private.clone();
        network.host_ports = self.host_port.clone();
        network.publish = self.publish.clone();
        limits.timeout = self.timeout;
        limits.memory = self.memory;
        limits.processes = self.processes;
        limits.output = self.max_output;
        rules.exec.allow = Some(self.allow_exec.clone()).filter(|listed| !listed.is_empty());
        rules.git.checkout = self.no_checkout.then_some(false);
        rules.syscalls.allow = self.allow_syscall.clone();
        rules.without = self.without.clone();
        if self.net.is_some() {
            rules.without.push(Guarantee::Network);
        }
        for (name, hosts) in &self.secret {
            rules.secrets.entry(name.clone()).or_default().hosts.extend(hosts.iter().cloned());
        }
        for entry in &self.env {
            match entry.split_once('=') {
                Some((name, value)) => {
                    rules.env.set.insert(name.into(), value.into());
                }
                None => rules.env.pass.push(entry.clone()),
            }
        }
        rules
    }

    /// For a person at work in the directory.
    pub fn interactive(&self) -> Sandbox {
        self.for_run().0
    }

    /// The same, and what that person has been told of the project's profile.
    pub fn for_run(&self) -> (Sandbox, Vec<String>) {
        let (mut sandbox, told) = self.in_project();
        sandbox.interactive();
        (sandbox, told)
    }

    pub fn sandbox(&self) -> Sandbox {
        self.in_project().0
    }

    fn in_project(&self) -> (Sandbox, Vec<String>) {
        // If there is no such caller, resolving the policy says why.
        let caller = Caller::current(Some(Default::default())).ok();
        let project = caller.map(|caller| project_around(&caller, self.cwd.as_deref()));
        let is_given = |file: &&PathBuf| {
            self.profile.iter().any(|it| it.canonicalize().is_ok_and(|it| it == **file))
        };
        let mut told = Vec::new();
        for file in project.iter().flat_map(|it| &it.ignored).filter(|file| !is_given(file)) {
            let note = format!(
                "{} is ignored, because it is new or has changed, or a file that it extends has; read it, and then run `stockade trust`",
                quoted(file)
            );
            tell(DOUBTFUL, &note);
            told.push(note);
        }
        let mut sandbox = Sandbox::new();
        if let Some(project) = &project {
            sandbox.in_project(project);
        }
        for profile in &self.profile {
            sandbox.profile(profile);
        }
        for profile in &self.ceiling {
            sandbox.ceiling(profile);
        }
        if let Some(dir) = &self.cwd {
            sandbox.current_dir(dir);
        }
        sandbox.layer("command line", self.rules());
        (sandbox, told)
    }
}

/// The project that `cwd`, or else the current directory, is in.
pub fn project_around(caller: &Caller, cwd: Option<&Path>) -> Project {
    let wanted =
        cwd.map(|dir| dir.strip_prefix("~").map_or(dir.into(), |rest| caller.home.join(rest)));
    let cwd = wanted.and_then(|dir| dir.canonicalize().ok()).unwrap_or(caller.cwd.clone());
    Project::around(&cwd, &caller.state, |dir| caller.can_be_workspace(dir))
}
