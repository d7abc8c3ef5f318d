//! Reading TOML that people wrote, with errors that show the file, the line and the fix.

use crate::error::{Context, ErrorKind, Result};
use crate::text::{nearest, quoted};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use serde::de::DeserializeOwned;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

pub(crate) const MAX_BYTES: u64 = 1 << 20;

/// How long a FIFO is given to find a writer.
const WRITER_TIMEOUT: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// The text of a profile or suite.
pub fn read_text(path: &Path) -> Result<String> {
    let text = read_limited(path)
        .or_refuse(ErrorKind::Profile, format_args!("cannot read {}", quoted(path)))?;
    if text.len() as u64 > MAX_BYTES {
        return Err(ErrorKind::Profile.because(format!("{} is larger than 1 MiB", quoted(path))));
    }
    Ok(text)
}

fn read_limited(path: &Path) -> io::Result<String> {
    // Not blocking on open, so that a FIFO with no writer cannot hang the launch.
    let flags = OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file = File::from(rustix::fs::open(path, flags, 0.into())?);
    let is_pipe = file.metadata()?.file_type().is_fifo();
    if is_pipe {
        poll(&mut [PollFd::new(&file, PollFlags::IN)], Some(&WRITER_TIMEOUT))?;
    }
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    let mut text = String::new();
    file.take(MAX_BYTES + 1).read_to_string(&mut text)?;
    if is_pipe && text.is_empty() {
        return Err(io::Error::other(
            "it is a pipe that gave nothing: its writer is absent or failed, or it was read before",
        ));
    }
    Ok(text)
}

/// Parses `text`, which came from the file called `name`.
pub fn parse_toml<T: DeserializeOwned>(name: &str, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start.min(text.len()));
        let line = text.as_bytes()[..start].iter().filter(|&&byte| byte == b'\n').count();
        let written = text.lines().nth(line).unwrap_or("");
        let shown: String = written.trim().chars().take(120).collect();
        let mut cause = with_fix(error.message().trim());
        let is_lookalike =
            |c: &char| !c.is_ascii() && (c.is_whitespace() || "“”‘’\u{200b}".contains(*c));
        if let Some(c) = written.chars().find(is_lookalike) {
            cause += &format!(
                "; the line has U+{:04X}, where a plain space or quote may be meant",
                u32::from(c)
            );
        }
        ErrorKind::Profile.because(format!("{name}:{}: {cause}\n    {shown}", line + 1))
    })
}

/// Adds the likely fix to what serde says.
pub fn with_fix(message: &str) -> String {
    let mut quoted_words = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown ")
        && let Some(unknown) = quoted_words.next()
        && let Some(meant) = nearest(unknown, quoted_words.clone())
    {
        let what = if message.starts_with("unknown field") { "key" } else { "value" };
        let valid = quoted_words.collect::<Vec<_>>().join(", ");
        return format!("unknown {what} `{unknown}`; did you mean `{meant}`? (valid: {valid})");
    }
    message.replace("expected a sequence", "expected a list: put it in [ ]")
}
