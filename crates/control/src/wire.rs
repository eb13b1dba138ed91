//! The rendezvous's messages, each sent as a length and a postcard.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use allhands_core::Error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const LONGEST_FRAME: usize = 8 << 20;
const WRITE_PATIENCE: Duration = Duration::from_secs(10);

/// `Hello` and `Failed` must keep their places and layouts, so that ranks of different versions
/// can tell each other so.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ToCoordinator {
    Hello { token: u128, version: String, rank: usize, ranks: usize },
    Entry(Vec<u8>),
    Fail(Error),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ToRank {
    Failed(Error),
    /// Every rank's entry for one round.
    Entries(Vec<Vec<u8>>),
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always serialises")
}

pub(crate) fn frame(message: &impl Serialize) -> Vec<u8> {
    let body = encode(message);
    [&(body.len() as u32).to_le_bytes(), &body[..]].concat()
}

pub(crate) struct Connection {
    pub(crate) stream: TcpStream,
    received: Vec<u8>,
}

impl Connection {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(WRITE_PATIENCE))?;
        Ok(Self { stream, received: Vec::new() })
    }

    pub(crate) fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.stream.write_all(frame)
    }

    /// Reads once, and returns whether anything came in time. The end of the stream is an error.
    pub(crate) fn fill(&mut self) -> io::Result<bool> {
        use io::ErrorKind::*;
        let mut buffer = [0; 16 << 10];
        match self.stream.read(&mut buffer) {
            Ok(0) => return Err(UnexpectedEof.into()),
            Ok(length) => self.received.extend_from_slice(&buffer[..length]),
            Err(error) if matches!(error.kind(), WouldBlock | TimedOut | Interrupted) => {
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// The next message, if all of it has been read.
    pub(crate) fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((length, rest)) = self.received.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > LONGEST_FRAME {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let message = postcard::from_bytes(body).map_err(io::Error::other)?;
        self.received.drain(..4 + length);
        Ok(Some(message))
    }
}

impl Drop for Connection {
    /// A forked child may hold the socket too, and then closing alone would tell the peer nothing.
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
