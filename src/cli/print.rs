//! Printing for people. All of it goes through [`printable`], and colour only to a terminal.

use crate::supervise::IS_ASKING;
use clap::builder::styling::{AnsiColor, Style};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, OutputModes, QueueSelector};
use std::fmt::Display;
use std::io::{IsTerminal, Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use stockade_policy::text::printable;

pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub const FAINT: Style = Style::new().dimmed();

fn paint_for(stream: &impl IsTerminal, style: Style, text: impl Display) -> String {
    let is_plain = std::env::var("NO_COLOR").is_ok_and(|value| !value.is_empty())
        || std::env::var("TERM").is_ok_and(|value| value == "dumb");
    let style = if stream.is_terminal() && !is_plain { style } else { Style::new() };
    format!("{style}{}{style:#}", printable(&text.to_string()))
}

/// `text` made safe for standard output, and coloured if that is a terminal.
pub fn paint(style: Style, text: impl Display) -> String {
    paint_for(&std::io::stdout(), style, text)
}

pub fn plain(text: impl Display) -> String {
    printable(&text.to_string())
}

/// Writes a line of safe text to standard output. A reader that has gone is no error.
pub fn line(text: impl Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub fn json(value: &impl serde::Serialize) {
    line(stockade_policy::text::json(value));
}

/// Tells a person something, on standard error.
pub fn tell(style: Style, message: impl Display) {
    let mut errors = std::io::stderr();
    // During a run the terminal may be raw, and then a newline does not return the cursor.
    let is_raw =
        termios::tcgetattr(&errors).is_ok_and(|it| !it.output_modes.contains(OutputModes::OPOST));
    let text = format!(
        "{} {}{}\n",
        paint_for(&errors, style, "stockade:"),
        plain(message),
        if is_raw { "\r" } else { "" }
    );
    let _ = errors.write_all(text.as_bytes());
}

/// Asks on the terminal. No terminal, or silence for `timeout`, means no.
pub fn confirm(question: impl Display, timeout: Option<Duration>) -> bool {
    let ask = || {
        let mut terminal = std::fs::File::options().read(true).write(true).open("/dev/tty")?;
        // What was typed before the question is not an answer to it.
        termios::tcflush(&terminal, QueueSelector::IFlush)?;
        write!(
            terminal,
            "{} {} [y/N] ",
            paint_for(&terminal, DOUBTFUL, "stockade:"),
            plain(question)
        )?;
        let mut typed = [0; 256];
        let timeout = timeout.and_then(|it| Timespec::try_from(it).ok());
        let has_answer = poll(&mut [PollFd::new(&terminal, PollFlags::IN)], timeout.as_ref())? > 0;
        let length = if has_answer { terminal.read(&mut typed)? } else { 0 };
        if !typed[..length].ends_with(b"\n") {
            terminal.write_all(b"\r\n")?;
        }
        let answer = typed[..length].trim_ascii().to_ascii_lowercase();
        std::io::Result::Ok(matches!(&*answer, b"y" | b"yes"))
    };
    IS_ASKING.store(true, Relaxed);
    let answer = ask();
    IS_ASKING.store(false, Relaxed);
    answer.unwrap_or(false)
}
