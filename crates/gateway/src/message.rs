//! Passing on HTTP/1 messages. Framing is checked and written afresh, so that the receiver cannot
//! disagree about where a message ends.

use super::proxy::MAX_HEAD;
use httparse::Header;
use std::io::{self, BufRead, Read, Write};

pub(crate) const MAX_HEADERS: usize = 128;

/// Where a message's body ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Body {
    Absent,
    Length(u64),
    Chunked,
    UntilClose,
}

pub(crate) fn malformed(what: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.to_string())
}

fn read_line(from: &mut impl BufRead, most: usize) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    from.take(most as u64).read_until(b'\n', &mut line)?;
    if !line.ends_with(b"\n") {
        return Err(malformed("a message is cut short, or its head is over 32 KiB"));
    }
    Ok(line)
}

fn is_blank(line: &[u8]) -> bool {
    line == b"\r\n" || line == b"\n"
}

/// The lines up to and including a blank one.
pub(crate) fn read_head(from: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    loop {
        let line = read_line(from, MAX_HEAD - head.len())?;
        head.extend(&line);
        if is_blank(&line) {
            return Ok(head);
        }
    }
}

/// The comma-separated items of every header called `name`, in lower case.
pub(crate) fn items(headers: &[Header], name: &str) -> Vec<String> {
    let mut items = Vec::new();
    for header in headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name)) {
        let value = String::from_utf8_lossy(header.value).to_ascii_lowercase();
        items.extend(value.split(',').map(|item| item.trim_ascii().to_owned()));
    }
    items
}

pub(crate) fn has_item(headers: &[Header], name: &str, wanted: &str) -> bool {
    items(headers, name).iter().any(|item| item == wanted)
}

/// Writes the headers that are not about this hop or the framing.
pub(crate) fn write_end_to_end(head: &mut Vec<u8>, headers: &[Header]) {
    const OWN: [&str; 7] = [
        "host",
        "connection",
        "keep-alive",
        "te",
        "upgrade",
        "content-length",
        "transfer-encoding",
    ];
    for header in headers {
        let name = header.name.to_ascii_lowercase();
        if !OWN.contains(&&*name) && !name.starts_with("proxy-") {
            head.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
        }
    }
}

/// Writes the headers with which a message asks for, or agrees to, another protocol.
pub(crate) fn write_upgrade(head: &mut Vec<u8>, headers: &[Header]) {
    for header in headers.iter().filter(|header| header.name.eq_ignore_ascii_case("upgrade")) {
        head.extend([b"Upgrade: ", header.value, b"\r\n"].concat());
    }
    head.extend(b"Connection: Upgrade\r\n");
}

impl Body {
    /// What `headers` say, if that can be read in only one way.
    pub(crate) fn of(headers: &[Header]) -> io::Result<Self> {
        let mut lengths = items(headers, "content-length");
        lengths.dedup();
        match (&items(headers, "transfer-encoding")[..], &lengths[..]) {
            ([], []) => Ok(Self::Absent),
            ([coding], []) if coding == "chunked" => Ok(Self::Chunked),
            ([], [length]) if length.bytes().all(|byte| byte.is_ascii_digit()) => {
                length.parse().map(Self::Length).map_err(malformed)
            }
            _ => Err(malformed("Content-Length and Transfer-Encoding do not give one length")),
        }
    }

    pub(crate) fn write_header(self, head: &mut Vec<u8>) {
        match self {
            Self::Length(length) => head.extend(format!("Content-Length: {length}\r\n").bytes()),
            Self::Chunked => head.extend(b"Transfer-Encoding: chunked\r\n"),
            Self::Absent | Self::UntilClose => {}
        }
    }

    pub(crate) fn copy(self, from: &mut impl BufRead, to: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Absent => Ok(()),
            Self::Length(length) => copy_exactly(from, to, length),
            Self::Chunked => copy_chunks(from, to),
            Self::UntilClose => io::copy(from, to).map(drop),
        }
    }
}

fn copy_exactly(from: &mut impl BufRead, to: &mut impl Write, mut left: u64) -> io::Result<()> {
    while left > 0 {
        let data = from.fill_buf()?;
        if data.is_empty() {
            return Err(malformed("a body is cut short"));
        }
        let length = left.min(data.len() as u64) as usize;
        to.write_all(&data[..length])?;
        from.consume(length);
        left -= length as u64;
    }
    Ok(())
}

fn copy_chunks(from: &mut impl BufRead, to: &mut impl Write) -> io::Result<()> {
    loop {
        let line = read_line(from, MAX_HEAD)?;
        let size = match httparse::parse_chunk_size(&line) {
            Ok(httparse::Status::Complete((_, size))) if line[0].is_ascii_hexdigit() => size,
            _ => return Err(malformed("a chunk's size is malformed")),
        };
        if size == 0 {
            break;
        }
        to.write_all(format!("{size:x}\r\n").as_bytes())?;
        copy_exactly(from, to, size)?;
        if !is_blank(&read_line(from, 2)?) {
            return Err(malformed("a chunk is longer than its size"));
        }
        to.write_all(b"\r\n")?;
    }
    let received = read_head(from)?;
    let mut trailers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let Ok(httparse::Status::Complete((_, trailers))) =
        httparse::parse_headers(&received, &mut trailers)
    else {
        return Err(malformed("a trailer is malformed"));
    };
    let mut end = b"0\r\n".to_vec();
    write_end_to_end(&mut end, trailers);
    end.extend(b"\r\n");
    to.write_all(&end)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy(mut sent: &[u8]) -> io::Result<(String, &[u8])> {
        let mut copied = Vec::new();
        Body::Chunked.copy(&mut sent, &mut copied)?;
        Ok((String::from_utf8(copied).unwrap(), sent))
    }

    #[test]
    fn chunks_are_written_afresh_and_nothing_after_them_is_taken() {
        let (copied, rest) = copy(b"002;a=b\r\nhi\r\n0\r\nSum: 1\r\nHost: x\r\n\r\nGET").unwrap();
        assert_eq!((&*copied, rest), ("2\r\nhi\r\n0\r\nSum: 1\r\n\r\n", &b"GET"[..]));
    }

    #[test]
    fn malformed_chunks_are_refused() {
        for sent in ["\r\n\r\n", "-1\r\n", "1\r\nhi\r\n0\r\n\r\n", "2\r\nh", "0\r\nGET / x\r\n\r\n"]
        {
            assert!(copy(sent.as_bytes()).is_err(), "{sent:?}");
        }
    }
}
