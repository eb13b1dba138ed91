//! A rank's side of the rendezvous, open for as long as a communicator is being made.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allhands_core::settings::Settings;
use allhands_core::{Error, ErrorKind, Result};
use allhands_sys::Mailbox;
use rustix::event::PollFd;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::node::Terms;
use crate::rendezvous::ToCoordinator;
use crate::rendezvous::client::{Client, Vigil};
use crate::watch::Watch;
use crate::wire::{self, wait_for};
use crate::{ABORT_CHECK, Card, Machines, Network, Secret, UniqueId};

/// How long the rendezvous has to explain a rank that is out of reach.
const VERDICT_PATIENCE: Duration = Duration::from_millis(500);

/// An open rendezvous at which all ranks have arrived.
pub struct Meeting {
    client: Client,
    rank: usize,
    on_gpu: bool,
    secret: Secret,
    dead_after: Option<Duration>,
    pub(crate) settings: Settings,
    pub(crate) cards: Arc<[Card]>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) aborted: Arc<AtomicBool>,
    pub(crate) rounds: usize,
    pub(crate) machines: Arc<Machines>,
    /// Whether each machine shares memory through `/dev/shm`.
    pub(crate) uses_files: Vec<bool>,
    /// Once there is one, it tells a frozen rank from a slow one.
    pub(crate) watch: Option<Arc<Watch>>,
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
        if rank == 0 {
            id.open_if_fixed(settings)?;
        }
        let mailbox = Arc::new(Mailbox::open()?);
        let keep_waiting = || check(aborted).and_then(|()| can_all_come());
        let client = Client::connect(id, (rank, ranks), settings, &keep_waiting)?;
        let card =
            Card::new(mailbox.address(), client.local_ip()?.is_loopback(), settings, on_gpu)?;
        let mut meeting = Self {
            client,
            rank,
            on_gpu,
            secret: id.secret,
            dead_after: Some(settings.dead_after).filter(|limit| !limit.is_zero()),
            settings: settings.clone(),
            cards: Arc::default(),
            mailbox,
            aborted: Arc::clone(aborted),
            rounds: 0,
            machines: Arc::new(Machines::new(0, [()])),
            uses_files: Vec::new(),
            watch: None,
        };
        let outcome = meeting.introduce(&card, can_all_come).and_then(|()| business(&mut meeting));
        if let Err(error) = &outcome
            && error.kind() != ErrorKind::Aborted
        {
            let error = match error.kind() {
                ErrorKind::Remote => error.clone(),
                _ => error.clone().within(card.process.name(rank)),
            };
            meeting.client.send(&ToCoordinator::Fail(error.noticed_by(rank)));
        }
        meeting.client.close(&card.process);
        outcome
    }

    fn introduce(&mut self, card: &Card, can_all_come: &dyn Fn() -> Result<()>) -> Result<()> {
        self.cards = self.round(card, can_all_come)?.into();
        Card::compare(&self.cards, &self.settings)?;
        // An id under `NCCL_COMM_ID` is used again and again, but a mailbox's name is random.
        self.secret = self.secret.derive(self.cards[0].mailbox.to_le_bytes());
        // The most patient rank decides, so that one can be debugged alone.
        let limits = self.cards.iter().map(|card| card.dead_after);
        self.dead_after =
            limits.clone().max().filter(|_| limits.into_iter().all(|limit| !limit.is_zero()));
        self.find_machines()
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Every rank's card.
    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    /// Which ranks share memory.
    pub fn machines(&self) -> &Arc<Machines> {
        &self.machines
    }

    /// A secret that all ranks share, and that serves no other communicator or purpose.
    pub fn secret(&self, purpose: &str) -> Secret {
        self.secret.derive(purpose)
    }

    /// Where this rank's doors may listen: on loopback alone if all ranks met there.
    pub fn network(&self) -> Result<Network> {
        match self.cards.iter().all(|card| card.is_on_loopback) {
            true => Ok(Network::at((self.client.local_ip()?, 0).into(), &self.settings)),
            false => Network::new(&self.settings),
        }
    }

    /// Whether `peer` is in this process and on this machine.
    pub fn is_sibling(&self, peer: usize) -> bool {
        self.machines.is_local(peer) && self.cards[peer].process.is(&self.cards[self.rank].process)
    }

    /// Whether the ranks on this host, of any machine, outnumber the CPUs that they may use.
    pub fn is_crowded(&self) -> bool {
        let own = self.cards[self.rank].real_host;
        let neighbours = self.cards.iter().filter(|card| card.real_host == own);
        let cpus: BTreeSet<_> =
            neighbours.clone().flat_map(|card| card.cpus.clone()).flatten().collect();
        cpus.len() < neighbours.count()
    }

    /// Every rank's `entry`, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, entry: &T) -> Result<Vec<T>> {
        self.round(entry, &|| Ok(()))
    }

    /// Waits for all ranks.
    pub fn barrier(&mut self) -> Result<()> {
        self.all_gather(&()).map(drop)
    }

    pub(crate) fn terms(&self) -> Terms {
        let Self { rank, on_gpu, dead_after, .. } = *self;
        Terms { rank, ranks: self.cards.len(), on_gpu, dead_after, timeout: self.settings.timeout }
    }

    pub(crate) fn vigil(&self) -> Vigil {
        Vigil::new(self.dead_after, !self.cards.is_empty() && self.watch.is_none())
    }

    pub(crate) fn watched(&self) -> PollFd<'_> {
        self.client.connection.watched()
    }

    /// Fails if the meeting has. Returns the entries of the round, if they have come.
    pub(crate) fn listen(&mut self, vigil: &mut Vigil) -> Result<Option<Vec<Vec<u8>>>> {
        let entries = self.client.poll(vigil)?;
        if entries.is_none() {
            check(&self.aborted)?;
            self.watch.iter().try_for_each(|watch| watch.check_for_silence())?;
        }
        Ok(entries)
    }

    /// A rank may be out of reach because it has died or failed, and that makes the better error.
    pub(crate) fn verdict_or(&mut self, error: Error) -> Error {
        let (mut vigil, start) = (self.vigil(), Instant::now());
        while start.elapsed() < VERDICT_PATIENCE {
            wait_for([self.watched()], ABORT_CHECK);
            if let Err(verdict) = self.listen(&mut vigil) {
                return verdict;
            }
        }
        error
    }

    fn round<T: Serialize + DeserializeOwned>(
        &mut self,
        entry: &T,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<T>> {
        self.rounds += 1;
        self.client.send(&ToCoordinator::Entry(wire::encode(entry)));
        let mut vigil = self.vigil();
        loop {
            if let Some(entries) = self.listen(&mut vigil)? {
                let decode = |(rank, entry): (usize, &Vec<u8>)| {
                    let unreadable =
                        |_| Error::internal(format!("cannot read rank {rank}'s entry"));
                    postcard::from_bytes(entry).map_err(unreadable)
                };
                return entries.iter().enumerate().map(decode).collect();
            }
            keep_waiting()?;
            wait_for([self.watched()], ABORT_CHECK);
        }
    }
}

fn check(aborted: &AtomicBool) -> Result<()> {
    if aborted.load(Ordering::Relaxed) { Err(Error::aborted()) } else { Ok(()) }
}
