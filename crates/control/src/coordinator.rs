//! The rendezvous as a state machine: it admits ranks, then runs rounds of all-gather among them.
//! It is handed events and the time, and owns no socket.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allhands_core::{Cause, Error, ErrorKind, Signature};

use crate::wire::{ToCoordinator, ToRank};

pub(crate) type ConnectionId = u64;

pub(crate) enum Event {
    Message(ConnectionId, ToCoordinator),
    Closed(ConnectionId),
    Broken(Error),
}

#[derive(Debug)]
pub(crate) enum Action {
    Send(Vec<ConnectionId>, ToRank),
    Close(ConnectionId),
}

/// What the first rank to arrive said, and all others must repeat.
struct Terms {
    first: usize,
    version: String,
    ranks: usize,
}

pub(crate) struct Coordinator {
    token: u128,
    /// How long a failed rendezvous stays open to tell late ranks why.
    linger: Duration,
    terms: Option<Terms>,
    arrivals: usize,
    present: BTreeMap<ConnectionId, usize>,
    entries: BTreeMap<usize, Vec<u8>>,
    first_to_leave: Option<usize>,
    failure: Option<(Error, Instant)>,
}

impl Coordinator {
    pub(crate) fn new(token: u128, linger: Duration) -> Self {
        let (present, entries) = Default::default();
        Self {
            token,
            linger,
            terms: None,
            arrivals: 0,
            present,
            entries,
            first_to_leave: None,
            failure: None,
        }
    }

    /// Whether more ranks may still come.
    pub(crate) fn is_admitting(&self, now: Instant) -> bool {
        self.terms.as_ref().is_none_or(|terms| self.arrivals < terms.ranks)
            && self.failure.as_ref().is_none_or(|(_, at)| now < *at + self.linger)
    }

    pub(crate) fn is_over(&self, now: Instant) -> bool {
        !self.is_admitting(now) && self.present.is_empty()
    }

    pub(crate) fn handle(&mut self, event: Event, now: Instant) -> Option<Action> {
        let outcome = match event {
            Event::Message(from, ToCoordinator::Hello { token, version, rank, ranks }) => {
                if token != self.token || self.present.contains_key(&from) {
                    return Some(Action::Close(from));
                }
                let admitted = self.admit(from, version, rank, ranks);
                if let Some((error, _)) = &self.failure {
                    return Some(Action::Send(vec![from], ToRank::Failed(error.clone())));
                }
                admitted
            }
            Event::Message(from, _) if !self.present.contains_key(&from) => {
                return Some(Action::Close(from));
            }
            Event::Message(from, ToCoordinator::Entry(entry)) => {
                self.entries.insert(self.present[&from], entry);
                Ok(())
            }
            Event::Message(_, ToCoordinator::Fail(error)) | Event::Broken(error) => Err(error),
            Event::Closed(from) => {
                self.first_to_leave = self.first_to_leave.or(self.present.remove(&from));
                Ok(())
            }
        };
        if self.failure.is_some() {
            return None;
        }
        let message = outcome.and_then(|()| self.finish_round()).unwrap_or_else(|error| {
            self.failure = Some((error.clone(), now));
            Some(ToRank::Failed(error))
        })?;
        Some(Action::Send(self.present.keys().copied().collect(), message))
    }

    fn admit(
        &mut self,
        from: ConnectionId,
        version: String,
        rank: usize,
        ranks: usize,
    ) -> Result<(), Error> {
        let taken = self.present.values().any(|&other| other == rank);
        self.present.insert(from, rank);
        self.arrivals += 1;
        let terms =
            self.terms.get_or_insert(Terms { first: rank, version: version.clone(), ranks });
        let Terms { first, version: first_version, ranks: first_ranks } = &*terms;
        let refuse = |message: String| Error::invalid_usage(message).about(rank);
        if version != *first_version {
            let message = format!(
                "rank {rank} runs allhands {version}, but rank {first} runs {first_version}"
            );
            Err(refuse(message).because(Cause::NcclVersionMismatch))
        } else if ranks != *first_ranks {
            Err(refuse(format!(
                "rank {rank} expects {ranks} ranks, but rank {first} expects {first_ranks}"
            )))
        } else if rank >= ranks || ranks > Signature::MAX_RANKS {
            Err(refuse(format!("there is no rank {rank} of {ranks}")))
        } else if taken {
            Err(refuse(format!("two callers claim to be rank {rank}")))
        } else {
            Ok(())
        }
    }

    /// Leaving is a failure only while others need a round: all leave after the last one.
    fn finish_round(&mut self) -> Result<Option<ToRank>, Error> {
        if let Some(rank) = self.first_to_leave.filter(|_| !self.entries.is_empty()) {
            let error = Error::new(ErrorKind::Remote, format!("rank {rank} ended during start-up"));
            return Err(error.about(rank).because(Cause::PeerDiedFirst));
        }
        let complete = self.terms.as_ref().is_some_and(|terms| self.entries.len() == terms.ranks);
        Ok(complete
            .then(|| ToRank::Entries(std::mem::take(&mut self.entries).into_values().collect())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINGER: Duration = Duration::from_secs(60);

    fn hello(from: ConnectionId, rank: usize, ranks: usize, version: &str) -> Event {
        Event::Message(
            from,
            ToCoordinator::Hello { token: 7, version: version.into(), rank, ranks },
        )
    }

    fn entry(from: ConnectionId) -> Event {
        Event::Message(from, ToCoordinator::Entry(vec![from as u8]))
    }

    fn actions(
        events: impl IntoIterator<Item = Event>,
        now: Instant,
    ) -> (Coordinator, Vec<Action>) {
        let mut coordinator = Coordinator::new(7, LINGER);
        let actions =
            events.into_iter().filter_map(|event| coordinator.handle(event, now)).collect();
        (coordinator, actions)
    }

    #[test]
    fn entries_come_back_in_rank_order_whoever_arrives_first() {
        let now = Instant::now();
        let events = [
            hello(5, 1, 2, "1"),
            entry(5),
            hello(6, 0, 2, "1"),
            entry(6),
            Event::Closed(5),
            Event::Closed(6),
        ];
        let (coordinator, actions) = actions(events, now);
        assert!(
            matches!(&actions[..], [Action::Send(to, ToRank::Entries(all))] if *to == [5, 6] && *all == [[6], [5]])
        );
        assert!(coordinator.is_over(now));
    }

    #[test]
    fn a_stranger_disturbs_nobody() {
        let stranger = ToCoordinator::Hello { token: 8, version: "1".into(), rank: 0, ranks: 9 };
        let events = [
            Event::Message(1, stranger),
            entry(2),
            Event::Closed(1),
            hello(3, 0, 1, "1"),
            entry(3),
        ];
        let (_, actions) = actions(events, Instant::now());
        assert!(matches!(
            &actions[..],
            [Action::Close(1), Action::Close(2), Action::Send(_, ToRank::Entries(_))]
        ));
    }

    #[test]
    fn disagreement_fails_everyone_with_the_reason() {
        for (second, reason) in [
            (hello(2, 1, 3, "2"), "rank 1 runs allhands 2, but rank 0 runs 1"),
            (hello(2, 1, 4, "1"), "rank 1 expects 4 ranks, but rank 0 expects 3"),
            (hello(2, 0, 3, "1"), "two callers claim to be rank 0"),
        ] {
            let (_, actions) = actions([hello(1, 0, 3, "1"), second], Instant::now());
            let [Action::Send(to, ToRank::Failed(error))] = &actions[..] else {
                panic!("{actions:?}")
            };
            assert!(*to == [1, 2] && error.to_string().starts_with(reason), "{error}");
        }
    }

    #[test]
    fn late_ranks_learn_who_died_until_the_rendezvous_gives_up() {
        let now = Instant::now();
        let events = [
            hello(1, 2, 3, "1"),
            entry(1),
            Event::Closed(1),
            hello(2, 0, 3, "1"),
            Event::Closed(2),
        ];
        let (coordinator, actions) = actions(events, now);
        let Some(Action::Send(to, ToRank::Failed(error))) = actions.last() else {
            panic!("{actions:?}")
        };
        assert_eq!((&to[..], error.peer(), error.kind()), (&[2][..], Some(2), ErrorKind::Remote));
        assert!(!coordinator.is_over(now + LINGER / 2) && coordinator.is_over(now + LINGER));
    }
}
