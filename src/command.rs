//! [`Command`] and [`Child`], shaped like those of `std::process`.

use crate::launch::{self, CommandHandle, Invocation, Launched};
use crate::options::Options;
use crate::platform::Prefork;
use crate::report::{Output, Report};
use crate::supervise::{Instance, Intent, Source, Stdio, Streams};
use std::ffi::OsStr;
use std::fmt;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::Digest;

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
#[must_use = "a command does nothing until it is run"]
pub struct Command {
    invocation: Invocation,
    stdio: [Option<Stdio>; 3],
    others: Vec<(i32, OwnedFd, Intent)>,
    prefork: Option<Prefork>,
}

/// It leaves out the variables, which may be secrets.
impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Invocation { argv, cwd, .. } = &self.invocation;
        f.debug_struct("Command").field("argv", argv).field("cwd", cwd).finish_non_exhaustive()
    }
}

impl Command {
    /// A command under the default policy. For another, see [`Sandbox::command`](crate::Sandbox::command).
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self::under(Options::default(), None, program.as_ref())
    }

    pub(crate) fn under(options: Options, session: Option<Instance>, program: &OsStr) -> Self {
        let argv = vec![program.into()];
        let invocation = Invocation { options, session, argv, ..Invocation::default() };
        Self { invocation, stdio: Default::default(), others: Vec::new(), prefork: None }
    }

    /// Gives the next run a sandbox that has been begun already.
    pub(crate) fn prefork(&mut self, prefork: Prefork) -> &mut Self {
        self.prefork = Some(prefork);
        self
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

    /// Gives the command `fd` as its descriptor `number`, for the next run only. It is checked, and
    /// relayed if need be, as a standard stream is.
    pub fn keep_fd(&mut self, number: i32, fd: impl Into<OwnedFd>) -> &mut Self {
        self.others.retain(|(known, ..)| *known != number);
        self.pass(number, fd.into(), Intent::Asked)
    }

    pub(crate) fn pass(&mut self, number: i32, fd: OwnedFd, intent: Intent) -> &mut Self {
        if self.others.iter().all(|(known, ..)| *known != number) {
            self.others.push((number, fd, intent));
        }
        self
    }

    /// One that is above those of all the descriptors that are passed.
    pub(crate) fn unused_number(&self) -> i32 {
        self.others.iter().map(|(number, ..)| number + 1).max().unwrap_or(3)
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
        let standard = defaults.map(|default| chosen.next().flatten().unwrap_or(Stdio(default)));
        let streams = Streams { standard, others: std::mem::take(&mut self.others) };
        launch::launch(&self.invocation, streams, self.prefork.take())
    }

    /// Starts the command as [`Command::status`] would.
    pub(crate) fn launch_inheriting(&mut self) -> std::result::Result<Launched, Box<Report>> {
        self.launch([Source::Inherit, Source::Inherit, Source::Inherit])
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
        self.launch_inheriting().map_or_else(Output::from, Launched::wait).report
    }

    /// Runs the command to its end, by default with no input, and keeps its output.
    pub fn output(&mut self) -> Output {
        self.launch_capturing().map_or_else(Output::from, Launched::wait)
    }

    /// Starts the command, by default with the caller's streams. A thread holds its limits.
    ///
    /// If the policy does not let the program run, [`Error::denials`](crate::Error::denials) says by
    /// which rule.
    pub fn spawn(&mut self) -> Result<Child> {
        const NO_THREAD: &str = "cannot start a thread";
        let (ended, is_running) = io::pipe().or_refuse(ErrorKind::Setup, NO_THREAD)?;
        let mut launched = self.launch_inheriting().map_err(|refusal| {
            refusal.error.expect("a refusal has an error").with_denials(refusal.denials)
        })?;
        let handle = launched.handle();
        let pipes = std::mem::take(&mut launched.pipes);
        let report = Arc::new(OnceLock::new());
        let theirs = report.clone();
        let supervise = move || {
            let _ = theirs.set(launched.wait().report);
            drop(is_running);
        };
        let thread = std::thread::Builder::new()
            .spawn(supervise)
            .inspect_err(|_| handle.kill())
            .or_refuse(ErrorKind::Setup, NO_THREAD)?;
        let [stdout, stderr] = pipes.outputs;
        Ok(Child { stdin: pipes.input, stdout, stderr, handle, ended, report, thread })
    }
}

/// A running command. Dropping this does not end it; the caller's exit does.
///
/// Its descriptor is a pipe that becomes readable once the run has ended, so it can be given to `poll` or to an
/// event loop. `examples/tokio.rs` waits for several in one thread. Read piped output meanwhile: a
/// command whose pipe is full waits.
///
/// ```
/// use std::io::Write;
/// use stockade::{Command, Stdio};
///
/// let mut child = Command::new("rev").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
/// assert!(child.try_wait().is_none());
/// child.stdin.as_mut().unwrap().write_all(b"walls\n")?;
/// assert_eq!(child.wait_with_output()?.stdout, b"sllaw\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "the report comes only from waiting"]
pub struct Child {
    /// The command's input, if that is [`Stdio::piped`].
    pub stdin: Option<PipeWriter>,
    /// The same for its output.
    pub stdout: Option<PipeReader>,
    /// The same for its errors.
    pub stderr: Option<PipeReader>,
    handle: CommandHandle,
    /// Reads as closed once there is a report.
    ended: PipeReader,
    report: Arc<OnceLock<Report>>,
    thread: JoinHandle<()>,
}

impl fmt::Debug for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child").field("is_finished", &self.is_finished()).finish_non_exhaustive()
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ended.as_fd()
    }
}

impl Child {
    /// Sends the signal with this number to the command.
    pub fn signal(&self, signal: i32) {
        self.handle.signal(signal);
    }

    /// Kills the command and all that it started.
    pub fn kill(&self) {
        self.handle.kill();
    }

    /// Whether [`Child::wait`] would return at once.
    pub fn is_finished(&self) -> bool {
        self.try_wait().is_some() || self.thread.is_finished()
    }

    /// The report, if the run has ended.
    pub fn try_wait(&self) -> Option<&Report> {
        self.report.get()
    }

    /// Closes the command's input, and waits for it to end.
    pub fn wait(self) -> Report {
        drop(self.stdin);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.report.wait().clone()
    }

    /// Like [`Child::wait`], and reads the streams that are piped to their ends.
    pub fn wait_with_output(mut self) -> std::io::Result<Output> {
        let read = |pipe: Option<PipeReader>| {
            let mut bytes = Vec::new();
            if let Some(mut pipe) = pipe {
                pipe.read_to_end(&mut bytes)?;
            }
            io::Result::Ok(bytes)
        };
        self.stdin = None;
        let errors = self.stderr.take();
        let errors = std::thread::Builder::new().spawn(move || read(errors))?;
        let stdout = read(self.stdout.take())?;
        let stderr = errors.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(Output { report: self.wait(), stdout, stderr })
    }
}
