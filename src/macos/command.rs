//! Preparing all that a monitor needs, before it is forked.

use super::monitor::Monitor;
use super::{SANDBOX_EXEC, SandboxHandle, limits};
use crate::job::Job;
use crate::sys::darwin::Launcher;
use rustix::io::Errno;
use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use stockade_jail::Stream;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::paths::Node;
use stockade_policy::plan::seatbelt::{self, Surroundings};
use stockade_policy::text::quoted;
use stockade_policy::{Policy, Program};

/// A longer profile goes in a file, to leave room for the command's own arguments.
const LONGEST_INLINE_PROFILE: usize = 64 << 10;

fn c_strings(strings: Vec<OsString>) -> io::Result<Vec<CString>> {
    strings.into_iter().map(|string| Ok(CString::new(string.into_vec())?)).collect()
}

/// Fails as exec would. macOS cannot execute a descriptor, so a checked file is looked at once
/// more here, and then executed by its path.
fn check(program: &Program) -> io::Result<()> {
    rustix::fs::access(&program.path, rustix::fs::Access::EXEC_OK)?;
    match program.checked {
        Some((_, node)) if Node::from(&program.path.metadata()?) != node => {
            Err(Errno::STALE.into())
        }
        _ => Ok(()),
    }
}

impl SandboxHandle {
    pub(super) fn monitor(
        &self,
        policy: &Policy,
        job: &Job,
        control: UnixStream,
    ) -> Result<Monitor<'_>> {
        let arguments = self.arguments(policy, job)?;
        let environment = self.environment(policy, job)?;
        if !job.program.is_in_home {
            check(&job.program).map_err(|error| policy.exec_failure(&job.program, error))?;
        }
        let prepare = || {
            let [input, output, errors] = job.streams.each_ref().map(|stream| self.open(stream));
            io::Result::Ok(Monitor {
                launcher: Launcher::new(c_strings(arguments)?, c_strings(environment)?)?,
                cwd: CString::new(job.cwd.as_os_str().as_bytes())?,
                rlimits: limits::rlimits(policy),
                streams: [input?, output?, errors?],
                terminal: self.terminal.as_ref().map(AsFd::as_fd),
                has_terminal: job.is_foreground,
                // A copy never has a standard stream's number.
                control: control.try_clone()?.into(),
                events: job.events.try_clone()?,
                mark: (!self.setup.is_for_session).then_some(&self.mark),
            })
        };
        prepare().or_refuse(ErrorKind::Setup, "cannot start the command")
    }

    fn open(&self, stream: &Stream) -> io::Result<OwnedFd> {
        match (stream, &self.terminal) {
            (Stream::Descriptor(fd), _) | (Stream::Terminal, Some(fd)) => fd.try_clone(),
            _ => {
                let null = File::options().read(true).write(true).open("/dev/null")?;
                null.as_fd().try_clone_to_owned()
            }
        }
    }

    fn arguments(&self, policy: &Policy, job: &Job) -> Result<Vec<OsString>> {
        let streams = job.streams.iter().filter_map(Stream::descriptor);
        let streams = streams.filter_map(|fd| rustix::fs::getpath(fd).ok()?.into_string().ok());
        let streams = streams.map(PathBuf::from).collect();
        let surroundings = Surroundings { streams, ..self.surroundings.clone() };
        let profile = seatbelt::profile(policy, &self.setup, &surroundings)?;
        let mut arguments = vec![OsString::from(SANDBOX_EXEC)];
        if profile.text.len() <= LONGEST_INLINE_PROFILE {
            arguments.extend(["-p", &profile.text].map(Into::into));
        } else {
            let file = self.store(job.id, &profile.text);
            let file = file.or_refuse(ErrorKind::Setup, "cannot store the Seatbelt profile")?;
            arguments.extend(["-f".into(), file.into()]);
        }
        arguments.extend(profile.parameters().map(|(name, it)| format!("-D{name}={it}").into()));
        arguments.extend(
            [OsStr::new("--"), job.program_path(policy, self.home.as_deref()).as_os_str()]
                .map(Into::into),
        );
        arguments.extend(job.argv.iter().skip(1).cloned());
        Ok(arguments)
    }

    fn store(&self, id: u64, profile: &str) -> io::Result<PathBuf> {
        let dir = &self.profiles;
        let file = dir.join(format!("{id}.sb"));
        fs::create_dir_all(dir)?;
        fs::write(&file, profile).map(|()| file)
    }

    fn environment(&self, policy: &Policy, job: &Job) -> Result<Vec<OsString>> {
        let Surroundings { scratch, proxy_port, .. } = &self.surroundings;
        let proxy = proxy_port.map(|port| ((Ipv4Addr::LOCALHOST, port).into(), true));
        let variables = job.environment(policy, scratch.as_deref(), self.home.as_deref(), proxy);
        if let Some(name) = variables.keys().find(|name| name.as_bytes().starts_with(b"DYLD_")) {
            return Err(ErrorKind::Unsupported.because(format!(
                "{} cannot be given to the command: it would be dropped, or act on sandbox-exec \
                 before the walls are up. Set it inside, with env(1)",
                quoted(name)
            )));
        }
        Ok(variables.into_iter().map(|(name, value)| [name, value].join(OsStr::new("="))).collect())
    }
}
