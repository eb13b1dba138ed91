//! A rank's standing among its peers: who is still there, what each last did, and what failed first.

use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use allhands_core::{Cause, Error, ErrorKind, Result, Signature};
use allhands_sys::{Backoff, Mailbox, Segment};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::page::{DIED, LEFT, PRESENT, Page, Seat};
use crate::{Card, Meeting};

/// One rank's view of its communicator. Nothing here takes a lock that a stuck call could hold.
///
/// A rank that leaves or dies is no fault in itself: it may have finished its part. It becomes
/// one when a peer is found waiting for it, and the first fault then fails every rank.
pub struct Membership {
    rank: usize,
    cards: Vec<Card>,
    local_ip: IpAddr,
    page: Page,
    segment: Arc<Segment>,
    pub(crate) mailbox: Arc<Mailbox>,
    aborted: Arc<AtomicBool>,
    own_fault: OnceLock<Error>,
}

impl Membership {
    /// Takes this rank's seat. All ranks of `meeting` call it together.
    pub fn join(meeting: &mut Meeting) -> Result<Arc<Self>> {
        let (rank, ranks) = (meeting.rank(), meeting.cards.len());
        let segment = meeting.share_segment(Page::bytes(ranks))?;
        segment.hold(rank)?;
        let membership = Arc::new(Self {
            rank,
            cards: meeting.cards.clone(),
            local_ip: meeting.local_ip()?,
            page: Page::map(&segment, ranks)?,
            segment,
            mailbox: Arc::clone(&meeting.mailbox),
            aborted: Arc::clone(&meeting.aborted),
            own_fault: OnceLock::new(),
        });
        // Until every rank holds its lock, a free one would pass for a death.
        meeting.barrier().map(|()| membership)
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn ranks(&self) -> usize {
        self.cards.len()
    }

    /// Every rank's card.
    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    /// Whether `peer` is in this process.
    #[inline]
    pub fn is_sibling(&self, peer: usize) -> bool {
        self.cards[peer].shares_process_with(&self.cards[self.rank])
    }

    /// The number of ranks in this process.
    pub fn siblings(&self) -> usize {
        (0..self.ranks()).filter(|&peer| self.is_sibling(peer)).count()
    }

    /// Whether `other` is a rank of the same communicator.
    pub fn is_peer_of(&self, other: &Membership) -> bool {
        self.cards[0].secret == other.cards[0].secret
    }

    /// Whether this is a forked child's copy, which must leave the parent's rank alone.
    pub fn is_inherited(&self) -> bool {
        self.cards[self.rank].pid != std::process::id()
    }

    /// The address by which this rank reached its rendezvous.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    #[inline]
    fn seat(&self, rank: usize) -> &Seat {
        &self.page.seats()[rank]
    }

    /// Fails if this rank was aborted or any rank has raised a fault.
    #[inline]
    pub fn check(&self) -> Result<()> {
        // Acquire: the fault's record is written before its rank is named here.
        match self.page.header().first_fault.load(Acquire) {
            0 if self.aborted.load(Relaxed) => Err(Error::aborted()),
            0 => Ok(()),
            first => Err(self.fault_of(first as usize - 1)),
        }
    }

    #[cold]
    fn fault_of(&self, rank: usize) -> Error {
        let failed = |why| {
            Error::new(ErrorKind::Remote, format!("rank {rank} failed{why}"))
                .about(rank)
                .noticed_by(rank)
        };
        match self.page.seats().get(rank).and_then(|seat| seat.fault.read::<Error>()) {
            Some(fault)
                if rank == self.rank
                    || matches!(fault.kind(), ErrorKind::InvalidUsage | ErrorKind::Remote) =>
            {
                fault
            }
            Some(fault) => failed(format!(": {fault}")),
            None => failed(String::new()),
        }
    }

    /// Fails the communicator on every rank. Returns the fault that came first, as later ones are
    /// usually its echoes.
    #[cold]
    pub fn raise(&self, error: Error) -> Error {
        if self.check().is_ok() {
            self.own_fault.get_or_init(|| {
                let error = error.clone().noticed_by(self.rank);
                self.seat(self.rank).fault.write(&error);
                error
            });
            let _ = self.page.header().first_fault.compare_exchange(
                0,
                self.rank as u32 + 1,
                Release,
                Relaxed,
            );
        }
        self.check().err().unwrap_or(error)
    }

    /// Raises the fault of leaving `what` half done, after which the ranks are out of step.
    #[cold]
    pub fn give_up(&self, what: &str) -> Error {
        self.raise(
            Error::new(ErrorKind::Remote, format!("rank {} gave up {what}", self.rank))
                .about(self.rank),
        )
    }

    /// Enters a call in the flight record. Returns the number of collectives so far.
    #[inline]
    pub fn record(&self, signature: Signature) -> u64 {
        // Calls on one rank are serialised, so plain loads and stores do.
        let advance = |counter: &AtomicU64, step| {
            let value = counter.load(Relaxed) + step;
            counter.store(value, Relaxed);
            value
        };
        let flight = &self.seat(self.rank).flight;
        flight.ring[advance(&flight.calls, 1) as usize % flight.ring.len()]
            .store(signature.0, Relaxed);
        advance(&flight.collectives, u64::from(!signature.is_transfer()))
    }

    /// Says that this rank has done all its part in collective `number`.
    #[inline]
    pub fn finish(&self, number: u64) {
        self.seat(self.rank).flight.finished.store(number, Release);
    }

    /// Whether `peer` has [finished](Self::finish) collective `number`.
    pub fn has_finished(&self, peer: usize, number: u64) -> bool {
        self.seat(peer).flight.finished.load(Acquire) >= number
    }

    /// Says that this rank will do no more.
    pub fn leave(&self) {
        // Release: whoever sees this also sees all that the rank has sent.
        self.seat(self.rank).presence.store(LEFT, Release);
    }

    /// Whether `peer` has left or died. All that it ever sent is visible afterwards.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.seat(peer).presence.load(Acquire) != PRESENT
    }

    /// The peers that are [gone](Self::is_gone).
    pub fn gone(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks()).filter(|&peer| peer != self.rank && self.is_gone(peer))
    }

    /// Marks the ranks whose processes have ended without leaving, and this one if it was aborted.
    pub(crate) fn take_attendance(&self) {
        if self.aborted.load(Relaxed) {
            self.leave();
        }
        for peer in (0..self.ranks()).filter(|&peer| !self.is_sibling(peer) && !self.is_gone(peer))
        {
            if self.segment.is_released(peer) {
                let _ = self.seat(peer).presence.compare_exchange(PRESENT, DIED, Release, Relaxed);
            }
        }
    }

    /// The error for waiting on `peer`, which is gone.
    #[cold]
    pub fn departure_of(&self, peer: usize) -> Error {
        let (Card { host, pid, .. }, seat) = (&self.cards[peer], self.seat(peer));
        let how = if seat.presence.load(Relaxed) == DIED { "died" } else { "left" };
        let last = match seat.flight.calls.load(Relaxed) as usize {
            0 => "it had made no call".to_owned(),
            calls => {
                let signature =
                    Signature(seat.flight.ring[calls % seat.flight.ring.len()].load(Relaxed));
                format!("its last call was {signature}")
            }
        };
        let message = format!(
            "rank {peer} (process {pid} on {host}) {how} while rank {} needed it; {last}",
            self.rank
        );
        Error::new(ErrorKind::Remote, message).about(peer).because(Cause::PeerDiedFirst)
    }

    /// Every rank's `note`, which must fit in 128 bytes. One thread of a rank may call it at a time.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        note: &T,
        cancelled: &AtomicBool,
    ) -> Result<Vec<T>> {
        let own = self.seat(self.rank);
        let round = own.notes_posted.load(Relaxed) + 1;
        // Two parcels do: a rank posts round `r + 2` only after all have read round `r`.
        let parcel = round as usize % 2;
        own.notes[parcel].write(note);
        own.notes_posted.store(round, Release);
        let note_of = |peer| {
            let mut backoff = Backoff::new(true);
            loop {
                let gone = self.is_gone(peer);
                if self.seat(peer).notes_posted.load(Acquire) >= round {
                    let note = self.seat(peer).notes[parcel].read();
                    return note
                        .ok_or_else(|| Error::internal(format!("cannot read rank {peer}'s note")));
                } else if gone {
                    return Err(self.raise(self.departure_of(peer)));
                }
                if cancelled.load(Relaxed) {
                    return Err(self.give_up("a split"));
                }
                self.check()?;
                backoff.pause();
            }
        };
        (0..self.ranks()).map(note_of).collect()
    }
}

impl Drop for Membership {
    /// For a rank that fails while starting, when its peers may already be waiting for it.
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.leave();
        }
    }
}

/// The error for two ranks whose calls differ. For a collective, `number` counts them from 1.
#[cold]
pub fn mismatch(
    number: u64,
    (rank, own): (usize, Signature),
    (peer, theirs): (usize, Signature),
) -> Error {
    let message = if own.is_transfer() {
        format!("rank {peer} sent {}, but rank {rank} receives {}", theirs.amount(), own.amount())
    } else {
        format!("operation {number}: rank {peer} called {theirs}; rank {rank} called {own}")
    };
    Error::invalid_usage(message).about(peer).because(Cause::CollectiveMismatch)
}
