//! A command's standard streams. Pipes and files are handed over as they are; stockade copies only
//! what it must count, capture, or carry to and from a private terminal.

use super::output::{Budget, Capture, Sink};
use crate::plan::Stream;
use crate::policy::{Access, Policy};
use crate::profile::Limit;
use crate::scrub::Scrubber;
use rustix::fs::{FileType, OFlags};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

/// What to connect one of a command's standard streams to.
pub struct Stdio(pub(crate) Source);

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

/// The caller's ends of the streams that are [`Stdio::piped`].
#[derive(Debug, Default)]
pub struct Pipes {
    pub input: Option<PipeWriter>,
    pub outputs: [Option<PipeReader>; 2],
}

/// Bytes that are waiting for room in a descriptor that does not block.
pub struct Feed {
    pub to: OwnedFd,
    pub pending: io::Cursor<Vec<u8>>,
}

impl Feed {
    pub fn new(to: OwnedFd, bytes: Vec<u8>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&to, true)?;
        Ok(Self { to, pending: io::Cursor::new(bytes) })
    }

    pub fn is_empty(&self) -> bool {
        self.pending.position() as usize >= self.pending.get_ref().len()
    }

    pub fn write_some(&mut self) {
        let rest = &self.pending.get_ref()[self.pending.position() as usize..];
        let written = match rustix::io::write(&self.to, rest) {
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => 0,
            // Nobody is reading any more.
            result => result.unwrap_or(rest.len()),
        };
        self.pending.set_position(self.pending.position() + written as u64);
    }
}

/// The supervisor's side of a command's streams.
#[derive(Default)]
pub struct Wiring {
    pub pipes: Pipes,
    pub feed: Option<Feed>,
    pub captures: [Option<Capture>; 2],
    pub relays: Vec<(OwnedFd, Sink)>,
    pub budget: Arc<Budget>,
    /// The caller's terminal, as each stream that is on it has it open.
    pub terminal: [Option<OwnedFd>; 3],
    /// The device and inode of each host file that is handed over but may not be changed.
    pub guarded: Vec<(u64, u64)>,
    /// Some stream is a descriptor of the caller's, for which a sandbox may need a rule.
    pub has_files: bool,
    /// The sandbox was built before its streams were known.
    is_for_session: bool,
}

impl Wiring {
    /// Connects `stdio`, and returns the command's side too.
    pub fn new(
        stdio: [Stdio; 3],
        policy: &Policy,
        scrubber: Option<&Scrubber>,
        is_for_session: bool,
    ) -> io::Result<(Self, [Stream; 3])> {
        let limit = policy.limit(Limit::Output);
        let mut wiring = Self { budget: Budget::new(limit), is_for_session, ..Self::default() };
        let (mut relayed, is_relayed) = (None, limit.is_some() || scrubber.is_some());
        let mut connect = |number: usize, Stdio(source)| -> io::Result<Stream> {
            let file = match source {
                Source::Inherit => crate::sys::duplicate_inherited(number as i32)?,
                Source::Null if has_own_null(policy) => return Ok(Stream::Null),
                Source::Null => File::options().read(true).write(true).open("/dev/null")?.into(),
                Source::Descriptor(file) => file,
                source if number == 0 => return wiring.pipe_input(source),
                source => return wiring.pipe_output(number - 1, source, is_relayed),
            };
            let is_scrubbed = number > 0 && scrubber.is_some();
            let stream = if is_scrubbed {
                Stream::Descriptor(file)
            } else {
                wiring.hand_over(number, file, policy)?
            };
            let Stream::Descriptor(file) = stream else { return Ok(stream) };
            if number == 0 || !is_relayed {
                return Ok(Stream::Descriptor(file));
            }
            // With 2>&1, one pipe keeps the two streams in order.
            let identity = identity_of(&rustix::fs::fstat(&file)?);
            if let Some((_, pipe)) = relayed.take().filter(|(known, _)| *known == identity) {
                return Ok(Stream::Descriptor(pipe));
            }
            let (reader, writer) = io::pipe()?;
            wiring.relays.push((reader.into(), Sink::Descriptor(file)));
            relayed = Some((identity, writer.try_clone()?.into()));
            Ok(Stream::Descriptor(writer.into()))
        };
        let [input, output, errors] = stdio;
        let streams = [connect(0, input)?, connect(1, output)?, connect(2, errors)?];
        if let Some(scrubber) = scrubber {
            let scrubbed = |(source, sink)| match sink {
                Sink::Descriptor(fd) | Sink::Terminal { fd, .. } => {
                    (source, Sink::Writer(Box::new(scrubber.writer(File::from(fd)))))
                }
                Sink::Writer(writer) => (source, Sink::Writer(Box::new(scrubber.writer(writer)))),
            };
            wiring.relays = wiring.relays.into_iter().map(scrubbed).collect();
        }
        Ok((wiring, streams))
    }

    fn hand_over(&mut self, number: usize, file: OwnedFd, policy: &Policy) -> io::Result<Stream> {
        let stat = rustix::fs::fstat(&file)?;
        let is_same =
            |other: &OwnedFd| rustix::fs::fstat(other).is_ok_and(|it| it.st_rdev == stat.st_rdev);
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                return Err(io::Error::other(
                    "one is a directory, which would lead out of the sandbox",
                ));
            }
            FileType::CharacterDevice
                if rustix::termios::isatty(&file)
                    && self.terminal.iter().flatten().all(is_same) =>
            {
                self.terminal[number] = Some(file);
                return Ok(Stream::Terminal);
            }
            FileType::CharacterDevice
                if has_own_null(policy)
                    && rustix::fs::stat("/dev/null")?.st_rdev == stat.st_rdev =>
            {
                return Ok(Stream::Null);
            }
            FileType::Fifo | FileType::Socket => {}
            FileType::RegularFile if stat.st_nlink == 0 => {}
            FileType::RegularFile
                if rustix::fs::fcntl_getfl(&file)?.intersects(OFlags::WRONLY | OFlags::RDWR) => {}
            kind => {
                let path =
                    std::fs::read_link(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()));
                let (is_file, path) = (kind == FileType::RegularFile, path.unwrap_or_default());
                let is_granted = is_file && policy.files.is_writable(&path) && !policy.is_staged;
                // /dev/stdin leads past the sandbox's mounts, to where only Landlock holds.
                let is_exposed = || {
                    !landlock_holds_files()
                        || policy.files.writable_roots().any(|root| path.starts_with(root))
                };
                if is_file && !is_granted && (self.is_for_session || is_exposed()) {
                    let (reader, mut writer) = io::pipe()?;
                    std::thread::Builder::new()
                        .spawn(move || io::copy(&mut File::from(file), &mut writer))?;
                    return Ok(Stream::Descriptor(reader.into()));
                }
                self.guarded.extend((!is_granted).then(|| identity_of(&stat)));
            }
        }
        self.has_files = true;
        Ok(Stream::Descriptor(file))
    }

    fn pipe_input(&mut self, source: Source) -> io::Result<Stream> {
        let (reader, writer) = io::pipe()?;
        match source {
            Source::Piped => self.pipes.input = Some(writer),
            Source::Bytes(bytes) if bytes.is_empty() => {}
            Source::Bytes(bytes) => self.feed = Some(Feed::new(writer.into(), bytes)?),
            _ => return Err(io::Error::other("a writer cannot be standard input")),
        }
        Ok(Stream::Descriptor(reader.into()))
    }

    fn pipe_output(
        &mut self,
        index: usize,
        source: Source,
        is_counted: bool,
    ) -> io::Result<Stream> {
        let (reader, writer) = super::spares::pipe()?;
        match source {
            Source::Piped if is_counted => {
                let (callers, ours) = io::pipe()?;
                self.pipes.outputs[index] = Some(callers);
                self.relays.push((reader.into(), Sink::Descriptor(ours.into())));
            }
            Source::Piped => self.pipes.outputs[index] = Some(reader),
            Source::Capture => self.captures[index] = Some(Capture::new(reader.into())?),
            Source::Writer(sink) => self.relays.push((reader.into(), Sink::Writer(sink))),
            _ => return Err(io::Error::other("bytes can only be standard input")),
        }
        Ok(Stream::Descriptor(writer.into()))
    }
}

fn has_own_null(policy: &Policy) -> bool {
    policy.files.rules.get(Path::new("/dev/null")).is_some_and(|rule| rule.access == Access::Device)
}

fn landlock_holds_files() -> bool {
    #[cfg(target_os = "linux")]
    return crate::linux::host().landlock >= crate::plan::linux::ABI_TRUNCATE;
    #[cfg(not(target_os = "linux"))]
    true
}

#[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
fn identity_of(stat: &rustix::fs::Stat) -> (u64, u64) {
    (stat.st_dev as u64, stat.st_ino as u64)
}
