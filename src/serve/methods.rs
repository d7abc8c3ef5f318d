//! What each method does.

use super::connection::Connection;
use super::messages::{
    BUSY, Call, Changes, Encoding, Failure, INVALID_PARAMS, OpenSession, RunParams,
};
use crate::launch::Cleanup;
use crate::{Command, Output, Profile, Report, Sandbox, Stage, Stdio};
use serde::Serialize;
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use stockade_jail::sys::lock;
use stockade_policy::Access;
use stockade_policy::error::ErrorKind;
use stockade_policy::paths::Resolver;
use stockade_policy::profile::Reference;
use stockade_policy::text::quoted;

/// For a run whose output is held until it ends.
const MAX_OUTPUT: u64 = 16 << 20;
const MAX_SESSIONS: usize = 64;
const DEFAULT_EXPIRY: Duration = Duration::from_secs(3600);

#[derive(Serialize)]
#[serde(untagged)]
pub enum Reply {
    Ran { report: Box<Report>, exit_status: u8, stdout: String, stderr: String },
    Other(Value),
}

fn invalid(message: &str) -> Failure {
    Failure::new(INVALID_PARAMS, message)
}

impl Connection {
    pub(super) fn call(
        self: &Arc<Self>,
        key: &str,
        id: Option<&Value>,
        call: Call,
    ) -> (Result<Reply, Failure>, Option<Cleanup>) {
        let id = id.cloned().unwrap_or_default();
        let result = match call {
            Call::Run(run) => {
                let encoding = run.encoding;
                return match self.command(key, id, *run) {
                    Ok(command) => self.run(key, command, encoding),
                    Err(failure) => (Err(failure), None),
                };
            }
            Call::OpenSession(open) => self.open_session(id, *open),
            Call::CloseSession(close) => {
                let session = lock(&self.sessions).remove(&close.session);
                Ok(json!({ "closed": session.is_some() }))
            }
            Call::Diff(changes) => self.diff(&changes),
            Call::Apply(changes) => self.apply(&changes),
            Call::Discard(changes) => self.discard(&changes),
            Call::Cancel(_) | Call::OutputTaken(_) => unreachable!("it is served as it is read"),
        };
        (result.map(Reply::Other), None)
    }

    fn sandbox(
        self: &Arc<Self>,
        id: Value,
        cwd: Option<PathBuf>,
        policy: Option<Profile>,
        approve: bool,
    ) -> Result<Sandbox, Failure> {
        let mut sandbox = self.server.base.clone();
        if let Some(dir) = cwd {
            sandbox.current_dir(dir);
        }
        if let Some(policy) = policy {
            // An error in reading a file would show its contents, which the ceiling may not allow.
            if policy.extends.iter().flatten().any(|name| Reference::is_path(name)) {
                return Err(invalid("a request can extend profiles by name only"));
            }
            sandbox.lay_on("the request", policy);
        }
        if approve {
            let connection = Arc::downgrade(self);
            sandbox.approve_with(move |target| {
                connection.upgrade().is_some_and(|it| it.ask(&id, target))
            });
        }
        Ok(sandbox)
    }

    fn command(self: &Arc<Self>, key: &str, id: Value, run: RunParams) -> Result<Command, Failure> {
        let (program, arguments) = run.argv.split_first().ok_or(invalid("`argv` is empty"))?;
        let mut command = match run.session {
            Some(number) => self.session_command(number, program, &run)?,
            None => {
                let mut sandbox = self.sandbox(id.clone(), run.cwd, run.policy, run.approve)?;
                if let Some(dir) = &run.stage {
                    sandbox.stage(self.place_for_stage(dir)?);
                }
                if !run.stream {
                    sandbox.hold_output_within(MAX_OUTPUT);
                }
                if let Some(timeout) = run.timeout {
                    sandbox.timeout(timeout.0);
                }
                sandbox.explain(run.explain).command(program)
            }
        };
        command.args(arguments).scrub_output(run.scrub);
        for (name, value) in run.labels {
            command.label(name, value);
        }
        for (name, value) in run.env {
            command.env(name, value);
        }
        if let Some(digest) = run.sha256 {
            command.sha256(digest);
        }
        if let Some(input) = run.stdin {
            command.stdin(Stdio::bytes(input.into_bytes()?));
        }
        if run.stream {
            let window = run.window.map(|size| self.open_window(key, size.get().into()));
            let stream = |name| {
                Stdio::writer(Stream {
                    connection: self.clone(),
                    id: id.clone(),
                    name,
                    encoding: run.encoding,
                    window: window.clone(),
                    held: Vec::new(),
                })
            };
            command.stdout(stream("stdout")).stderr(stream("stderr"));
        }
        Ok(command)
    }

    fn session_command(
        &self,
        number: u64,
        program: &str,
        run: &RunParams,
    ) -> Result<Command, Failure> {
        if run.policy.is_some() || run.stage.is_some() || run.explain || run.approve {
            return Err(invalid(
                "a session's `policy`, `explain` and `approve` are set when it is opened, and it has no `stage`",
            ));
        }
        let session = lock(&self.sessions).get(&number).map(|(it, _)| it.clone());
        let session = session.filter(|it| !it.has_ended()).ok_or(invalid(
            "there is no such session: it was closed, expired or exceeded a limit",
        ))?;
        session.admit_variables(&run.env)?;
        let mut command = match run.timeout {
            Some(timeout) => session.command_within(program, timeout.0),
            None => session.command(program),
        };
        if let Some(dir) = &run.cwd {
            command.current_dir(dir);
        }
        Ok(command)
    }

    /// Lets the request `key` be `size` pieces of output ahead of its client.
    fn open_window(&self, key: &str, size: usize) -> Window {
        let (credit, window) = sync_channel(size);
        while credit.try_send(()).is_ok() {}
        if let Some(request) = lock(&self.in_flight).get_mut(key).filter(|it| !it.is_cancelled) {
            request.credit = Some(credit);
        }
        Arc::new(window.into())
    }

    fn run(
        &self,
        key: &str,
        mut command: Command,
        encoding: Encoding,
    ) -> (Result<Reply, Failure>, Option<Cleanup>) {
        let (Output { report, stdout, stderr }, cleanup) = match command.launch_capturing() {
            Ok(launched) => {
                if let Some(request) = lock(&self.in_flight).get_mut(key) {
                    let handle = request.handle.insert(launched.handle());
                    if request.is_cancelled {
                        handle.kill();
                    }
                }
                let (output, cleanup) = launched.finish();
                (output, Some(cleanup))
            }
            Err(refusal) => (refusal.into(), None),
        };
        let reply = Reply::Ran {
            exit_status: report.exit_status(),
            report: report.into(),
            stdout: encoding.encode(&stdout),
            stderr: encoding.encode(&stderr),
        };
        (Ok(reply), cleanup)
    }

    fn open_session(self: &Arc<Self>, id: Value, open: OpenSession) -> Result<Value, Failure> {
        let mut sandbox = self.sandbox(id, open.cwd, open.policy, open.approve)?;
        sandbox.hold_output_within(MAX_OUTPUT).explain(open.explain);
        lock(&self.sessions).retain(|_, (session, _)| !session.has_ended());
        let slot = self.server.capacity.take_session()?;
        let session = sandbox.session(open.expiry.map_or(DEFAULT_EXPIRY, |expiry| expiry.0))?;
        let mut sessions = lock(&self.sessions);
        let number = self.new_number();
        if sessions.len() >= MAX_SESSIONS {
            return Err(Failure::new(
                BUSY,
                format!("a client can have {MAX_SESSIONS} sessions; close one"),
            ));
        }
        sessions.insert(number, (session.into(), slot));
        Ok(json!({ "session": number }))
    }

    /// The server writes a stage itself, so a request cannot put one just anywhere.
    fn place_for_stage(&self, dir: &Path) -> Result<PathBuf, Failure> {
        let ceiling = self.server.ceiling.resolve()?;
        let real = Resolver::default()
            .resolve(&ceiling.cwd.join(dir))
            .map_err(|error| invalid(&error.to_string()))?
            .path;
        let temporary = std::env::temp_dir().canonicalize().unwrap_or("/tmp".into());
        let is_granted =
            !matches!(ceiling.files.access(&real), None | Some(Access::Scratch | Access::Empty));
        if ceiling.files.is_writable(&real)
            || !is_granted && real.parent().is_some_and(|it| it.starts_with(&temporary))
        {
            return Ok(real);
        }
        let cause = format!(
            "the stage {} is neither writable under the ceiling nor in {}",
            quoted(&real),
            quoted(temporary)
        );
        Err(ErrorKind::Ceiling.because(cause).into())
    }

    /// Opens a stage, unless it is of a tree that the ceiling cannot write, as another tier's is.
    fn stage(&self, changes: &Changes) -> Result<Stage, Failure> {
        let mut stage = Stage::open(self.place_for_stage(&changes.stage)?)?;
        let ceiling = self.server.ceiling.resolve()?;
        let is_in_reach = |path: &Path| {
            path.ancestors().any(|it| ceiling.files.is_writable(it))
                || ceiling.commits() && ceiling.git.dir_of(path).is_some()
        };
        if !stage.changed_paths()?.iter().all(|path| is_in_reach(path.as_ref())) {
            let cause = "the stage changes a tree that is not writable under the ceiling";
            return Err(ErrorKind::Ceiling.because(cause).into());
        }
        stage.hold_under(ceiling);
        Ok(stage)
    }

    fn diff(&self, changes: &Changes) -> Result<Value, Failure> {
        let mut changes = self.stage(changes)?.diff()?;
        let ceiling = self.server.ceiling.resolve()?;
        for change in &mut changes {
            // A diff quotes the real file.
            if !ceiling.files.is_readable(change.path.as_ref()) {
                change.diff = None;
            }
        }
        Ok(json!({ "changes": changes }))
    }

    fn apply(&self, changes: &Changes) -> Result<Value, Failure> {
        Ok(json!(self.stage(changes)?.apply(&changes.paths)?))
    }

    fn discard(&self, changes: &Changes) -> Result<Value, Failure> {
        self.stage(changes)?.discard()?;
        Ok(json!({}))
    }
}

type Window = Arc<Mutex<Receiver<()>>>;

/// Sends output to the client as it comes.
struct Stream {
    connection: Arc<Connection>,
    id: Value,
    name: &'static str,
    encoding: Encoding,
    window: Option<Window>,
    /// The start of a character whose end has not come yet.
    held: Vec<u8>,
}

impl Stream {
    fn send(&mut self, length: usize) -> io::Result<()> {
        if length == 0 {
            return Ok(());
        }
        let params = json!({ "id": self.id, "stream": self.name, "data": self.encoding.encode(&self.held[..length]) });
        self.held.drain(..length);
        if let Some(window) = &self.window {
            let _ = lock(window).recv();
        }
        self.connection.send(&json!({ "jsonrpc": "2.0", "method": "output", "params": params }))
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.held.extend(bytes);
        let unfinished = match self.held.utf8_chunks().last() {
            Some(chunk) if self.encoding == Encoding::Text => chunk.invalid().len(),
            _ => 0,
        };
        self.send(self.held.len() - unfinished)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send(self.held.len())
    }
}
