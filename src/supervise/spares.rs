//! One command's pipes and events socket, made while a server is idle: making them is a tenth of
//! what a session adds to a command. Only a process that calls [`stock`] ever holds any.

use crate::sync::lock;
use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

static PIPES: Mutex<Vec<(PipeReader, PipeWriter)>> = Mutex::new(Vec::new());
static SOCKETS: Mutex<Vec<(UnixStream, UnixStream)>> = Mutex::new(Vec::new());

pub fn stock() {
    fn fill<T>(spares: &Mutex<Vec<T>>, count: usize, make: fn() -> io::Result<T>) {
        let mut spares = lock(spares);
        let made = (spares.len()..count).filter_map(|_| make().ok());
        spares.extend(made);
    }
    fill(&PIPES, 2, io::pipe);
    fill(&SOCKETS, 1, UnixStream::pair);
}

pub fn pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let spare = lock(&PIPES).pop();
    spare.map_or_else(io::pipe, Ok)
}

pub fn socket_pair() -> io::Result<(UnixStream, UnixStream)> {
    let spare = lock(&SOCKETS).pop();
    spare.map_or_else(UnixStream::pair, Ok)
}
