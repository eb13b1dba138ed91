//! The algorithms. `docs/algorithms.md` gives their costs and where each wins.

use allhands_core::{Collective, Combine, Party, Pattern};

use crate::{Action, Move, Place, Plan, Step};

/// A way to run a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Every sender sends to every receiver.
    OneShot,
    /// Each rank reduces a slice, then sends it to every receiver.
    TwoShot,
    /// Data passes from each rank to the next.
    Ring,
    /// Ranks read and write each other's buffers, between two barriers.
    Direct,
}

impl Algorithm {
    /// Every algorithm, in the order of the discriminants.
    pub const ALL: [Algorithm; 4] = [Self::OneShot, Self::TwoShot, Self::Ring, Self::Direct];

    /// Whether it has a plan for `collective` on `ranks` ranks.
    pub fn serves(self, collective: Collective, ranks: usize) -> bool {
        use Collective::*;
        match self {
            Self::OneShot => true,
            Self::TwoShot => ranks > 1 && matches!(collective, AllReduce | Reduce),
            Self::Ring => ranks > 1 && !matches!(collective, AllToAll | Gather | Scatter),
            Self::Direct => ranks > 1,
        }
    }
}

/// All that a plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The collective.
    pub collective: Collective,
    /// Its root, or 0.
    pub root: usize,
    /// The number of ranks.
    pub ranks: usize,
}

/// `rank`'s plan.
///
/// # Panics
/// If `algorithm` does not [serve](Algorithm::serves) the shape.
pub fn build(algorithm: Algorithm, shape: Shape, rank: usize) -> Plan {
    assert!(algorithm.serves(shape.collective, shape.ranks), "no {algorithm:?} for {shape:?}");
    let Shape { collective, root, ranks } = shape;
    let view = View { pattern: Pattern::of(collective), root, ranks, rank };
    match algorithm {
        Algorithm::OneShot => view.one_shot(),
        Algorithm::TwoShot => view.two_shot(),
        Algorithm::Ring if view.pattern.is_rooted() => view.chain(),
        Algorithm::Ring => view.ring(),
        Algorithm::Direct => view.direct(),
    }
}

const REDUCE_ALL: Action = Action::Reduce { continues: false, finishes: true };

fn link(peer: usize) -> Place {
    Place::Link { peer, lane: 0 }
}

fn copy(source: Place, targets: Vec<Place>) -> Move {
    Move { action: Action::Copy, slice: 0, lag: 0, sources: vec![source], targets }
}

fn reduce(sources: Vec<Place>, targets: Vec<Place>) -> Move {
    Move { action: REDUCE_ALL, slice: 0, lag: 0, sources, targets }
}

fn one_step(slices: usize, mut moves: Vec<Move>) -> Plan {
    moves.retain(|each| !each.targets.is_empty());
    Plan { slices, entry_barrier: false, steps: vec![Step { moves }], exit_barrier: false }
}

fn step_by_step(slices: usize, moves: Vec<Move>) -> Plan {
    let steps = moves.into_iter().map(|only| Step { moves: vec![only] }).collect();
    Plan { slices, entry_barrier: false, steps, exit_barrier: false }
}

/// A collective as one rank sees it.
struct View {
    pattern: Pattern,
    root: usize,
    ranks: usize,
    rank: usize,
}

impl View {
    fn input(&self, block: usize) -> Place {
        Place::Input { rank: self.rank, block }
    }

    fn output(&self, block: usize) -> Place {
        Place::Output { rank: self.rank, block }
    }

    fn sends(&self) -> bool {
        self.pattern.senders.includes(self.rank, self.root)
    }

    fn receives(&self) -> bool {
        self.pattern.receivers.includes(self.rank, self.root)
    }

    fn behind(&self, distance: usize) -> usize {
        (self.rank + self.ranks - distance % self.ranks) % self.ranks
    }

    /// The members of `party`, starting with this rank so that ranks do not all pick one peer.
    fn members(&self, party: Party) -> impl Iterator<Item = usize> {
        let all = (0..self.ranks).map(|distance| (self.rank + distance) % self.ranks);
        all.filter(move |&member| party.includes(member, self.root))
    }

    fn peers(&self, party: Party) -> impl Iterator<Item = usize> {
        self.members(party).filter(|&member| member != self.rank)
    }

    /// Every rank's contribution in rank order, which fixes the order of a reduction.
    fn contributions(&self, block: usize) -> Vec<Place> {
        let from = |sender| if sender == self.rank { self.input(block) } else { link(sender) };
        (0..self.ranks).map(from).collect()
    }

    /// Copies this rank's input to `target` of each receiver that has one, reading it only once.
    fn distribute(&self, target: impl Fn(usize) -> Option<Place>) -> Vec<Move> {
        let receivers = self.members(self.pattern.receivers);
        match (self.sends(), self.pattern.split) {
            (false, _) => Vec::new(),
            (true, false) => vec![copy(self.input(0), receivers.filter_map(target).collect())],
            (true, true) => {
                receivers.map(|to| copy(self.input(to), target(to).into_iter().collect())).collect()
            }
        }
    }

    fn one_shot(&self) -> Plan {
        let pattern = self.pattern;
        let own_output = (!pattern.reduces()).then(|| self.output(pattern.block_from(self.rank)));
        let mut moves =
            self.distribute(|to| if to == self.rank { own_output } else { Some(link(to)) });
        if self.receives() && pattern.reduces() {
            let sources = self.contributions(pattern.block_for(self.rank));
            moves.push(Move { lag: 1, ..reduce(sources, vec![self.output(0)]) });
        } else if self.receives() {
            moves.extend(self.peers(pattern.senders).map(|from| Move {
                lag: 1,
                ..copy(link(from), vec![self.output(pattern.block_from(from))])
            }));
        }
        one_step(1, moves)
    }

    fn two_shot(&self) -> Plan {
        let result = |peer| Place::Link { peer, lane: 1 };
        let scatter = |peer| Move { slice: peer, ..copy(self.input(0), vec![link(peer)]) };
        let gather =
            |peer| Move { slice: peer, lag: 2, ..copy(result(peer), vec![self.output(0)]) };
        let target = |to| if to == self.rank { self.output(0) } else { result(to) };
        let targets = self.members(self.pattern.receivers).map(target).collect();

        let mut moves: Vec<_> = self.peers(Party::All).map(scatter).collect();
        moves.push(Move { slice: self.rank, lag: 1, ..reduce(self.contributions(0), targets) });
        if self.receives() {
            moves.extend(self.peers(Party::All).map(gather));
        }
        one_step(self.ranks, moves)
    }

    /// Reduce-scatter, all-gather, or the one after the other on slices of an all-reduce.
    fn ring(&self) -> Plan {
        let Self { pattern, ranks, rank, .. } = *self;
        let (previous, next) = (link(self.behind(1)), link(self.behind(ranks - 1)));
        let gathers = !pattern.split;
        let sliced = gathers && pattern.reduces();
        let slice_and_block = |part| if sliced { (part, 0) } else { (0, part) };
        let onward = |more: bool| more.then_some(next);
        let mut moves = Vec::new();

        if pattern.reduces() {
            for hop in 0..ranks {
                let (slice, block) = slice_and_block(self.behind(hop + 1));
                let finishes = hop == ranks - 1;
                let targets = [finishes.then(|| self.output(0)), onward(gathers || !finishes)];
                let targets = targets.into_iter().flatten().collect();
                moves.push(Move { slice, ..self.relay(hop, self.input(block), targets) });
            }
        } else {
            moves.push(copy(self.input(0), vec![self.output(rank), next]));
        }
        for hop in (1..ranks).filter(|_| gathers) {
            let (slice, block) = slice_and_block(self.behind(hop));
            let targets = [self.output(block)].into_iter().chain(onward(hop < ranks - 1));
            moves.push(Move { slice, ..copy(previous, targets.collect()) });
        }
        step_by_step(if sliced { ranks } else { 1 }, moves)
    }

    /// The ring, cut open at the root.
    fn chain(&self) -> Plan {
        let ranks = self.ranks;
        let first = self.root + usize::from(self.pattern.reduces());
        let hop = (self.rank + ranks - first) % ranks;
        let next = (hop < ranks - 1).then(|| link(self.behind(ranks - 1)));
        let targets = self.receives().then(|| self.output(0)).into_iter().chain(next).collect();
        let only = if self.pattern.reduces() || hop == 0 {
            self.relay(hop, self.input(0), targets)
        } else {
            copy(link(self.behind(1)), targets)
        };
        step_by_step(1, vec![only])
    }

    /// Adds `own` to a reduction that has made `hop` hops round the ring.
    fn relay(&self, hop: usize, own: Place, targets: Vec<Place>) -> Move {
        if hop == 0 {
            return copy(own, targets);
        }
        let action = Action::Reduce { continues: hop > 1, finishes: hop == self.ranks - 1 };
        Move { action, ..reduce(vec![link(self.behind(1)), own], targets) }
    }

    fn direct(&self) -> Plan {
        let pattern = self.pattern;
        let plan = if pattern.combine == Combine::Concatenate {
            let block = self.rank;
            one_step(1, self.distribute(|rank| Some(Place::Output { rank, block })))
        } else {
            // Each rank makes one output, or if all outputs are alike, one slice of them all.
            let block = pattern.block_for(self.rank);
            let senders = pattern.senders.ranks(self.root, self.ranks);
            let sources = senders.map(|rank| Place::Input { rank, block }).collect();
            let action = if pattern.reduces() { REDUCE_ALL } else { Action::Copy };
            let own = Move { action, slice: 0, lag: 0, sources, targets: vec![self.output(0)] };
            if pattern.split {
                one_step(1, vec![own])
            } else {
                let receivers = self.members(pattern.receivers);
                let targets = receivers.map(|rank| Place::Output { rank, block: 0 }).collect();
                one_step(self.ranks, vec![Move { slice: self.rank, targets, ..own }])
            }
        };
        Plan { entry_barrier: true, exit_barrier: true, ..plan }
    }
}
