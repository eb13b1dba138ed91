//! Runs any plan, step by step. Barriers are its caller's business.

use std::sync::Arc;

use allhands_plan::{Action, Move, Place, Plan, slice_bytes};

use crate::Progress;
use crate::arithmetic::{self, Source, Target};
use crate::endpoint::{Call, Endpoint};
use crate::offer::Buffers;

/// The tile of a plan without links: long enough to hide the polling, short enough to abort soon.
const DIRECT_TILE: usize = 256 << 10;

pub(crate) struct Interpreter {
    plan: Arc<Plan>,
    slice: usize,
    tile: usize,
    rounds: usize,
    iterations: usize,
    iteration: usize,
    step: usize,
}

impl Interpreter {
    /// # Safety
    /// The call's buffers must stay valid, and untouched by others, until the collective is over.
    /// So must those of peers that `plan` names, which `end.access` must have accepted.
    pub(crate) unsafe fn start(plan: Arc<Plan>, call: &Call<'_>, end: &mut Endpoint) -> Self {
        end.access.buffers[end.rank] =
            Buffers { input: call.request.input, output: call.request.output };
        let tile = if plan.entry_barrier {
            DIRECT_TILE
        } else {
            end.links[0][0].sender.slots().capacity()
        };
        let slice = slice_bytes(call.bytes, plan.slices);
        let rounds = slice.div_ceil(tile);
        Self {
            iterations: rounds + plan.most_lag(),
            plan,
            slice,
            tile,
            rounds,
            iteration: 0,
            step: 0,
        }
    }

    /// Runs one step if it can.
    pub(crate) fn poll(&mut self, call: &Call<'_>, end: &mut Endpoint) -> Progress {
        let moves = self.plan.steps[self.step].moves.iter();
        let active =
            moves.filter_map(|each| Some((each, each.round(self.iteration, self.rounds)?)));
        if !active.clone().all(|(each, _)| is_ready(each, end)) {
            return Progress::Blocked;
        }
        for (each, round) in active {
            let within = round * self.tile;
            let start = (each.slice * self.slice + within).min(call.bytes);
            run(each, start, self.tile.min(self.slice - within).min(call.bytes - start), call, end);
        }
        self.step = (self.step + 1) % self.plan.steps.len();
        self.iteration += usize::from(self.step == 0);
        if self.iteration == self.iterations { Progress::Done } else { Progress::Advanced }
    }
}

fn links(places: &[Place]) -> impl Iterator<Item = (usize, usize)> {
    places.iter().filter_map(|place| match *place {
        Place::Link { peer, lane } => Some((lane, peer)),
        _ => None,
    })
}

fn is_ready(each: &Move, end: &mut Endpoint) -> bool {
    links(&each.sources).all(|(lane, peer)| end.links[lane][peer].receiver.arrived().is_some())
        && links(&each.targets).all(|(lane, peer)| end.links[lane][peer].sender.vacant().is_some())
}

/// Runs a move that is ready, on `bytes` from `start` in each block.
fn run(each: &Move, start: usize, bytes: usize, call: &Call<'_>, end: &mut Endpoint) {
    let Endpoint { links: ends, access, operands, factors, ranks, .. } = end;
    let mut resolve = |place: &Place, writes: bool| match *place {
        Place::Input { rank, block } => {
            (rank, access.buffers[rank].input + block * call.bytes + start)
        }
        Place::Output { rank, block } => {
            (rank, access.buffers[rank].output + block * call.bytes + start)
        }
        Place::Link { peer, lane } => {
            let link = &mut ends[lane][peer];
            let index = if writes { link.sender.vacant() } else { link.receiver.arrived() };
            let slots = if writes { link.sender.slots() } else { link.receiver.slots() };
            (peer, slots.slot(index.expect("the move is ready")).payload(bytes))
        }
    };
    operands.clear();
    for place in &each.sources {
        let (origin, address) = resolve(place, false);
        operands.sources.push(Source { address, factor: factors[origin] });
    }
    for place in &each.targets {
        let streams = call.streams && !matches!(place, Place::Link { .. });
        operands.targets.push(Target { address: resolve(place, true).1, streams });
    }
    // SAFETY: the links gave their slots to this rank, `start`'s caller vouched for the buffers,
    // and the checker has shown that no other move touches these tiles meanwhile.
    unsafe {
        match each.action {
            Action::Copy => operands
                .targets
                .iter()
                .for_each(|&to| arithmetic::copy(operands.sources[0].address, to, bytes)),
            Action::Reduce { continues, finishes } => {
                operands.reduce(call, bytes, continues, if finishes { *ranks } else { 1 });
            }
        }
    }
    links(&each.sources).for_each(|(lane, peer)| ends[lane][peer].receiver.release());
    links(&each.targets).for_each(|(lane, peer)| ends[lane][peer].sender.publish());
}
