//! Plans in the form that the kernel interprets. All are made with the communicator, so that no
//! call has to copy anything to the GPU.

use allhands_core::{Collective, Pattern};
use allhands_plan::{Action, Algorithm, Move, Place, Plan, Shape, build, slice_bytes};

use crate::abi::{self, Operand, Program};

#[derive(Clone, Copy)]
pub(crate) struct Lowered {
    /// The index of its first operand.
    start: usize,
    steps: usize,
    width: usize,
    slices: usize,
    most_lag: usize,
    /// Whether its very first step receives.
    pub(crate) receives_first: bool,
}

impl Lowered {
    /// Cuts blocks of `bytes` into even tiles of at most `longest_tile` for `blocks` thread blocks.
    pub(crate) fn program(
        &self,
        operands: usize,
        bytes: usize,
        blocks: usize,
        longest_tile: usize,
    ) -> Program {
        let slice_bytes = slice_bytes(bytes, self.slices);
        let rounds = slice_bytes.div_ceil(blocks * longest_tile);
        Program {
            operands: operands + self.start * size_of::<Operand>(),
            slice_bytes,
            tile_bytes: slice_bytes.div_ceil(blocks * rounds).next_multiple_of(128) as u32,
            rounds: rounds as u32,
            iterations: (rounds + self.most_lag) as u32,
            steps: self.steps as u16,
            width: self.width as u16,
        }
    }
}

/// One rank's plans for every collective, algorithm and root.
pub(crate) struct Programs {
    /// By collective and algorithm, then by root.
    index: Vec<Vec<Lowered>>,
}

impl Programs {
    /// The plans, and the operands that they refer to.
    pub(crate) fn lower(rank: usize, ranks: usize) -> (Self, Vec<Operand>) {
        let (mut index, mut operands) = (Vec::new(), Vec::new());
        for &collective in Collective::ALL {
            let roots = 0..if Pattern::of(collective).is_rooted() { ranks } else { 1 };
            for algorithm in Algorithm::ALL {
                let roots = roots.clone().filter(|_| algorithm.serves(collective, ranks));
                let plans =
                    roots.map(|root| build(algorithm, Shape { collective, root, ranks }, rank));
                index.push(plans.map(|plan| lower(&plan, &mut operands)).collect());
            }
        }
        (Self { index }, operands)
    }

    pub(crate) fn get(
        &self,
        collective: Collective,
        algorithm: Algorithm,
        root: usize,
    ) -> &Lowered {
        &self.index[collective as usize * Algorithm::ALL.len() + algorithm as usize][root]
    }
}

fn lower(plan: &Plan, operands: &mut Vec<Operand>) -> Lowered {
    let steps: Vec<Vec<_>> =
        plan.steps.iter().map(|step| step.moves.iter().flat_map(encode).collect()).collect();
    let (start, width) = (operands.len(), steps.iter().map(Vec::len).max().unwrap_or(0));
    assert!(width <= abi::MAX_OPERANDS);
    for mut step in steps {
        step.resize(width, Operand::default());
        operands.extend(step);
    }
    let receives = |each: &Move| {
        each.lag == 0 && each.sources.iter().any(|place| matches!(place, Place::Link { .. }))
    };
    Lowered {
        start,
        steps: plan.steps.len(),
        width,
        slices: plan.slices,
        most_lag: plan.most_lag(),
        receives_first: plan.steps[0].moves.iter().any(receives),
    }
}

fn encode(each: &Move) -> impl Iterator<Item = Operand> {
    let action = match each.action {
        Action::Copy => 0,
        Action::Reduce { continues, finishes } => {
            abi::REDUCES
                | (u8::from(continues) * abi::CONTINUES)
                | (u8::from(finishes) * abi::FINISHES)
        }
    };
    let sources = each.sources.iter().map(move |place| (place, action));
    let targets = each.targets.iter().map(move |place| (place, action | abi::IS_TARGET));
    sources.chain(targets).map(|(place, action)| {
        let (place, rank, index) = match *place {
            Place::Input { rank, block } => (abi::INPUT, rank, block),
            Place::Output { rank, block } => (abi::OUTPUT, rank, block),
            Place::Link { peer, lane } => (abi::LINK, peer, lane),
        };
        Operand {
            place,
            rank: rank as u8,
            index: index as u8,
            slice: each.slice as u8,
            lag: each.lag as u8,
            action,
            sources: each.sources.len() as u8,
            targets: each.targets.len() as u8,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_cover_their_slices_within_their_slots_up_to_the_most_ranks() {
        for ranks in [1, 2, 3, abi::MAX_RANKS] {
            let (programs, _) = Programs::lower(ranks / 2, ranks);
            for lowered in programs.index.iter().filter_map(|roots| roots.last()) {
                for (bytes, blocks) in [(1, 1), (1, 64), (100_003, 7), (5 << 30, 32)] {
                    let program = lowered.program(0, bytes, blocks, 32 << 10);
                    assert!(
                        program.tile_bytes <= 32 << 10
                            && program.slice_bytes * lowered.slices >= bytes
                    );
                    assert!(
                        program.rounds as usize * blocks * program.tile_bytes as usize
                            >= program.slice_bytes
                    );
                }
            }
        }
    }
}
