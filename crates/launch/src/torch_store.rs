//! The key-value store that torchrun's agent serves, in the protocol of PyTorch 2.2 and later.
//!
//! A request is a byte and its arguments. Numbers are in the machine's order, and a string follows
//! its length.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use allhands_core::{Error, Result};

use crate::Channel;
use crate::patience::{Patience, SLICE};

const SERVICE: &str = "torchrun's store";
const MAGIC: u32 = 0x3c85_f7ce;
const LONGEST_VALUE: u64 = 1024;
const CONNECT_SLICE: Duration = Duration::from_secs(2);

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TorchStore {
    pub(crate) host: String,
    pub(crate) port: u16,
    /// The store outlives the workers that torchrun restarts.
    pub(crate) attempt: usize,
    pub(crate) rank: usize,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

impl TorchStore {
    fn connect(&self, patience: &Patience) -> Result<TcpStream> {
        let (host, port) = (self.host.trim_matches(['[', ']']), self.port);
        loop {
            let mut failure = io::Error::other("the name does not resolve");
            for address in (host, port).to_socket_addrs().into_iter().flatten() {
                match TcpStream::connect_timeout(&address, CONNECT_SLICE) {
                    Ok(socket) => return Ok(socket),
                    Err(error) => failure = error,
                }
            }
            patience.check(&|| format!("{SERVICE} at {host}:{port} ({failure})"))?;
            thread::sleep(SLICE);
        }
    }
}

impl Channel for TorchStore {
    fn broadcast(&mut self, text: Option<&str>, patience: &Patience) -> Result<String> {
        let mut socket = self.connect(patience)?;
        let mut ask = |request: &[&[u8]], answer: &mut [u8], whom| {
            let sent = socket.write_all(&request.concat());
            sent.map_err(|error| Error::system(format_args!("write to {SERVICE}"), error))?;
            patience.read((&mut socket, SERVICE), answer, whom)
        };
        let (one, mut number) = (&1u64.to_ne_bytes(), [0; 8]);

        // The store counts the rounds, since a worker may be a script that runs several programs.
        let counter = string(&format!("/allhands/{}/rounds/{}", self.attempt, self.rank));
        ask(&[&[VALIDATE], &MAGIC.to_ne_bytes(), &[ADD], &counter, one], &mut number, SERVICE)?;
        let key = string(&format!("/allhands/{}/id/{}", self.attempt, u64::from_ne_bytes(number)));

        let set = text.map(|text| [&[SET], &key[..], &string(text)].concat()).unwrap_or_default();
        ask(&[&set, &[WAIT], one, &key], &mut [0], "rank 0")?;
        ask(&[&[GET], &key], &mut number, SERVICE)?;
        let mut value = vec![0; u64::from_ne_bytes(number).min(LONGEST_VALUE) as usize];
        ask(&[], &mut value, SERVICE)?;
        Ok(String::from_utf8_lossy(&value).into_owned())
    }
}
