//! Relaying a WebSocket (RFC 6455), with the same care for keys and secrets as a request gets.

use crate::Error;
use crate::connection::Session;
use crate::head;
use crate::leaks::Scanner;
use crate::redact::{Hold, Redactor};
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::header::{SEC_WEBSOCKET_EXTENSIONS, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

/// A longer frame is passed on in pieces of this size. It is a multiple of a mask's.
const PIECE: u64 = 128 << 10;
const FINAL: u8 = 0x80;
const RESERVED: u8 = 0x70;
const CONTROL: u8 = 0x08;
const MASKED: u8 = 0x80;
const MAX_CONTROL: usize = 125;

pub struct Tunnel {
    pub inside: OnUpgrade,
    pub outside: OnUpgrade,
    pub redactor: Option<Redactor>,
    pub target: String,
}

/// What precedes a frame's payload.
struct Header {
    flags: u8,
    length: u64,
    mask: Option<[u8; 4]>,
}

impl Header {
    /// Gives nothing if the stream has ended.
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> Result<Option<Self>, Error> {
        let mut flags = [0];
        if from.read(&mut flags).await? == 0 {
            return Ok(None);
        }
        let second = from.read_u8().await?;
        let length = match second & !MASKED {
            126 => from.read_u16().await?.into(),
            127 => from.read_u64().await?,
            short => short.into(),
        };
        let mask = match second & MASKED {
            0 => None,
            _ => Some(from.read_u32().await?.to_be_bytes()),
        };
        let [flags] = flags;
        if flags & RESERVED != 0 || flags & CONTROL != 0 && length > MAX_CONTROL as u64 {
            return Err("a WebSocket frame is malformed".into());
        }
        Ok(Some(Self { flags, length, mask }))
    }

    fn bytes(&self) -> Vec<u8> {
        let masked = if self.mask.is_some() { MASKED } else { 0 };
        let mut bytes = match self.length {
            0..126 => vec![self.flags, masked | self.length as u8],
            126..0x10000 => {
                [&[self.flags, masked | 126], &(self.length as u16).to_be_bytes()[..]].concat()
            }
            _ => [&[self.flags, masked | 127], &self.length.to_be_bytes()[..]].concat(),
        };
        bytes.extend(self.mask.iter().flatten());
        bytes
    }

    /// The next piece of the payload, of which `length` is then what is left.
    async fn take_piece(&mut self, from: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>, Error> {
        let mut piece = vec![0; self.length.min(PIECE) as usize];
        from.read_exact(&mut piece).await?;
        self.length -= piece.len() as u64;
        Ok(piece)
    }

    fn unmasked(&self, piece: &[u8]) -> Vec<u8> {
        let mask = self.mask.unwrap_or_default();
        piece.iter().enumerate().map(|(at, byte)| byte ^ mask[at % 4]).collect()
    }
}

async fn write(to: &mut (impl AsyncWrite + Unpin), parts: [&[u8]; 2]) -> Result<(), Error> {
    to.write_all(&parts.concat()).await?;
    Ok(to.flush().await?)
}

/// Passes on the client's frames as they are. Returns what one carried, if that stopped it.
pub async fn search(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
    mut scanner: Option<Scanner>,
) -> Result<Option<String>, Error> {
    while let Some(mut header) = Header::read(&mut from).await? {
        let mut start = header.bytes();
        while !start.is_empty() || header.length > 0 {
            let piece = header.take_piece(&mut from).await?;
            if let Some(found) = scanner.as_mut().and_then(|it| it.push(&header.unmasked(&piece))) {
                return Ok(Some(found));
            }
            write(to, [&std::mem::take(&mut start), &piece]).await?;
        }
    }
    Ok(None)
}

/// Passes on the server's messages without their secrets. A long one may get more fragments.
pub async fn redact(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
    mut redactor: Redactor,
) -> Result<(), Error> {
    while let Some(mut header) = Header::read(&mut from).await? {
        let mut opcode = header.flags & !FINAL;
        loop {
            let piece = header.take_piece(&mut from).await?;
            let piece =
                Bytes::from(if header.mask.is_some() { header.unmasked(&piece) } else { piece });
            let is_final = header.length == 0 && header.flags & FINAL != 0;
            let clean = if opcode & CONTROL == 0 {
                redactor.push(piece, if is_final { Hold::Nothing } else { Hold::Word })
            } else {
                let clean = redactor.whole(&piece).unwrap_or(piece);
                clean.slice(..clean.len().min(MAX_CONTROL))
            };
            let flags = std::mem::take(&mut opcode) | if is_final { FINAL } else { 0 };
            write(to, [&Header { flags, length: clean.len() as u64, mask: None }.bytes(), &clean])
                .await?;
            if header.length == 0 {
                break;
            }
        }
    }
    Ok(())
}

impl Tunnel {
    /// Whether a reply that switches protocols switches to frames that can be read.
    pub fn is_accepted(headers: &HeaderMap) -> bool {
        head::has_item(headers, UPGRADE, "websocket")
            && head::items(headers, SEC_WEBSOCKET_EXTENSIONS).is_empty()
    }

    /// Returns when the server has closed.
    pub async fn relay(self, session: &Session) -> Result<(), Error> {
        let (from_client, mut to_client) = tokio::io::split(TokioIo::new(self.inside.await?));
        let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(self.outside.await?));
        let sending = async {
            if let Some(found) =
                search(BufReader::new(from_client), &mut to_server, session.scanner()).await?
            {
                session.inspector.deny(&session.refuse_leak(self.target, &found), false);
                return Err(found.into());
            }
            Ok::<_, Error>(to_server.shutdown().await?)
        };
        let receiving = async {
            match self.redactor {
                Some(redactor) => {
                    redact(BufReader::new(from_server), &mut to_client, redactor).await?
                }
                None => drop(tokio::io::copy(&mut from_server, &mut to_client).await?),
            }
            Ok(to_client.shutdown().await?)
        };
        tokio::select! {
            Err(error) = sending => Err(error),
            received = receiving => received,
        }
    }
}
