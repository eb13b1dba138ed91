//! The 128 bytes by which ranks find their rendezvous.

use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use allhands_core::settings::Settings;
use allhands_core::{Error, Result};
use allhands_log::info;
use allhands_sys::machine;
use serde::{Deserialize, Serialize};

use crate::wire::{Connection, ToCoordinator, frame};
use crate::{interface, server};

const MAGIC: [u8; 8] = *b"allhands";

/// Where a rendezvous listens, and the secret that admits a rank to it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UniqueId {
    magic: [u8; 8],
    pub(crate) token: u128,
    pub(crate) address: SocketAddr,
    /// Whether rank 0 opens the rendezvous when it arrives, as under `NCCL_COMM_ID`.
    pub(crate) opened_by_rank_zero: bool,
}

impl UniqueId {
    /// The length of an id.
    pub const BYTES: usize = 128;

    /// The id that the settings ask for.
    pub fn new(settings: &Settings) -> Result<Self> {
        if let Some(text) = &settings.comm_id {
            let address = text.to_socket_addrs().ok().and_then(|mut found| found.next());
            let address = address.filter(|address| address.port() != 0).ok_or_else(|| {
                Error::invalid_argument(format!(
                    "NCCL_COMM_ID={text:?} is not valid: expected host:port or [v6]:port, with a host that resolves"
                ))
            })?;
            return Ok(Self { magic: MAGIC, token: 0, address, opened_by_rank_zero: true });
        }
        let chosen = interface::choose(&machine::interfaces()?, settings)?;
        info!(Bootstrap, "Bootstrap: Using {}:{}", chosen.name, chosen.address.ip());
        Self::listen_on(chosen.address.ip())
    }

    /// Opens a rendezvous on `ip`, served by a thread that ends with it.
    pub fn listen_on(ip: IpAddr) -> Result<Self> {
        let token = machine::random()?;
        let address = server::start((ip, 0).into(), token)?;
        Ok(Self { magic: MAGIC, token, address, opened_by_rank_zero: false })
    }

    pub(crate) fn hello(&self, rank: usize, ranks: usize) -> ToCoordinator {
        ToCoordinator::Hello {
            token: self.token,
            version: env!("CARGO_PKG_VERSION").into(),
            rank,
            ranks,
        }
    }

    /// Closes the rendezvous of an id that will not be used, by coming and going as its only rank.
    pub fn discard(&self) {
        if !self.opened_by_rank_zero {
            let stream = TcpStream::connect_timeout(&self.address, Duration::from_secs(1));
            let _ = stream
                .and_then(Connection::new)
                .and_then(|mut connection| connection.send(&frame(&self.hello(0, 1))));
        }
    }

    /// The id as it travels.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        postcard::to_slice(self, &mut bytes).expect("an id is about 50 bytes");
        bytes
    }

    /// The id that `bytes` hold.
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self> {
        postcard::from_bytes::<Self>(bytes).ok().filter(|id| id.magic == MAGIC).ok_or_else(|| {
            Error::invalid_argument(
                "this is not a unique id of allhands: it was never filled in, or another library made it",
            )
        })
    }
}
