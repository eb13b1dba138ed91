//! Hands one input to everything that reads what another process wrote, and to what acts on it.

use std::time::{Duration, Instant};

use allhands_core::Signature;

use crate::door::handshake::{Handshake, Step};
use crate::links::Frame;
use crate::node::message::Position;
use crate::node::{Event, Node, Records, Sample, TICK, Terms};
use crate::rendezvous::coordinator::{self, Coordinator};
use crate::rendezvous::{ToCoordinator, ToRank};
use crate::wire::{Decoder, Inbound};
use crate::{Card, Process, SealedId, Secret, UniqueId, agent};

const RANKS: usize = 8;

/// Panics only if there is a bug.
pub fn decode_everything(bytes: &[u8]) {
    shake_hands(bytes);
    coordinate(bytes);
    watch(bytes);
    messages::<ToRank>(bytes);
    let _ = postcard::from_bytes::<agent::Envelope>(bytes);
    let _ = postcard::from_bytes::<Card>(bytes);
    let _ = postcard::from_bytes::<SealedId>(bytes).map(|id| id.open(&Secret::of_phrase("")));
    let id = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
    let _ = UniqueId::from_bytes(&id).map(|id| id.to_bytes());
}

/// Random bytes seldom make frames, so they are read again with lengths of one byte.
fn messages<T: Inbound>(mut bytes: &[u8]) -> Vec<T> {
    let (mut raw, mut framed) = (Decoder::<T>::new(), Decoder::new());
    for piece in bytes.chunks(7) {
        raw.feed(piece);
        while let Ok(Some(_)) = raw.take() {}
    }
    let mut messages = Vec::new();
    while let Some((body, rest)) =
        bytes.split_first().and_then(|(&length, rest)| rest.split_at_checked(length.into()))
    {
        framed.feed(&[&(body.len() as u32).to_le_bytes(), body].concat());
        messages.extend(framed.take().ok().flatten());
        bytes = rest;
    }
    messages
}

/// Without the secret, no input is admitted.
fn shake_hands(bytes: &[u8]) {
    let secret = Secret::of_phrase("secret");
    let (guest, hello) = Handshake::of_guest(&secret, 0, 1);
    let mut greeted = Handshake::of_door(&secret, 0, 2);
    greeted.receive(&hello);
    for mut side in [Handshake::of_door(&secret, 0, 2), greeted, guest] {
        let mut rest = bytes;
        while let Some(piece) = rest.split_off(..side.wanted().min(rest.len()).clamp(1, 9)) {
            match side.receive(piece) {
                Step::Continue(_) => {}
                Step::Refuse(_) => break,
                Step::Accept(_) => panic!("a stranger was admitted"),
            }
        }
    }
}

fn coordinate(bytes: &[u8]) {
    let process = Process { host: String::new(), pid: 1, nonce: 1 };
    let (mut coordinator, now) = (Coordinator::new(process, Duration::ZERO), Instant::now());
    for (index, message) in messages::<ToCoordinator>(bytes).into_iter().enumerate() {
        coordinator.handle(coordinator::Event::Message(index as u64 % 3, message), now);
    }
    for event in [coordinator::Event::Tick, coordinator::Event::Closed(0)] {
        coordinator.handle(event, now);
    }
}

/// Looks up by index, as the real records do.
struct Tables([u64; RANKS]);

impl Records for Tables {
    fn position(&self, rank: usize) -> Option<Position> {
        (self.0[rank] == 0).then(Position::default)
    }

    fn collective(&self, number: u64) -> Option<Signature> {
        (number == 1).then(Signature::default)
    }

    fn transfers(&self, peer: usize, _: bool) -> u64 {
        self.0[peer]
    }

    fn name(&self, rank: usize) -> String {
        self.0[rank].to_string()
    }
}

fn watch(bytes: &[u8]) {
    let (limit, mut now) = (Some(8 * TICK), Instant::now());
    let terms = Terms {
        rank: 0,
        ranks: RANKS,
        on_gpu: bytes.len() % 2 == 1,
        dead_after: limit,
        timeout: limit,
    };
    let mut node = Node::new(terms, Tables([0, 0, 1, 1, 1, 1, 1, 1]), now);
    let send_to_rank_1 = Signature(1 << 9 | 8);
    let sample = Sample {
        progress: 0,
        calls: None,
        collective: Some((2, Signature::default())),
        transfers: vec![send_to_rank_1],
    };
    node.handle(Event::Survey, now);
    for (index, frame) in messages(bytes).into_iter().enumerate() {
        if let Frame::Message(message) = frame {
            node.handle(Event::Received([1, 4, 7][index % 3], message), now);
        }
        now += 2 * TICK;
        node.handle(Event::Tick(Some(sample.clone())), now);
    }
}

#[test]
fn random_input_breaks_nothing() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..2000 {
        let most = rng.choice([3, 9, 255]).unwrap();
        decode_everything(&(0..rng.usize(..200)).map(|_| rng.u8(..=most)).collect::<Vec<_>>());
    }
}
