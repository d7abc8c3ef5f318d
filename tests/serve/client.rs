//! Starting a server, and a JSON-RPC client for it.

use crate::common::{World, eventually, text};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

pub const WAITS: &str = "echo up; exec sleep 600";

/// Killed when dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub struct Client(pub BufReader<UnixStream>);

pub fn serve(world: &World, flags: &[&str]) -> (Process, Client) {
    serve_as(world.stockade(&["serve"]).args(flags))
}

pub fn serve_as(command: &mut Command) -> (Process, Client) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let theirs = OwnedFd::from(theirs);
    command.stdin(theirs.try_clone().unwrap()).stdout(theirs);
    (Process(command.spawn().unwrap()), Client::on(ours))
}

pub fn listen(world: &World, socket: &Path) -> Process {
    let mut command = world.stockade(&["serve", "--warm", "0", "--socket", text(socket)]);
    let server = Process(command.spawn().unwrap());
    eventually("the server to listen", || UnixStream::connect(socket).is_ok());
    server
}

pub fn sh(script: &str, mut params: Value) -> Value {
    params["argv"] = json!(["sh", "-c", script]);
    params
}

impl Client {
    fn on(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn at(socket: &Path) -> Self {
        Self::on(UnixStream::connect(socket).unwrap())
    }

    pub fn line(&mut self, line: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(&[line.as_ref(), b"\n"].concat()).unwrap();
    }

    pub fn send(&mut self, id: u64, method: &str, params: Value) {
        self.line(
            json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).to_string(),
        );
    }

    pub fn notify(&mut self, method: &str, id: u64) {
        self.line(json!({"jsonrpc": "2.0", "method": method, "params": {"id": id}}).to_string());
    }

    #[track_caller]
    pub fn next(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(0, method, params);
        let answer = self.next();
        assert_eq!(answer["id"], 0, "{answer}");
        answer
    }

    #[track_caller]
    pub fn run(&mut self, script: &str, params: Value) -> Value {
        let mut answer = self.call("run", sh(script, params));
        assert!(answer["error"].is_null(), "{answer}");
        answer["result"].take()
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn ok(&mut self, script: &str, params: Value) -> String {
        let result = self.run(script, params);
        assert_eq!(result["exit_status"], 0, "{result}");
        result["stdout"].as_str().unwrap().trim_end().into()
    }

    /// Starts a script that says `up`, and waits until it has.
    #[track_caller]
    pub fn start(&mut self, id: u64, script: &str, mut params: Value) {
        params["stream"] = true.into();
        self.send(id, "run", sh(script, params));
        assert_eq!(self.next()["params"], json!({"id": id, "stream": "stdout", "data": "up\n"}));
    }

    /// The parameters of a run in a new session.
    #[track_caller]
    pub fn session(&mut self, params: Value) -> Value {
        let mut answer = self.call("session.open", params);
        assert!(answer["result"]["session"].is_number(), "{answer}");
        answer["result"].take()
    }
}

#[track_caller]
pub fn says(text: &Value, part: &str) {
    assert!(text.as_str().is_some_and(|it| it.contains(part)), "expected {part:?} in {text}");
}
