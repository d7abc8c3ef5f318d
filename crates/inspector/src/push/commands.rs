//! The pkt-lines that come before a pack.

use gix_hash::ObjectId;

const MAX_UPDATES: usize = 1000;

#[derive(Debug, PartialEq, Eq)]
pub struct Update {
    pub old: ObjectId,
    pub new: ObjectId,
    pub name: String,
}

pub fn pkt_line(text: &str) -> String {
    format!("{:04x}{text}\n", text.len() + 5)
}

/// Takes one line from `bytes`. A flush is an empty one, and no other line may be.
fn take_line<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut length = [0; 2];
    hex::decode_to_slice(bytes.split_off(..4)?, &mut length).ok()?;
    match usize::from(u16::from_be_bytes(length)) {
        0 => Some(&[]),
        1..=4 => None,
        length => bytes.split_off(..length - 4),
    }
}

/// The updates that a push asks for, and what follows them.
pub fn parse(mut body: &[u8]) -> Result<(Vec<Update>, &[u8]), &'static str> {
    const MALFORMED: &str = "the push is malformed, or has too many updates";
    let mut updates = Vec::<Update>::new();
    loop {
        let line = take_line(&mut body).filter(|_| updates.len() < MAX_UPDATES).ok_or(MALFORMED)?;
        if line.is_empty() {
            break;
        }
        let line =
            str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line)).map_err(|_| MALFORMED)?;
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        // Some servers merge on being given one.
        if capabilities.contains("push-options") {
            return Err("push options cannot be judged");
        }
        let id = |text: &str| ObjectId::from_hex(text.as_bytes()).map_err(|_| MALFORMED);
        match Vec::from_iter(command.split(' '))[..] {
            ["shallow", commit] => drop(id(commit)?),
            ["push-cert"] => return Err("a signed push cannot be judged"),
            [old, new, name] if old.len() == new.len() => {
                updates.push(Update { old: id(old)?, new: id(new)?, name: name.into() });
            }
            _ => return Err(MALFORMED),
        }
    }
    if body.is_empty() || body.starts_with(b"PACK") { Ok((updates, body)) } else { Err(MALFORMED) }
}

/// Whether upload-pack's `answer` is acknowledgements, and then a pack with no object in it.
pub fn has_empty_pack(mut answer: &[u8]) -> bool {
    while !answer.starts_with(b"PACK") {
        if !take_line(&mut answer).is_some_and(|line| line.starts_with(b"ACK ")) {
            return false;
        }
    }
    answer.get(8..12) == Some(&[0; 4])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_update_is_seen_or_the_push_is_refused() {
        let (a, b) = ("a".repeat(40), "b".repeat(40));
        let first =
            pkt_line(&format!("shallow {a}")) + &pkt_line(&format!("{a} {b} refs/a\0 atomic"));
        let second = pkt_line(&format!("{b} {a} refs/b"));
        let body = format!("{first}{second}0000PACK");
        let (updates, pack) = parse(body.as_bytes()).unwrap();
        assert_eq!((updates.len(), &*updates[1].name, pack), (2, "refs/b", &b"PACK"[..]));
        assert_eq!(parse(b"0000"), Ok((Vec::new(), &[][..])));
        for body in [
            format!("{first}0000{second}0000"),
            format!("{first}0001{second}0000"),
            format!("{first}0004{second}0000"),
            format!("{first}{second}"),
            pkt_line(&format!("{a} {b} refs/a refs/b")) + "0000",
            pkt_line(&format!("{a} {b} refs/a\0push-options")) + "0000",
            pkt_line("push-cert\0") + "0000",
        ] {
            assert!(parse(body.as_bytes()).is_err(), "{body}");
        }
    }
}
