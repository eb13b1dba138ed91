//! Exchanges among the ranks of a communicator that is made, by which they make others. They need
//! no data link, and one thread of a rank may be in them at a time.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use allhands_core::{Cause, Error, ErrorKind, Result, lock};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::node::message::{Fate, LONGEST_NOTE};
use crate::node::{Event, LATE_AFTER};
use crate::stopwatch::Stopwatch;
use crate::unique_id::SealedId;
use crate::wire::encode;
use crate::words::{name_ranks, seconds, with_advice};
use crate::{Membership, UniqueId};

impl Membership {
    /// Every rank's `note`, which must fit in 512 bytes. It works after [`revoke`](Self::revoke).
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        note: &T,
        cancelled: &AtomicBool,
    ) -> Result<Vec<T>> {
        // Ranks keep two notes of each: one posts round `r + 2` only after all have read round `r`.
        let topic = self.next_topic(&[]);
        self.post(topic, note)?;
        let keep_waiting = || match cancelled.load(Relaxed) {
            true => Err(self.give_up("a split")),
            false => self.check_unless_revoked(),
        };
        let note_of = |peer| {
            self.read(peer, topic, &keep_waiting)?
                .ok_or_else(|| self.raise(self.departure_of(peer)))
        };
        (0..self.ranks()).map(note_of).collect()
    }

    /// Like [`check`](Self::check), for the work that a revoked communicator still does.
    pub fn check_unless_revoked(&self) -> Result<()> {
        if self.is_revoked() && !self.is_aborted() { Ok(()) } else { self.check() }
    }

    /// Opens a rendezvous that all ranks can reach.
    pub fn open_rendezvous(&self) -> Result<UniqueId> {
        UniqueId::open(&self.network)
    }

    /// Every rank's `id`. Their secrets travel encrypted.
    pub fn all_gather_ids(
        &self,
        id: Option<&UniqueId>,
        cancelled: &AtomicBool,
    ) -> Result<Vec<Option<SealedId>>> {
        self.all_gather(&id.map(|id| id.seal(&self.secret)).transpose()?, cancelled)
    }

    /// The id that a rank of this communicator sealed.
    pub fn unseal(&self, id: &SealedId) -> UniqueId {
        id.open(&self.secret)
    }

    /// A new id for `members`, which all call it. It needs no other rank, and works after a fault.
    pub fn convene(
        &self,
        members: &[usize],
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<UniqueId> {
        let (topic, host) = (self.next_topic(members), members[0]);
        if host == self.rank() {
            let sealed = self.open_rendezvous().and_then(|id| id.seal(&self.secret));
            self.post(topic, &sealed.map_err(|error| error.within(format_args!("rank {host}"))))?;
        }
        let sealed: Option<Result<SealedId>> = self.read(host, topic, keep_waiting)?;
        Ok(self.unseal(&sealed.ok_or_else(|| self.departure_of(host))??))
    }

    /// Fails if a rank left because it could not finish making this communicator. All that did
    /// finish call it and get the same answer, even if some die meanwhile.
    pub fn confirm(&self) -> Result<()> {
        let topic = self.next_topic(&[]);
        self.post(topic, &())?;
        let keep_waiting = || if self.is_aborted() { Err(Error::aborted()) } else { Ok(()) };
        for peer in 0..self.ranks() {
            if self.read::<()>(peer, topic, &keep_waiting)?.is_none()
                && self.fate(peer) == Some(Fate::Left)
            {
                return Err(self.departure_of(peer));
            }
        }
        Ok(())
    }

    /// The ranks that are not gone. It fails if this one is, or if they are outnumbered by silent
    /// ones, which may be carrying on beyond a broken network.
    pub fn survivors(&self) -> Result<Vec<usize>> {
        let state = lock(&self.watch.state);
        if state.node.is_over() || self.is_aborted() {
            return Err(self.check().err().unwrap_or_else(Error::aborted));
        }
        let with_fate = |fate| -> Vec<_> {
            (0..self.ranks())
                .filter(|&rank| state.node.departure(rank).map(|each| each.fate) == fate)
                .collect()
        };
        let (survivors, silent) = (with_fate(None), with_fate(Some(Fate::Silent)));
        if survivors.len() < silent.len() {
            let (survivors, silent) = (name_ranks(&survivors), name_ranks(&silent));
            let message = format!(
                "{survivors} cannot carry on: {silent} are silent, and may be doing so themselves"
            );
            return Err(Error::new(ErrorKind::Remote, message));
        }
        Ok(survivors)
    }

    fn fate(&self, rank: usize) -> Option<Fate> {
        lock(&self.watch.state).node.departure(rank).map(|departure| departure.fate)
    }

    /// The same number on all of `members`. No members stand for all ranks.
    fn next_topic(&self, members: &[usize]) -> u64 {
        let (name, mut exchanges) = (self.secret.name(encode(&members)), lock(&self.exchanges));
        let count = exchanges.entry(name).or_default();
        *count += 1;
        (name as u64).wrapping_add(*count)
    }

    fn post(&self, topic: u64, note: &impl Serialize) -> Result<()> {
        let bytes = encode(note);
        if bytes.len() > LONGEST_NOTE {
            return Err(self.raise(Error::internal(format!("a note of {} bytes", bytes.len()))));
        }
        self.watch.submit(Event::Post { topic, bytes });
        Ok(())
    }

    /// `peer`'s note, or `None` if it is gone without one.
    fn read<T: DeserializeOwned>(
        &self,
        peer: usize,
        topic: u64,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<Option<T>> {
        let (mut stopwatch, mut has_warned) = (Stopwatch::start(Instant::now()), false);
        loop {
            let mut state = lock(&self.watch.state);
            if state.node.note(peer, topic).is_none() && state.node.departure(peer).is_none() {
                state = self.watch.wait_for_news(state);
            }
            let (is_over, is_gone) = (state.node.is_over(), state.node.departure(peer).is_some());
            if let Some(note) = state.node.note(peer, topic) {
                let message = || {
                    format!(
                        "rank {peer} and rank {} make communicators in different ways",
                        self.rank()
                    )
                };
                return postcard::from_bytes(note)
                    .map(Some)
                    .map_err(|_| Error::invalid_usage(message()));
            } else if is_gone && !is_over {
                return Ok(None);
            }
            drop(state);
            keep_waiting()?;
            if is_over {
                return Err(self.check().err().unwrap_or_else(Error::aborted));
            }
            let waited = stopwatch.read(Instant::now());
            let text = || {
                let (rank, name) = (self.rank(), self.cards()[peer].name(peer));
                format!(
                    "rank {rank} has waited {} for {name} to join in making a communicator",
                    seconds(waited)
                )
            };
            if self.watch.terms.timeout.is_some_and(|limit| waited > limit) {
                let error = Error::new(ErrorKind::Remote, text())
                    .within("ALLHANDS_TIMEOUT has passed")
                    .about(peer)
                    .because(Cause::RankLateOrStuck);
                self.raise(error.clone());
                return Err(error);
            } else if waited > LATE_AFTER && !std::mem::replace(&mut has_warned, true) {
                allhands_log::notice("watch", &with_advice(&text(), Cause::RankLateOrStuck));
            }
        }
    }
}
