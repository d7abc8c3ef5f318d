//! Printing for people. All of it goes through [`printable`], and colour only to a terminal.

use crate::text::printable;
use clap::builder::styling::{AnsiColor, Style};
use std::fmt::Display;
use std::io::{IsTerminal, Write};

pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub const FAINT: Style = Style::new().dimmed();

fn paint_for(stream: &impl IsTerminal, style: Style, text: impl Display) -> String {
    let is_set =
        |name, is_off: fn(&str) -> bool| std::env::var(name).is_ok_and(|value| is_off(&value));
    let is_plain =
        is_set("NO_COLOR", |value| !value.is_empty()) || is_set("TERM", |value| value == "dumb");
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
    line(crate::text::json(value));
}

/// Tells a person something, on standard error.
pub fn tell(style: Style, message: impl Display) {
    let mut errors = std::io::stderr();
    // During a run the terminal may be raw, and then a newline does not return the cursor.
    let is_raw = rustix::termios::tcgetattr(&errors)
        .is_ok_and(|it| !it.output_modes.contains(rustix::termios::OutputModes::OPOST));
    let text = format!(
        "{} {}{}\n",
        paint_for(&errors, style, "stockade:"),
        plain(message),
        if is_raw { "\r" } else { "" }
    );
    let _ = errors.write_all(text.as_bytes());
}
