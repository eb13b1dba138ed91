//! Whom a rank talks to, and whether they live.
//!
//! The ranks form a ring with chords of 4, 16, 64 and so on, so news reaches all in a few steps.
//! The ring closes round ranks that are gone or quiet, so the living stay connected.

use std::collections::BTreeSet;
use std::iter;
use std::time::Duration;

use super::message::{Departure, Fate, Message, Position};
use super::{Action, Node, Records};

const LONGEST_BEAT: Duration = Duration::from_secs(1);
/// A neighbour that misses this many heartbeats is dialled afresh, by all its addresses.
const QUIET_BEATS: u32 = 3;
/// A rank that closes its connection has died, unless there is another this soon.
const RELINK_PATIENCE: Duration = Duration::from_millis(500);

/// How long the goodbye of a rank that was never linked has to come by way of others.
const GOODBYE_PATIENCE: Duration = Duration::from_millis(150);

#[derive(Default)]
pub(super) struct Neighbour {
    pub(super) is_linked: bool,
    pub(super) heard: Duration,
    pub(super) position: Position,
    dialled: Duration,
    /// When it is to be buried for its closed connection or door.
    closed: Option<Duration>,
}

impl Neighbour {
    pub(super) fn linked() -> Self {
        Self { is_linked: true, ..Self::default() }
    }
}

/// The neighbours with which `rank` starts. It is theirs too.
pub(crate) fn first_neighbours(rank: usize, ranks: usize) -> BTreeSet<usize> {
    let steps = iter::successors(Some(1), |step| Some(step * 4)).take_while(|&step| step < ranks);
    steps.flat_map(|step| [(rank + step) % ranks, (rank + ranks - step) % ranks]).collect()
}

impl<R: Records> Node<R> {
    pub(super) fn link(&mut self, peer: usize) {
        if let Some(departure) = self.departure(peer) {
            let verdict = Action::Send(peer, Message::Gone(peer, *departure));
            return self.actions.extend([verdict, Action::HangUp(peer)]);
        }
        let neighbour = self.neighbours.entry(peer).or_default();
        (neighbour.is_linked, neighbour.heard, neighbour.closed) = (true, self.now, None);
        self.catch_up(peer);
    }

    pub(super) fn unlink(&mut self, peer: usize) {
        let Some(neighbour) = self.neighbours.get_mut(&peer) else { return };
        (neighbour.is_linked, neighbour.dialled) = (false, self.now);
        neighbour.closed = Some(self.now + RELINK_PATIENCE);
        self.actions.push(Action::Dial(peer));
    }

    /// A closed door proves a death only if a goodbye would have come over a link first.
    pub(super) fn be_refused(&mut self, peer: usize) {
        match self.neighbours.get_mut(&peer) {
            Some(Neighbour { is_linked: false, closed: closed @ None, .. }) => {
                *closed = Some(self.now + GOODBYE_PATIENCE)
            }
            _ => self.bury(peer, Fate::Died),
        }
    }

    pub(super) fn bury(&mut self, peer: usize, fate: Fate) {
        // The others may have carried on without this rank, which then must not recover alone.
        let fate = if self.was_away { Fate::Silent } else { fate };
        if let Some(&Neighbour { position, .. }) = self.neighbours.get(&peer) {
            self.depart(peer, Departure { fate, position, is_exact: false }, None);
            self.close_ring();
        }
    }

    pub(super) fn beat(&mut self) {
        self.last_beat = self.now;
        self.flood(Message::Beat(self.position()), None);
    }

    /// One broken path between two ranks must not pass for the death of either.
    pub(super) fn pulse(&mut self, rank: usize, count: u64, from: Option<usize>) {
        if count <= self.pulses.get(&rank).copied().unwrap_or(0) {
            return;
        }
        let is_doubt = count % 2 == 1;
        if is_doubt && rank == self.terms.rank {
            return self.pulse(rank, count + 1, None);
        }
        self.pulses.insert(rank, count);
        self.flood(Message::Pulse { rank, count }, from);
        if let Some(neighbour) = self.neighbours.get_mut(&rank).filter(|_| !is_doubt) {
            (neighbour.heard, neighbour.closed) = (self.now, None);
        }
    }

    pub(super) fn watch_neighbours(&mut self) {
        if self.now - self.last_beat >= self.beat_interval() {
            self.beat();
        }
        let (now, quiet_after) = (self.now, self.quiet_after());
        for peer in self.neighbours.keys().copied().collect::<Vec<_>>() {
            let Some(neighbour) = self.neighbours.get_mut(&peer) else { continue };
            let silence = now - neighbour.heard;
            let is_closed = neighbour.closed.is_some_and(|deadline| now > deadline);
            if (silence > quiet_after || !neighbour.is_linked)
                && now - neighbour.dialled > quiet_after
            {
                neighbour.dialled = now;
                self.actions.push(Action::Dial(peer));
            }
            match self.terms.dead_after {
                _ if is_closed => self.bury(peer, Fate::Died),
                Some(limit) if silence > limit => self.bury(peer, Fate::Silent),
                Some(limit) if silence > limit / 2 => {
                    self.pulse(peer, self.pulses.get(&peer).copied().unwrap_or(0) | 1, None);
                }
                _ => {}
            }
        }
        self.close_ring();
    }

    /// The neighbour that is nearest to `rank`, if any is nearer than this rank.
    pub(super) fn way_to(&self, rank: usize) -> Option<usize> {
        let distance =
            |from: usize| from.abs_diff(rank).min(self.terms.ranks - from.abs_diff(rank));
        let usable =
            self.neighbours.iter().filter(|(_, each)| each.is_linked && !self.is_quiet(each));
        let nearest = usable.map(|(peer, _)| *peer).min_by_key(|&peer| distance(peer));
        nearest.filter(|&peer| distance(peer) < distance(self.terms.rank))
    }

    /// Dials the next rank each way that is neither gone nor quiet, unless it is a neighbour.
    fn close_ring(&mut self) {
        let (rank, ranks) = (self.terms.rank, self.terms.ranks);
        for step in [1, ranks - 1] {
            let next = (1..ranks).map(|steps| (rank + steps * step) % ranks).find(|peer| {
                !self.gone.contains_key(peer)
                    && !self.neighbours.get(peer).is_some_and(|each| self.is_quiet(each))
            });
            if let Some(peer) = next.filter(|peer| !self.neighbours.contains_key(peer)) {
                let (heard, dialled) = (self.now, self.now);
                self.neighbours.insert(peer, Neighbour { heard, dialled, ..Neighbour::default() });
                self.actions.push(Action::Dial(peer));
            }
        }
    }

    fn is_quiet(&self, neighbour: &Neighbour) -> bool {
        self.now - neighbour.heard > self.quiet_after()
    }

    fn quiet_after(&self) -> Duration {
        QUIET_BEATS * self.beat_interval()
    }

    fn beat_interval(&self) -> Duration {
        self.terms
            .dead_after
            .map_or(LONGEST_BEAT, |limit| (limit / 8).clamp(super::TICK, LONGEST_BEAT))
    }
}
