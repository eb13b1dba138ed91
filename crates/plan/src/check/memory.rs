//! The ranks' buffers as the checker sees them: symbolic values, and who touched them when.

use std::collections::HashMap;

use allhands_core::Pattern;

use super::{Flaw, Placement};
use crate::{Place, Shape};

/// For each rank, the last of its events that is known to have happened.
pub(super) type Clock = Vec<usize>;

/// The time at which a rank enters the call; until then its buffers belong to its caller.
pub(super) const ENTRY: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    pub(super) slice: usize,
    pub(super) round: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Raw,
    Partial,
    Finished,
}

/// Inputs, each a rank and a block, in the order in which they were folded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Value {
    pub(super) terms: Vec<(usize, usize)>,
    pub(super) stage: Stage,
}

/// One run of one move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Access {
    pub(super) rank: usize,
    pub(super) time: usize,
    pub(super) index: usize,
}

impl Access {
    fn precedes(self, later: Access, clock: &Clock) -> bool {
        let same_step = (self.rank, self.time) == (later.rank, later.time);
        if same_step { self.index == later.index } else { self.time <= clock[self.rank] }
    }
}

struct Cell {
    owner: usize,
    value: Option<Value>,
    write: Access,
    reads: Vec<Access>,
}

pub(super) struct Memory {
    shape: Shape,
    pattern: Pattern,
    placement: Placement,
    cells: HashMap<(Place, Tile), Cell>,
}

impl Memory {
    pub(super) fn new(shape: Shape, placement: Placement, tiles: &[Tile]) -> Self {
        let pattern = Pattern::of(shape.collective);
        let mut memory = Self { shape, pattern, placement, cells: HashMap::new() };
        let outputs =
            memory.outputs().map(|(rank, block)| (rank, Place::Output { rank, block }, None));
        let inputs = pattern.senders.ranks(shape.root, shape.ranks).flat_map(|rank| {
            (0..pattern.input_blocks(shape.ranks)).map(move |block| {
                let value = Value { terms: vec![(rank, block)], stage: Stage::Raw };
                (rank, Place::Input { rank, block }, Some(value))
            })
        });
        // Inputs come last, so that in place they replace the outputs that they overlap.
        for (owner, place, value) in outputs.chain(inputs).collect::<Vec<_>>() {
            let write = Access { rank: owner, time: ENTRY, index: 0 };
            for &tile in tiles {
                let cell = Cell { owner, value: value.clone(), write, reads: Vec::new() };
                memory.cells.insert((memory.resolve(place), tile), cell);
            }
        }
        memory
    }

    fn outputs(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let blocks = self.pattern.output_blocks(self.shape.ranks);
        let receivers = self.pattern.receivers.ranks(self.shape.root, self.shape.ranks);
        receivers.flat_map(move |rank| (0..blocks).map(move |block| (rank, block)))
    }

    /// Whether `place` is part of a buffer that the collective uses.
    pub(super) fn holds(&self, place: Place) -> bool {
        let (Shape { root, ranks, .. }, pattern) = (self.shape, self.pattern);
        let (party, blocks, rank, block) = match place {
            Place::Input { rank, block } => {
                (pattern.senders, pattern.input_blocks(ranks), rank, block)
            }
            Place::Output { rank, block } => {
                (pattern.receivers, pattern.output_blocks(ranks), rank, block)
            }
            Place::Link { .. } => return false,
        };
        rank < ranks && party.includes(rank, root) && block < blocks
    }

    /// The one name of a place that has two when the call is in place.
    fn resolve(&self, place: Place) -> Place {
        let offsets = |rank| self.pattern.in_place_blocks(rank);
        match (self.placement, place) {
            (Placement::InPlace, Place::Input { rank, block }) => {
                Place::Output { rank, block: block + offsets(rank).0 }
            }
            (Placement::InPlace, Place::Output { rank, block }) => {
                Place::Output { rank, block: block + offsets(rank).1 }
            }
            _ => place,
        }
    }

    fn cell(&mut self, place: Place, tile: Tile) -> &mut Cell {
        let key = (self.resolve(place), tile);
        self.cells.get_mut(&key).expect("moves are validated before they run")
    }

    pub(super) fn read(
        &mut self,
        place: Place,
        tile: Tile,
        by: Access,
        clock: &Clock,
    ) -> Result<Value, Flaw> {
        let cell = self.cell(place, tile);
        if !cell.write.precedes(by, clock) {
            return Err(Flaw::Race(place));
        }
        cell.reads.push(by);
        cell.value.clone().ok_or(Flaw::WrongResult(place))
    }

    pub(super) fn write(
        &mut self,
        place: Place,
        tile: Tile,
        value: Value,
        by: Access,
        clock: &Clock,
    ) -> Result<(), Flaw> {
        let cell = self.cell(place, tile);
        if !cell.reads.iter().chain([&cell.write]).all(|earlier| earlier.precedes(by, clock)) {
            return Err(Flaw::Race(place));
        }
        (cell.value, cell.write, cell.reads) = (Some(value), by, Vec::new());
        Ok(())
    }

    /// Checks that no rank returns, at its final clock, while its buffers may still be in use.
    pub(super) fn check_release(&self, clocks: &[Clock]) -> Result<(), Flaw> {
        let in_use = |cell: &Cell| {
            let mut accesses = cell.reads.iter().chain([&cell.write]);
            accesses.any(|access| access.time > clocks[cell.owner][access.rank])
        };
        match self.cells.iter().find(|(_, cell)| in_use(cell)) {
            Some(((place, _), _)) => Err(Flaw::Race(*place)),
            None => Ok(()),
        }
    }

    pub(super) fn check_results(&mut self, tile: Tile) -> Result<(), Flaw> {
        let (Shape { root, ranks, .. }, pattern) = (self.shape, self.pattern);
        let stage = if pattern.reduces() { Stage::Finished } else { Stage::Raw };
        let mut orders = HashMap::new();
        for (rank, block) in self.outputs() {
            let place = Place::Output { rank, block };
            let senders = pattern.senders.ranks(root, ranks);
            let senders = senders.filter(|&sender| pattern.block_from(sender) == block);
            let expected: Vec<_> =
                senders.map(|sender| (sender, pattern.block_for(rank))).collect();
            let value = self.cell(place, tile).value.clone().ok_or(Flaw::WrongResult(place))?;
            let mut sorted = value.terms.clone();
            sorted.sort_unstable();
            if sorted != expected || value.stage != stage {
                return Err(Flaw::WrongResult(place));
            }
            if *orders.entry(expected).or_insert_with(|| value.terms.clone()) != value.terms {
                return Err(Flaw::Divergent(place));
            }
        }
        Ok(())
    }
}
