//! Connecting a run to the caller's agents, for signatures and nothing else.

use super::super::Notifier;
use rustix::io::{Errno, Result};
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use stockade_jail::sys::errno;

/// From the SSH agent protocol, draft-ietf-sshm-ssh-agent.
const FAILURE: u8 = 5;
const LIST_KEYS: u8 = 11;
const SIGN: u8 = 13;
const MAX_MESSAGE: u32 = 256 << 10;
/// How ssh-keygen starts what it has signed for git. No server takes that for a login.
const FOR_GIT: &[u8] = b"SSHSIG\0\0\0\x03git";

impl Notifier {
    /// What the run gets if it connects to `path`, if that is where it expects an agent.
    pub(in super::super) fn signing_agent(&self, path: &Path) -> Option<Result<UnixStream>> {
        let policy = &self.policy;
        if !policy.git.signs {
            None
        } else if Arc::strong_count(&self.listener) > crate::MAX_WAITING {
            Some(Err(Errno::AGAIN))
        } else if policy.caller.env.get(OsStr::new("SSH_AUTH_SOCK")).is_some_and(|it| it == path) {
            Some(self.ssh_agent(path).map_err(errno))
        } else {
            path.ends_with("S.gpg-agent").then(|| self.gpg_agent().map_err(|_| Errno::CONNREFUSED))
        }
    }

    fn ssh_agent(&self, path: &Path) -> io::Result<UnixStream> {
        let agent = UnixStream::connect(path)?;
        let (ours, theirs) = UnixStream::pair()?;
        // It counts as a connection that is waiting, of which there can be only so many.
        let listener = self.listener.clone();
        std::thread::Builder::new().spawn(move || (relay(&ours, &agent), listener).0)?;
        Ok(theirs)
    }

    /// The agent's socket for remote use, on which it exports no key and changes nothing.
    fn gpg_agent(&self) -> io::Result<UnixStream> {
        let gpgconf = |arguments: [&str; 2]| {
            let mut command = Command::new("gpgconf");
            // A directory on PATH may be one that the run can write.
            command
                .env_clear()
                .envs(self.policy.caller.env.iter())
                .env("PATH", "/usr/bin:/bin:/usr/local/bin");
            command
                .args(arguments)
                .current_dir("/")
                .stdin(Stdio::null())
                .stderr(Stdio::null())
                .output()
        };
        gpgconf(["--launch", "gpg-agent"])?;
        UnixStream::connect(OsStr::from_bytes(
            gpgconf(["--list-dirs", "agent-extra-socket"])?.stdout.trim_ascii_end(),
        ))
    }
}

/// Passes on the requests that only list keys or sign for git, until either side has gone.
fn relay(client: &UnixStream, agent: &UnixStream) -> io::Result<()> {
    loop {
        let request = receive(client)?;
        let reply = if is_for_signing(&request) {
            send(agent, &request).and_then(|()| receive(agent))?
        } else {
            vec![FAILURE]
        };
        send(client, &reply)?;
    }
}

fn is_for_signing(request: &[u8]) -> bool {
    /// A string, and what follows it.
    fn string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        let (length, rest) = bytes.split_first_chunk()?;
        rest.split_at_checked(u32::from_be_bytes(*length) as usize)
    }
    match request {
        [LIST_KEYS] => true,
        [SIGN, rest @ ..] => string(rest)
            .and_then(|(_key, rest)| string(rest))
            .is_some_and(|(data, _)| data.starts_with(FOR_GIT)),
        _ => false,
    }
}

fn receive(mut from: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = Some(u32::from_be_bytes(length))
        .filter(|&it| it <= MAX_MESSAGE)
        .ok_or(io::ErrorKind::InvalidData)?;
    let mut message = vec![0; length as usize];
    from.read_exact(&mut message).map(|()| message)
}

fn send(mut to: &UnixStream, message: &[u8]) -> io::Result<()> {
    to.write_all(&[&(message.len() as u32).to_be_bytes(), message].concat())
}
