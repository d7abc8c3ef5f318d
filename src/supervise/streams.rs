//! Connecting a command's standard streams.

use super::handover::{self, Handover, Slot, has_own_null};
use super::input::{Feed, InputKind, InputRelay};
use super::output::{Budget, Capture, Route, Sink};
use super::output_file::{SavedMetadata, SizeLimited};
use crate::scrub::Scrubber;
use rustix::fs::{FileType, OFlags, Stat};
use rustix::net::{AddressFamily, SocketType};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use stockade_jail::{PINNED_DESCRIPTOR, Stream};
use stockade_policy::profile::Limit;
use stockade_policy::{Access, Policy};

const MAX_OTHERS: usize = 64;

/// What to connect one of a command's standard streams to.
pub struct Stdio(pub(crate) Source);

impl std::fmt::Debug for Stdio {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stdio").finish_non_exhaustive()
    }
}

pub(crate) enum Source {
    Inherit,
    Null,
    Piped,
    Descriptor(OwnedFd),
    Bytes(Vec<u8>),
    Capture,
    Writer(Box<dyn Write + Send>),
}

impl Stdio {
    /// The caller's own. A terminal is replaced by a private one that is relayed to it.
    pub fn inherit() -> Self {
        Self(Source::Inherit)
    }

    /// `/dev/null`.
    pub fn null() -> Self {
        Self(Source::Null)
    }

    /// A pipe, whose other end is in the [`Child`](crate::Child).
    pub fn piped() -> Self {
        Self(Source::Piped)
    }

    /// For standard input: these bytes, and then the end of the file.
    pub fn bytes(input: impl Into<Vec<u8>>) -> Self {
        Self(Source::Bytes(input.into()))
    }

    /// For output: give it to `writer` as it comes, on a thread of its own.
    pub fn writer(writer: impl Write + Send + 'static) -> Self {
        Self(Source::Writer(Box::new(writer)))
    }
}

impl<T: Into<OwnedFd>> From<T> for Stdio {
    fn from(file: T) -> Self {
        Self(Source::Descriptor(file.into()))
    }
}

/// Why a descriptor beyond the standard three is passed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Asked,
    /// An argument names it. It is left out if it cannot be passed, or is a file that is hidden.
    Named,
    /// It is one end of make's jobserver, and the other is passed too.
    Jobserver,
}

/// All that a command is to be connected to.
pub struct Streams {
    pub standard: [Stdio; 3],
    pub others: Vec<(i32, OwnedFd, Intent)>,
}

/// The command's side of its [`Streams`].
pub struct Ends {
    pub standard: [Stream; 3],
    pub others: Vec<(i32, Stream)>,
}

/// The caller's ends of the streams that are [`Stdio::piped`].
#[derive(Debug, Default)]
pub struct Pipes {
    pub input: Option<PipeWriter>,
    pub outputs: [Option<PipeReader>; 2],
}

/// The supervisor's side of a command's streams.
#[derive(Default)]
pub struct StdioSetup {
    pub pipes: Pipes,
    pub feed: Option<Feed>,
    pub inputs: Vec<InputRelay>,
    pub captures: [Option<Capture>; 2],
    /// The output that is to be relayed.
    pub routes: Vec<Route>,
    pub budget: Arc<Budget>,
    /// The caller's terminal, as each stream that is on it has it open.
    pub terminal: [Option<OwnedFd>; 3],
    /// The device and inode of each host file that is handed over but may not be changed.
    pub guarded: Vec<(u64, u64)>,
    pub saved: Vec<SavedMetadata>,
    /// Some stream is a descriptor of the caller's, for which a sandbox may need a rule.
    pub has_files: bool,
}

struct Builder<'a> {
    stdio: StdioSetup,
    /// How standard input is connected. The other two differ only in `is_input`.
    slot: Slot<'a>,
    is_scrubbed: bool,
    /// The identity of each of the caller's files that output is relayed to, and the command's end
    /// for it. With 2>&1, one relay keeps the two streams in order.
    relayed: Vec<((u64, u64), OwnedFd)>,
}

impl StdioSetup {
    /// Connects `stdio`, and returns the command's side too.
    pub fn new(
        Streams { standard: [input, output, errors], others }: Streams,
        policy: &Policy,
        scrubber: Option<&Scrubber>,
        is_for_session: bool,
    ) -> io::Result<(Self, Ends)> {
        let limit = policy.limit(Limit::Output);
        let filters_output = limit.is_some() || scrubber.is_some();
        let mut builder = Builder {
            stdio: Self { budget: Budget::new(limit), ..Self::default() },
            slot: Slot { policy, is_input: true, is_for_session, filters_output },
            is_scrubbed: scrubber.is_some(),
            relayed: Vec::new(),
        };
        let standard =
            [builder.connect(0, input)?, builder.connect(1, output)?, builder.connect(2, errors)?];
        let mut streams = Ends { standard, others: Vec::new() };
        if others.len() > MAX_OTHERS {
            return Err(io::Error::other(format!(
                "more than {MAX_OTHERS} other descriptors are passed"
            )));
        }
        for (number, file, intent) in others {
            match builder.connect_other(number, file, intent) {
                Ok(stream) => streams.others.push((number, stream)),
                Err(_) if intent != Intent::Asked => {}
                Err(error) => {
                    return Err(io::Error::other(format!("descriptor {number}: {error}")));
                }
            }
        }
        let mut stdio = builder.stdio;
        if let Some(scrubber) = scrubber {
            let scrubbed = |route: Route| {
                Route::new(route.source, Sink::Writer(Box::new(scrubber.writer(route.sink))))
            };
            stdio.routes = stdio.routes.into_iter().map(scrubbed).collect();
        }
        Ok((stdio, streams))
    }
}

impl Builder<'_> {
    fn connect(&mut self, number: usize, Stdio(source): Stdio) -> io::Result<Stream> {
        let file = match source {
            Source::Inherit => crate::sys::duplicate_inherited(number as i32)?,
            Source::Null if has_own_null(self.slot.policy) => return Ok(Stream::Null),
            Source::Null => File::options().read(true).write(true).open("/dev/null")?.into(),
            Source::Descriptor(file) => file,
            source if number == 0 => return self.pipe_input(source),
            source => return self.pipe_output(number - 1, source),
        };
        self.hand_over(number, file, number == 0)
    }

    fn connect_other(&mut self, number: i32, file: OwnedFd, intent: Intent) -> io::Result<Stream> {
        let problem = match number {
            _ if !cfg!(target_os = "linux") => {
                Some("only the standard streams can be passed on macOS")
            }
            ..3 => Some("it is a standard stream"),
            PINNED_DESCRIPTOR => Some("that number is kept for a pinned script"),
            _ if rustix::termios::isatty(&file) => Some("a terminal can only be a standard stream"),
            _ if intent == Intent::Named && self.is_hidden(&file) => Some("it is hidden"),
            _ => None,
        };
        if let Some(problem) = problem {
            return Err(io::Error::other(problem));
        }
        if intent == Intent::Jobserver {
            // Other processes take tokens from it at the same time, so it cannot be relayed. A pipe
            // has no name by which its mode could matter.
            let is_named = path_of(&file).is_some();
            self.stdio.guarded.extend(is_named.then_some(identity_of(&rustix::fs::fstat(&file)?)));
            self.stdio.has_files = true;
            return Ok(Stream::Descriptor(file));
        }
        let is_input = !rustix::fs::fcntl_getfl(&file)?.contains(OFlags::WRONLY);
        self.hand_over(number as usize, file, is_input)
    }

    fn is_hidden(&self, file: &OwnedFd) -> bool {
        let access = path_of(file).and_then(|path| self.slot.policy.files.access(&path));
        matches!(access, Some(Access::Deny | Access::Mask))
    }

    fn hand_over(&mut self, number: usize, file: OwnedFd, is_input: bool) -> io::Result<Stream> {
        let stat = rustix::fs::fstat(&file)?;
        match handover::decide(&file, &stat, Slot { is_input, ..self.slot })? {
            Handover::Null => return Ok(Stream::Null),
            Handover::Terminal
                if self.is_main_terminal(&stat) && (is_input || !self.is_scrubbed) =>
            {
                self.stdio.terminal[number] = Some(file);
                return Ok(Stream::Terminal);
            }
            Handover::RelayInput(kind) => return self.relay_input(file, &stat, kind),
            Handover::Terminal | Handover::RelayOutput => return self.relay_output(file, &stat),
            _ if !is_input && self.slot.filters_output => return self.relay_output(file, &stat),
            Handover::Guarded => self.stdio.guarded.push(identity_of(&stat)),
            Handover::WritableFile => {
                self.stdio.saved.push(SavedMetadata::of(file.try_clone()?.into())?);
            }
            Handover::Direct => {}
        }
        self.stdio.has_files = true;
        Ok(Stream::Descriptor(file))
    }

    /// The sandbox has one terminal, which stands for the first that a stream is on.
    fn is_main_terminal(&self, stat: &Stat) -> bool {
        let mut known = self.stdio.terminal.iter().flatten();
        known.all(|other| rustix::fs::fstat(other).is_ok_and(|it| it.st_rdev == stat.st_rdev))
    }

    fn relay_input(&mut self, source: OwnedFd, stat: &Stat, kind: InputKind) -> io::Result<Stream> {
        let (theirs, ours) = match kind {
            InputKind::File | InputKind::Pipe => {
                let (reader, writer) = io::pipe()?;
                (reader.into(), writer.into())
            }
            InputKind::Stream => socket_pair(SocketType::STREAM)?,
            // A unix datagram socket could be sent to any address.
            InputKind::Datagrams => socket_pair(SocketType::SEQPACKET)?,
        };
        if matches!(kind, InputKind::Stream | InputKind::Datagrams) {
            self.stdio.routes.push(Route::new(ours.try_clone()?, Sink::Peer(source.try_clone()?)));
            self.relayed.push((identity_of(stat), theirs.try_clone()?));
        }
        self.stdio.inputs.push(InputRelay::new(source, kind, ours, theirs.try_clone()?)?);
        Ok(Stream::Descriptor(theirs))
    }

    fn relay_output(&mut self, file: OwnedFd, stat: &Stat) -> io::Result<Stream> {
        if let Some((_, end)) = self.relayed.iter().find(|(known, _)| *known == identity_of(stat)) {
            return Ok(Stream::Descriptor(end.try_clone()?));
        }
        let kind = FileType::from_raw_mode(stat.st_mode);
        let sink = match (kind, self.slot.policy.limit(Limit::FileSize)) {
            (FileType::RegularFile, Some(limit)) => {
                Sink::Writer(Box::new(SizeLimited { file: file.into(), limit }))
            }
            (FileType::Fifo, _) => Sink::Pipe(file),
            _ if rustix::termios::isatty(&file) => {
                Sink::terminal(file, false, self.slot.policy, Default::default())
            }
            _ => Sink::Descriptor(file),
        };
        let (reader, writer) = io::pipe()?;
        let outlives_command = self.slot.is_for_session && !self.slot.filters_output;
        self.stdio.routes.push(Route { outlives_command, ..Route::new(reader, sink) });
        self.relayed.push((identity_of(stat), writer.try_clone()?.into()));
        Ok(Stream::Descriptor(writer.into()))
    }

    fn pipe_input(&mut self, source: Source) -> io::Result<Stream> {
        let (reader, writer) = io::pipe()?;
        match source {
            Source::Piped => self.stdio.pipes.input = Some(writer),
            Source::Bytes(bytes) if bytes.is_empty() => {}
            Source::Bytes(bytes) => self.stdio.feed = Some(Feed::new(writer.into(), bytes)?),
            _ => return Err(io::Error::other("a writer cannot be standard input")),
        }
        Ok(Stream::Descriptor(reader.into()))
    }

    fn pipe_output(&mut self, index: usize, source: Source) -> io::Result<Stream> {
        let (reader, writer) = io::pipe()?;
        let stdio = &mut self.stdio;
        match source {
            Source::Piped if self.slot.filters_output => {
                let (callers, ours) = io::pipe()?;
                stdio.pipes.outputs[index] = Some(callers);
                stdio.routes.push(Route::new(reader, Sink::Descriptor(ours.into())));
            }
            Source::Piped => stdio.pipes.outputs[index] = Some(reader),
            Source::Capture => stdio.captures[index] = Some(Capture::new(reader.into())?),
            Source::Writer(sink) => stdio.routes.push(Route::new(reader, Sink::Writer(sink))),
            _ => return Err(io::Error::other("bytes can only be standard input")),
        }
        Ok(Stream::Descriptor(writer.into()))
    }
}

fn path_of(file: &OwnedFd) -> Option<std::path::PathBuf> {
    std::fs::read_link(stockade_jail::sys::path_of(file)).ok().filter(|path| path.is_absolute())
}

fn socket_pair(kind: SocketType) -> io::Result<(OwnedFd, OwnedFd)> {
    #[cfg(target_os = "linux")]
    let flags = rustix::net::SocketFlags::CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = rustix::net::SocketFlags::empty();
    Ok(rustix::net::socketpair(AddressFamily::UNIX, kind, flags, None)?)
}

#[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
fn identity_of(stat: &Stat) -> (u64, u64) {
    (stat.st_dev as u64, stat.st_ino as u64)
}
