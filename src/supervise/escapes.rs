//! Keeping a command's output to the screen. Some escape sequences make a terminal use the
//! clipboard, files or a printer, or type text of the command's choosing at the next prompt.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const ENQ: u8 = 0x05;
const BEL: u8 = 0x07;
const CAN: u8 = 0x18;
const SUB: u8 = 0x1a;
const ESC: u8 = 0x1b;
/// The first byte of each C1 control in UTF-8.
const C1_LEAD: u8 = 0xc2;
/// No sequence that is let through needs more than this to be recognised.
const LONGEST_HEAD: usize = 256;

/// The operating system commands that only draw: titles, colours, links, progress, the pointer
/// and prompt marks. Each is given up to its first argument.
const DRAWING_COMMANDS: [&str; 24] = [
    "0;", "1;", "2;", "4;", "8;", "9;4;", "10;", "11;", "12;", "13;", "14;", "17;", "19;", "22;",
    "66;", "104", "110", "111", "112", "113", "114", "117", "119", "133;",
];
/// The window operations that report a size, and that save and restore the title.
const HARMLESS_WINDOW_OPERATIONS: [&[u8]; 5] = [b"14", b"16", b"18", b"22", b"23"];
/// The alternate screens, the cursor, and reports of keys, the mouse, focus and pasting, each with
/// the letter that sets it as usual.
const SCREEN_MODES: [(&str, char); 11] = [
    ("47", 'l'),
    ("1047", 'l'),
    ("1049", 'l'),
    ("25", 'h'),
    ("1", 'l'),
    ("1000", 'l'),
    ("1002", 'l'),
    ("1003", 'l'),
    ("1004", 'l'),
    ("1006", 'l'),
    ("2004", 'l'),
];

enum Verdict {
    Undecided,
    Pass,
    Drop,
    /// Drop it, and the string that follows.
    DropString,
}

/// Filters one stream. What it lets through is unchanged.
#[derive(Default)]
pub struct EscapeFilter {
    /// The start of a sequence that cannot be judged yet.
    head: Vec<u8>,
    is_dropping_string: bool,
    modes: Arc<Modes>,
}

/// Which of [`SCREEN_MODES`] the command has left other than as a shell has them.
#[derive(Default)]
pub struct Modes([AtomicBool; SCREEN_MODES.len()]);

impl Modes {
    /// `sequence` is what has come after ESC.
    fn note(&self, sequence: &[u8]) {
        let [b'[', b'?', numbers @ .., action @ (b'h' | b'l')] = sequence else { return };
        for number in numbers.split(|&byte| byte == b';') {
            if let Some(at) = SCREEN_MODES.iter().position(|(it, _)| it.as_bytes() == number) {
                self.0[at].store(char::from(*action) != SCREEN_MODES[at].1, Relaxed);
            }
        }
    }

    /// What puts them back.
    pub fn undoing(&self) -> String {
        let changed =
            SCREEN_MODES.iter().zip(&self.0).filter(|(_, is_changed)| is_changed.load(Relaxed));
        changed.map(|((number, usual), _)| format!("\x1b[?{number}{usual}")).collect()
    }
}

impl EscapeFilter {
    pub fn noting(modes: Arc<Modes>) -> Self {
        Self { modes, ..Self::default() }
    }

    pub fn filter(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut kept = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            self.take(byte, &mut kept);
        }
        kept
    }

    fn take(&mut self, byte: u8, kept: &mut Vec<u8>) {
        if self.head == [C1_LEAD] {
            self.head.clear();
            if (0x80..0xa0).contains(&byte) {
                return;
            }
            // Alone it is no text, and what is dropped next must not join it to a later byte.
            if ![ESC, ENQ, C1_LEAD].contains(&byte) {
                kept.push(C1_LEAD);
            }
        }
        match byte {
            ENQ => {}
            // It ends whatever sequence the terminal is in, so nothing can hide in a string.
            ESC => {
                self.is_dropping_string = false;
                self.head = vec![ESC];
            }
            _ if self.is_dropping_string => {
                self.is_dropping_string = ![BEL, CAN, SUB].contains(&byte);
            }
            C1_LEAD if self.head.is_empty() => self.head.push(byte),
            _ if self.head.is_empty() => kept.push(byte),
            CAN | SUB => self.head.clear(),
            // A terminal acts on these in the middle of a sequence, and goes on with it.
            ..0x20 | 0x7f if !self.head.starts_with(b"\x1b]") => kept.push(byte),
            _ => {
                self.head.push(byte);
                match judge(&self.head[1..]) {
                    Verdict::Undecided if self.head.len() < LONGEST_HEAD => return,
                    Verdict::Pass => {
                        self.modes.note(&self.head[1..]);
                        kept.extend(&self.head);
                    }
                    Verdict::Undecided | Verdict::Drop => {}
                    Verdict::DropString => self.is_dropping_string = byte != BEL,
                }
                self.head.clear();
            }
        }
    }
}

/// `sequence` is what has come after ESC.
fn judge(sequence: &[u8]) -> Verdict {
    match sequence {
        [b'[' | b']' | b'P'] | [b'[' | b'P', .., 0x20..0x40] => Verdict::Undecided,
        [b']', command @ ..] => {
            let mut known = DRAWING_COMMANDS.iter().map(|it| it.as_bytes());
            match known.find(|it| it.starts_with(command)) {
                Some(whole) if whole == command => Verdict::Pass,
                Some(_) => Verdict::Undecided,
                None => Verdict::DropString,
            }
        }
        // Sixel images.
        [b'P', parameters @ .., b'q'] if is_numbers(parameters) => Verdict::Pass,
        [b'P' | b'X' | b'^' | b'_', ..] => Verdict::DropString,
        // Media copy, and whatever is not ASCII.
        [b'[', .., b'i'] | [.., 0x80..=0xff] => Verdict::Drop,
        [b'[', parameters @ .., b't'] => {
            let operation = parameters.split(|&byte| byte == b';').next().unwrap_or_default();
            let is_harmless = HARMLESS_WINDOW_OPERATIONS.contains(&operation);
            if is_harmless { Verdict::Pass } else { Verdict::Drop }
        }
        _ => Verdict::Pass,
    }
}

fn is_numbers(parameters: &[u8]) -> bool {
    parameters.iter().all(|byte| byte.is_ascii_digit() || *byte == b';')
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It must be the same however the stream is cut.
    fn filtered(bytes: &[u8]) -> Vec<u8> {
        let whole = EscapeFilter::default().filter(bytes);
        let mut filter = EscapeFilter::default();
        assert_eq!(Vec::from_iter(bytes.chunks(1).flat_map(|it| filter.filter(it))), whole);
        whole
    }

    #[test]
    fn only_the_modes_that_were_left_changed_are_put_back() {
        let mut filter = EscapeFilter::default();
        filter.filter(b"\x1b[?1049h\x1b[?25l\x1b[?1000;2004h\x1b[?2004l");
        assert_eq!(filter.modes.undoing(), "\x1b[?1049l\x1b[?25h\x1b[?1000l");
    }

    #[test]
    fn what_draws_is_unchanged() {
        for text in [
            "plain £é€ 日本\r\n\t\x07\x08",
            "\x1b[1;38:2::1:2:3m\x1b[?1049h\x1b[6n\x1b[>c\x1b[22;0t\x1b[2 q\x1b(B\x1b7\x1bM",
            "\x1b]0;a £ title\x07\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x1b\\",
            "\x1b]11;?\x07\x1b]112\x07\x1b]9;4;1;50\x07\x1bP0;1q#0~~\x1b\\",
        ] {
            assert_eq!(filtered(text.as_bytes()), text.as_bytes(), "{text:?}");
        }
    }

    #[test]
    fn what_acts_beyond_the_screen_is_dropped() {
        for sequence in [
            "\x1b]52;c;aGk=\x07",
            "\x1b]052;c;?\x07",
            "\x1b]1337;File=name=YQ==:YQ==\x07",
            "\x1b]9;7;calc\x07",
            "\x1b]5\x002;c;aGk=\x07",
            "\x1bP$qm\x18",
            "\x1bP@kitty-cmd{}\x07",
            "\x1b_Gt=f;L2V0Yw==\x07",
            "\x1b[21t",
            "\x1b[021;0t",
            "\x1b[5i",
            "\x05",
            "\u{9d}",
        ] {
            assert_eq!(filtered(format!("a{sequence}b").as_bytes()), b"ab", "{sequence:?}");
        }
    }

    #[test]
    fn dropping_one_sequence_never_forms_another() {
        let pieces: [&[u8]; 14] = [
            b"\x1b", b"]", b"[", b"52;", b"21", b"t", b"0;", b"\x07", b"\x05", b"\xc2", b"\x9d",
            b"\r", b"\x18", b"P",
        ];
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let input =
                Vec::from_iter((0..9).flat_map(|_| random.choice(pieces).unwrap()).copied());
            let mut output = filtered(&input);
            let has = |output: &[u8], bad| memchr::memmem::find(output, bad).is_some();
            assert!(!has(&output, b"\xc2\x9d"), "{input:?}");
            output.retain(|&byte| byte != b'\r');
            assert!(!has(&output, b"\x1b]52") && !has(&output, b"\x1b[21t"), "{input:?}");
        }
    }
}
