//! Opening what the inspector is to read. The values go by descriptor, so they are never in this process.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use stockade_policy::error::{ErrorKind, Result};
use stockade_policy::secrets::{MAX_VALUE_BYTES, Source, value_in};
use stockade_policy::text::quoted;
use stockade_policy::{Access, Policy};

/// Long enough for a person to unlock a password manager.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_MASKED_FILES: usize = 256;
/// A masked file often began as a copy of one with such an ending, which the run can read.
const TEMPLATES: [&str; 4] = ["example", "sample", "template", "dist"];

/// `problem` is what is wrong with the value, such as "is empty".
pub fn describe(policy: &Policy, index: usize, problem: &str) -> String {
    let secret = &policy.inspection.secrets[index];
    let source = match &secret.source {
        Source::Variable | Source::Decoy => format!("${}", secret.name),
        Source::File(path) => quoted(path),
        Source::Command(argv) => format!("the output of {}", quoted(&argv[0])),
    };
    format!("{}: {source} {problem}", secret.origin)
}

/// The index of each secret whose value must be read, and where from.
pub fn open_all(policy: &Policy) -> Result<Vec<(usize, OwnedFd)>> {
    let mut opened = Vec::new();
    for index in 0..policy.inspection.secrets.len() {
        opened.extend(open(policy, index)?.map(|file| (index, file)));
    }
    Ok(opened)
}

pub fn open(policy: &Policy, index: usize) -> Result<Option<OwnedFd>> {
    let Some(secret) = policy.inspection.secrets.get(index) else { return Ok(None) };
    let opened = match &secret.source {
        Source::Decoy => Ok(None),
        Source::Variable => match secret.variable(&policy.caller) {
            Some(text) => value_in(text).map(|_| None).map_err(String::from),
            None => Err("is not set".into()),
        },
        Source::File(path) => {
            let file = open_file(path, OFlags::empty());
            file.map(|it| Some(it.into())).map_err(|error| format!("cannot be read: {error}"))
        }
        Source::Command(argv) => {
            run(policy, argv).map(Some).map_err(|error| format!("could not be had: {error}"))
        }
    };
    opened.map_err(|problem| ErrorKind::Policy.because(describe(policy, index, &problem)))
}

pub fn open_file(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// Runs `argv` on the host, where nothing that a run can write may take part. Gives its output.
fn run(policy: &Policy, argv: &[OsString]) -> io::Result<OwnedFd> {
    let search = policy.trusted_search_path();
    let program =
        match Path::new(&argv[0]) {
            path if path.is_absolute() => path.into(),
            name => search.iter().map(|dir| dir.join(name)).find(|it| it.is_file()).ok_or(
                io::Error::other("it is in no directory of PATH that the run cannot write"),
            )?,
        };
    if !program.exists() {
        return Err(io::Error::other(
            "there is no such program; give each argument as a word of its own",
        ));
    }
    let named = argv[1..].iter().map(|word| policy.cwd.join(word)).filter(|it| it.is_file());
    if let Some(path) = named.chain([program.clone()]).find(|path| policy.can_change(path)) {
        let path = quoted(path);
        return Err(io::Error::other(format!(
            "the run could change {path}; move it, or protect it"
        )));
    }
    let (output, writer) = io::pipe()?;
    let mut child = Command::new(program)
        .args(&argv[1..])
        .env_clear()
        .envs(policy.caller.env.iter())
        .env("PATH", std::env::join_paths(search).map_err(io::Error::other)?)
        .env("PWD", "/")
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(writer)
        .spawn()?;
    let ended = wait(Pid::from_child(&child), &output);
    if ended.is_err() {
        let _ = child.kill();
    }
    let status = child.wait()?;
    ended?;
    if !status.success() {
        return Err(io::Error::other(format!("it ended with {status}")));
    }
    rustix::io::ioctl_fionbio(&output, true)?;
    Ok(output.into())
}

fn wait(pid: Pid, output: &io::PipeReader) -> io::Result<()> {
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    let began = Instant::now();
    let interval = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
    while poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&interval)) != Ok(1) {
        if rustix::io::ioctl_fionread(output)? > MAX_VALUE_BYTES as u64 {
            return Err(io::Error::other("it is over 16 KiB"));
        }
        if began.elapsed() > COMMAND_TIMEOUT {
            return Err(io::Error::other("it took over a minute"));
        }
    }
    Ok(())
}

/// The name of each masked file, the file, and what the run can read of it or of its template.
pub fn masked_files(policy: &Policy) -> impl Iterator<Item = (String, File, Vec<u8>)> {
    let open = |path: &PathBuf| {
        let mut shown = policy.files.redacted.get(path).cloned().unwrap_or_default();
        for ending in TEMPLATES {
            for template in [path.with_added_extension(ending), path.with_extension(ending)] {
                if policy.files.is_readable(&template)
                    && let Ok(file) = open_file(&template, OFlags::NOFOLLOW)
                {
                    let _ = file.take(64 << 10).read_to_end(&mut shown);
                }
            }
        }
        Some((
            quoted(path.strip_prefix(&policy.cwd).unwrap_or(path)),
            open_file(path, OFlags::NOFOLLOW).ok()?,
            shown,
        ))
    };
    policy.files.with(Access::Mask).filter_map(open).take(MAX_MASKED_FILES)
}
