//! [`Command`] and [`Child`], shaped like those of `std::process`.

use crate::error::{Context, ErrorKind, Result};
use crate::launch::{Invocation, Launched};
use crate::profile::Digest;
use crate::report::Report;
use crate::sandbox::Sandbox;
use crate::supervise::{Instance, Source, Stdio};
use crate::sys::wire::Reach;
use std::ffi::OsStr;
use std::io::{PipeReader, PipeWriter, Read};
use std::path::PathBuf;
use std::thread::JoinHandle;

/// A program to run behind the walls.
///
/// Running one always gives a [`Report`]; a refusal is a report too. Any number of threads may
/// run commands at once.
///
/// ```
/// let output = stockade::Command::new("cat").arg("/etc/shadow").output();
/// assert_eq!(output.report.exit_code, Some(1));
/// assert!(output.stdout.is_empty());
/// ```
pub struct Command {
    pub(crate) invocation: Invocation,
    stdio: [Option<Stdio>; 3],
}

/// A finished command's report and output.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Output {
    pub report: Report,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl From<Box<Report>> for Output {
    fn from(refusal: Box<Report>) -> Self {
        Self { report: *refusal, stdout: Vec::new(), stderr: Vec::new() }
    }
}

impl Command {
    /// A command under the default policy. For another, see [`Sandbox::command`].
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Sandbox::new().command(program)
    }

    pub(crate) fn under(sandbox: Sandbox, program: &OsStr) -> Self {
        let invocation =
            Invocation { sandbox, argv: vec![program.into()], ..Invocation::default() };
        Self { invocation, stdio: Default::default() }
    }

    /// Adds an argument. It reaches the program as it is: there is no shell.
    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.invocation.argv.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Sets a variable. The environment is otherwise only what the policy passes.
    pub fn env(&mut self, name: impl Into<String>, value: impl Into<String>) -> &mut Self {
        self.invocation.env.insert(name.into(), value.into());
        self
    }

    /// The working directory. Outside a session it is also the workspace.
    pub fn current_dir(&mut self, dir: impl Into<PathBuf>) -> &mut Self {
        self.invocation.cwd = Some(dir.into());
        self
    }

    /// Refuses to run unless the program has this digest.
    pub fn sha256(&mut self, digest: Digest) -> &mut Self {
        self.invocation.sha256 = Some(digest);
        self
    }

    /// Standard input, for the next run only.
    pub fn stdin(&mut self, stdio: impl Into<Stdio>) -> &mut Self {
        self.stdio[0] = Some(stdio.into());
        self
    }

    /// Standard output, for the next run only.
    pub fn stdout(&mut self, stdio: impl Into<Stdio>) -> &mut Self {
        self.stdio[1] = Some(stdio.into());
        self
    }

    /// Standard error, for the next run only.
    pub fn stderr(&mut self, stdio: impl Into<Stdio>) -> &mut Self {
        self.stdio[2] = Some(stdio.into());
        self
    }

    /// Catches this process's signals from now on and passes them to the command, and stops when
    /// the command does. For a program whose only job is to run this one command.
    pub fn forward_signals(&mut self) -> &mut Self {
        self.invocation.forwards_signals = true;
        self
    }

    /// Adds a label to the command's audit records.
    pub fn label(&mut self, name: impl Into<String>, value: impl Into<String>) -> &mut Self {
        self.invocation.labels.insert(name.into(), value.into());
        self
    }

    /// Takes secrets out of the command's output, which is then passed on a line at a time.
    pub fn scrub_output(&mut self, scrub: bool) -> &mut Self {
        self.invocation.scrubs_output = scrub;
        self
    }

    fn launch(&mut self, defaults: [Source; 3]) -> std::result::Result<Launched, Box<Report>> {
        let mut chosen = self.stdio.iter_mut().map(Option::take);
        self.invocation
            .launch(defaults.map(|default| chosen.next().flatten().unwrap_or(Stdio(default))))
    }

    /// Starts the command as [`Command::output`] would.
    pub(crate) fn launch_capturing(&mut self) -> std::result::Result<Launched, Box<Report>> {
        for stdio in self.stdio[1..].iter_mut() {
            stdio.take_if(|stdio| matches!(stdio.0, Source::Piped));
        }
        self.launch([Source::Null, Source::Capture, Source::Capture])
    }

    /// Runs the command to its end, by default with the caller's streams.
    pub fn status(&mut self) -> Report {
        self.launch([Source::Inherit, Source::Inherit, Source::Inherit])
            .map_or_else(|refusal| *refusal, |it| it.wait().report)
    }

    /// Runs the command to its end, by default with no input, and keeps its output.
    pub fn output(&mut self) -> Output {
        self.launch_capturing().map_or_else(Output::from, Launched::wait)
    }

    /// Starts the command, by default with the caller's streams. A thread holds its limits.
    pub fn spawn(&mut self) -> Result<Child> {
        let launched = self.launch([Source::Inherit, Source::Inherit, Source::Inherit]);
        let mut launched =
            launched.map_err(|refusal| refusal.error.expect("a refusal has an error"))?;
        let (handle, pipes) = (launched.handle(), std::mem::take(&mut launched.pipes));
        let thread = std::thread::Builder::new().spawn(move || launched.wait());
        let thread = thread
            .inspect_err(|_| handle.kill())
            .or_refuse(ErrorKind::Setup, "cannot start a thread")?;
        let [stdout, stderr] = pipes.outputs;
        Ok(Child { stdin: pipes.input, stdout, stderr, handle, thread })
    }
}

/// A way to signal a running command from any thread.
#[derive(Clone)]
pub(crate) struct Handle {
    pub instance: Instance,
    pub id: u64,
    pub owns_sandbox: bool,
}

impl Handle {
    pub fn kill(&self) {
        match self.owns_sandbox {
            true => self.instance.enclosure.kill(),
            false => self.instance.enclosure.signal(self.id, libc::SIGKILL, Reach::Everything),
        }
    }
}

/// A running command. Dropping this does not end it; the caller's exit does.
pub struct Child {
    pub stdin: Option<PipeWriter>,
    pub stdout: Option<PipeReader>,
    pub stderr: Option<PipeReader>,
    handle: Handle,
    thread: JoinHandle<Output>,
}

impl Child {
    /// Sends the signal with this number to the command.
    pub fn signal(&self, signal: i32) {
        self.handle.instance.enclosure.signal(self.handle.id, signal, Reach::Command);
    }

    /// Kills the command and all that it started.
    pub fn kill(&self) {
        self.handle.kill();
    }

    /// Whether [`Child::wait`] would return at once.
    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    /// Closes the command's input, and waits for it to end.
    pub fn wait(self) -> Report {
        drop(self.stdin);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).report
    }

    /// Like [`Child::wait`], and reads the streams that are piped to their ends.
    pub fn wait_with_output(mut self) -> std::io::Result<Output> {
        let read = |pipe: Option<PipeReader>| {
            let mut bytes = Vec::new();
            pipe.map_or(Ok(0), |mut pipe| pipe.read_to_end(&mut bytes)).map(|_| bytes)
        };
        self.stdin = None;
        let (output, errors) = (self.stdout.take(), self.stderr.take());
        let errors = std::thread::Builder::new().spawn(move || read(errors))?;
        let (stdout, stderr) = (
            read(output)?,
            errors.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
        );
        Ok(Output { report: self.wait(), stdout, stderr })
    }
}
