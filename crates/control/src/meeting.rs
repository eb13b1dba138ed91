//! A rank's side of the rendezvous, open for as long as a communicator is being made.

use std::collections::BTreeSet;
use std::net::{IpAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use allhands_core::settings::Settings;
use allhands_core::{Cause, Error, ErrorKind, Result};
use allhands_sys::{Address, Mailbox, machine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::wire::{self, Connection, ToCoordinator, ToRank};
use crate::{UniqueId, server};

const ABORT_CHECK: Duration = Duration::from_millis(20);
const CONNECT_SLICE: Duration = Duration::from_millis(500);

/// What a rank tells the others about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    /// The name of its host.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    machine: String,
    /// Tells apart processes that have one id in different namespaces.
    process_nonce: u128,
    pub(crate) mailbox: Address,
    /// Rank 0's proves that a letter comes from a rank.
    pub(crate) secret: u128,
    cpus: Vec<usize>,
    terms: Vec<(String, String)>,
}

impl Card {
    fn new(mailbox: Address, settings: &Settings, on_gpu: bool) -> Result<Self> {
        static NONCE: OnceLock<Result<u128>> = OnceLock::new();
        let host = machine::host_name();
        let terms =
            settings.must_agree().into_iter().chain([("the kind of device", on_gpu.to_string())]);
        Ok(Self {
            machine: settings
                .host_id
                .clone()
                .unwrap_or_else(|| format!("{host} {}", machine::boot_id())),
            host,
            pid: std::process::id(),
            process_nonce: NONCE.get_or_init(machine::random).clone()?,
            mailbox,
            secret: machine::random()?,
            cpus: machine::allowed_cpus(),
            terms: terms.map(|(name, value)| (name.into(), value)).collect(),
        })
    }

    /// Whether the two ranks are threads of one process.
    pub fn shares_process_with(&self, other: &Card) -> bool {
        (self.pid, self.process_nonce) == (other.pid, other.process_nonce)
    }
}

/// An open rendezvous at which all ranks have arrived.
pub struct Meeting {
    connection: Connection,
    rank: usize,
    pub(crate) cards: Vec<Card>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) aborted: Arc<AtomicBool>,
    pub(crate) rounds: usize,
}

impl Meeting {
    /// Meets the other ranks of `id` and runs `business`. If that fails here, they learn why.
    /// Setting `aborted` ends any wait, and an error from `can_all_come` the wait for the others.
    pub fn hold<T>(
        id: &UniqueId,
        (rank, ranks): (usize, usize),
        settings: &Settings,
        on_gpu: bool,
        (aborted, can_all_come): (&Arc<AtomicBool>, &dyn Fn() -> Result<()>),
        business: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if id.opened_by_rank_zero && rank == 0 {
            server::start(id.address, id.token)?;
        }
        let (mailbox, aborted) = (Arc::new(Mailbox::open()?), Arc::clone(aborted));
        let card = Card::new(mailbox.address(), settings, on_gpu)?;
        let connection = connect(id, settings, &aborted)?;
        let mut meeting = Self { connection, rank, cards: Vec::new(), mailbox, aborted, rounds: 0 };
        meeting.send(&id.hello(rank, ranks));

        let outcome =
            meeting.introduce(&card, ranks, can_all_come).and_then(|()| business(&mut meeting));
        if let Err(error) = &outcome
            && error.kind() != ErrorKind::Aborted
        {
            meeting.send(&ToCoordinator::Fail(
                error.clone().within(format_args!("rank {rank}")).noticed_by(rank),
            ));
        }
        outcome
    }

    fn introduce(
        &mut self,
        card: &Card,
        ranks: usize,
        can_all_come: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        self.cards = self.round(card, can_all_come)?;
        if self.cards.len() != ranks {
            return Err(Error::internal("the rendezvous sent a roster of the wrong length"));
        }
        let first = &self.cards[0];
        for (rank, card) in self.cards.iter().enumerate() {
            if let Some(((name, _), _)) =
                card.terms.iter().zip(&first.terms).find(|(own, other)| own != other)
            {
                let error =
                    Error::invalid_usage(format!("rank {rank} and rank 0 differ in {name}"));
                return Err(error.about(rank).because(Cause::CollectiveMismatch));
            }
            if card.machine != first.machine {
                return Err(Error::unsupported(format!(
                    "communicators that span machines are not supported: rank 0 is on {}, and rank {rank} on {}",
                    first.machine, card.machine
                )));
            }
        }
        Ok(())
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Every rank's card.
    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    /// Whether `peer` is in this process.
    pub fn is_sibling(&self, peer: usize) -> bool {
        self.cards[peer].shares_process_with(&self.cards[self.rank])
    }

    /// Whether the ranks outnumber the CPUs that they may use.
    pub fn is_crowded(&self) -> bool {
        let cpus: BTreeSet<_> = self.cards.iter().flat_map(|card| &card.cpus).collect();
        cpus.len() < self.cards.len()
    }

    pub(crate) fn local_ip(&self) -> Result<IpAddr> {
        let address = self.connection.stream.local_addr();
        Ok(address.map_err(|error| Error::system("read a socket's address", error))?.ip())
    }

    /// Every rank's `entry`, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, entry: &T) -> Result<Vec<T>> {
        self.round(entry, &|| Ok(()))
    }

    fn round<T: Serialize + DeserializeOwned>(
        &mut self,
        entry: &T,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<T>> {
        self.rounds += 1;
        self.send(&ToCoordinator::Entry(wire::encode(entry)));
        loop {
            match self.connection.take().map_err(lost)? {
                Some(ToRank::Failed(error)) => return Err(error),
                Some(ToRank::Entries(entries)) => {
                    let decode =
                        |entry: &Vec<u8>| postcard::from_bytes(entry).map_err(io::Error::other);
                    return entries.iter().map(decode).collect::<io::Result<_>>().map_err(lost);
                }
                None if self.aborted.load(Ordering::Relaxed) => return Err(Error::aborted()),
                None if self.connection.fill().map_err(lost)? => {}
                None => keep_waiting()?,
            }
        }
    }

    /// Waits for all ranks.
    pub fn barrier(&mut self) -> Result<()> {
        self.all_gather(&()).map(drop)
    }

    /// A failure to send shows when reading, after any last word of the coordinator's.
    fn send(&mut self, message: &ToCoordinator) {
        let _ = self.connection.send(&wire::frame(message));
    }
}

fn lost(error: io::Error) -> Error {
    let message =
        format!("lost the rendezvous, which runs in the process that made the unique id: {error}");
    Error::new(ErrorKind::Remote, message).because(Cause::PeerDiedFirst)
}

fn connect(id: &UniqueId, settings: &Settings, aborted: &AtomicBool) -> Result<Connection> {
    let (retries, sleep) = (settings.socket_retries as u64, settings.socket_retry_sleep as u64);
    // NCCL's waits grow by `sleep` each time. We wait as long in all, but try more often.
    let patience =
        Duration::from_millis((retries.saturating_mul(retries + 1) / 2).saturating_mul(sleep));
    let start = Instant::now();
    loop {
        let connected = TcpStream::connect_timeout(&id.address, CONNECT_SLICE).and_then(|stream| {
            // With nobody listening yet, a socket can be handed the very port that it dials.
            if stream.local_addr()? == id.address {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            stream.set_read_timeout(Some(ABORT_CHECK))?;
            Connection::new(stream)
        });
        let error = match connected {
            Ok(connection) => return Ok(connection),
            Err(_) if aborted.load(Ordering::Relaxed) => return Err(Error::aborted()),
            Err(error) => error,
        };
        let may_yet_come = id.opened_by_rank_zero || error.kind() == io::ErrorKind::TimedOut;
        if !may_yet_come || start.elapsed() >= patience {
            let action =
                format!("reach the rendezvous at {} (an id serves one communicator)", id.address);
            return Err(Error::system(action, error).because(Cause::WrongSocketInterface));
        }
        thread::sleep(ABORT_CHECK);
    }
}
