//! Where gRPC's messages end. Its client may send nothing more until it has the whole of one.

/// Before each message: whether it is compressed, and its length.
const PREFIX: usize = 5;

#[derive(Default)]
pub struct Messages {
    prefix: Vec<u8>,
    /// Of the current message.
    left: usize,
}

impl Messages {
    /// Takes the next piece of the stream, and says whether that ends with a message.
    pub fn push(&mut self, mut piece: &[u8]) -> bool {
        loop {
            let skipped = self.left.min(piece.len());
            (piece, self.left) = (&piece[skipped..], self.left - skipped);
            let Some(&byte) = piece.split_off_first() else {
                return self.left == 0 && self.prefix.is_empty();
            };
            self.prefix.push(byte);
            if let Ok([_, length @ ..]) = <[u8; PREFIX]>::try_from(&*self.prefix) {
                self.left = u32::from_be_bytes(length) as usize;
                self.prefix.clear();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_is_seen_wherever_the_stream_is_cut() {
        let stream = b"\0\0\0\0\x02ab\0\0\0\0\0\0\0\0\0\x01c";
        for cut in 1..stream.len() {
            let mut messages = Messages::default();
            assert_eq!(messages.push(&stream[..cut]), [7, 12].contains(&cut));
            assert!(messages.push(&stream[cut..]));
        }
    }
}
