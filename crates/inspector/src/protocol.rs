//! The messages between the supervisor and its inspector.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use stockade_jail::channel::{self, Descriptors};
use stockade_policy::{Flag, HttpRequest};

const MAX_BYTES: usize = 64 << 20;

/// From the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Comes with a descriptor to read the value from. With none, the last value stays.
    Value { secret: usize },
    /// The certificates that the caller trusts, in DER.
    Roots(Vec<Vec<u8>>),
    /// Comes with a descriptor of a masked file. What is also in `shown` is no secret.
    Masked { name: String, shown: Vec<u8> },
    /// Comes with the client's socket and the server's. `first` has been read from the client.
    Connection { id: u64, host: String, port: u16, first: Vec<u8> },
    /// Comes with a second socket to the server of this connection, if one could be made.
    Another { id: u64 },
    /// Asks for [`Event::Requests`].
    Report,
    /// The run has ended. Each connection is to close once what the run sent has been passed on.
    Finish,
}

/// From the inspector.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The first message: the CA's certificate in DER, or why there can be no inspector.
    Started(Result<Vec<u8>, String>),
    /// The answer to a value that came with a descriptor: what is wrong with it, if anything.
    Loaded {
        secret: usize,
        problem: Option<String>,
    },
    /// Asks for [`Order::Value`].
    Stale {
        secret: usize,
    },
    Denied {
        target: String,
        rule: String,
        hints: Vec<(Flag, String)>,
        is_over_limit: bool,
    },
    /// Asks for [`Order::Another`].
    Another {
        id: u64,
    },
    /// A likely reason for the command to fail.
    Note(String),
    /// A connection's bytes so far, from the client and to it.
    Progress {
        id: u64,
        sent: u64,
        received: u64,
        state: State,
    },
    /// Those since the last report.
    Requests(Vec<HttpRequest>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Open,
    Closed,
    /// It must be reset, so that neither side takes what it has for the whole.
    Broken,
}

pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    let body = postcard::to_vec(message).map_err(io::Error::other)?;
    let fds = Vec::from_iter(fds.iter().copied().map(Some));
    Ok(channel::send(socket, &body.len(), &fds, &body)?)
}

pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Descriptors)> {
    let (length, fds) = channel::receive::<usize>(&socket)?;
    if length > MAX_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; length];
    channel::receive_body(&socket, &mut body)?;
    Ok((postcard::from_bytes(&body).map_err(io::Error::other)?, fds))
}
