//! Which collectives are small enough to travel in lines, and how they are spread over a grid.

use allhands_core::Collective;
use allhands_plan::Algorithm;

use crate::abi::{BLOCK_LINES, LINE_PAYLOAD, SET_LINES, Spread, THREADS};
use crate::kernels::Grid;

/// The lines from all ranks that a thread block takes before a message gets another.
const QUICK_LINES: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Lines {
    ranks: usize,
    blocks: usize,
    pub(crate) one_shot_up_to: usize,
    /// For an all-reduce.
    pub(crate) two_shot_up_to: usize,
}

impl Lines {
    /// Lines double what is sent, so they are for calls in which a rank sends at most `budget`, or
    /// half as much again over two trips.
    pub(crate) fn new(ranks: usize, blocks: usize, budget: usize) -> Self {
        let most = |set: usize, budget: usize| {
            let lines = blocks * set.min(BLOCK_LINES / ranks.next_power_of_two());
            lines.min(budget / (ranks - 1).max(1) / LINE_PAYLOAD) * LINE_PAYLOAD
        };
        Self {
            ranks,
            blocks,
            one_shot_up_to: most(SET_LINES, budget),
            two_shot_up_to: most(SET_LINES / 2, budget * 3 / 4) * ranks,
        }
    }

    /// The launch of `algorithm`'s own kernel, if it has one and blocks of `bytes` are small enough.
    #[inline]
    pub(crate) fn spread(
        &self,
        algorithm: Algorithm,
        collective: Collective,
        bytes: usize,
    ) -> Option<(Grid, Spread)> {
        let lines = match (algorithm, collective) {
            (Algorithm::OneShot, _) if (1..=self.one_shot_up_to).contains(&bytes) => {
                bytes.div_ceil(LINE_PAYLOAD)
            }
            (Algorithm::TwoShot, Collective::AllReduce)
                if (1..=self.two_shot_up_to).contains(&bytes) =>
            {
                bytes.div_ceil(LINE_PAYLOAD * self.ranks)
            }
            _ => return None,
        };
        let share = |total: usize| total / self.ranks.next_power_of_two();
        let quick = lines.next_power_of_two().min(share(QUICK_LINES));
        let each = lines.div_ceil(self.blocks).next_power_of_two().max(quick);
        let workers = each.min(share(THREADS));
        // The greetings get warps of their own, while there are any left.
        let threads = self.ranks.next_multiple_of(32) + (workers * self.ranks).next_multiple_of(32);
        let grid = Grid { blocks: lines.div_ceil(each), threads: threads.max(each).min(THREADS) };
        let slice_bytes = (lines * LINE_PAYLOAD) as u32;
        Some((grid, Spread { lines_log: each.ilog2(), threads_log: workers.ilog2(), slice_bytes }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::MAX_RANKS;

    #[test]
    fn every_small_message_is_covered_and_fits_its_lines() {
        let shapes = (1..=MAX_RANKS).flat_map(|ranks| [1, 3, 16, 64].map(|blocks| (ranks, blocks)));
        for (ranks, blocks) in shapes {
            let small = Lines::new(ranks, blocks, 512 << 10);
            for (algorithm, most, slices, set) in [
                (Algorithm::OneShot, small.one_shot_up_to, 1, SET_LINES),
                (Algorithm::TwoShot, small.two_shot_up_to, ranks, SET_LINES / 2),
            ] {
                let spread = |bytes| small.spread(algorithm, Collective::AllReduce, bytes);
                assert!(spread(most + 1).is_none());
                for bytes in (0..20).flat_map(|power| [1 << power, (1 << power) + 1]) {
                    let bytes = most.min(bytes);
                    let (grid, spread) = spread(bytes).unwrap();
                    let (lines, workers) = (1 << spread.lines_log, 1 << spread.threads_log);
                    let slice = spread.slice_bytes as usize;
                    assert!(slice * slices >= bytes && grid.blocks * lines * LINE_PAYLOAD >= slice);
                    assert!(
                        grid.blocks <= blocks
                            && (workers * ranks..=THREADS).contains(&grid.threads)
                    );
                    assert!(lines <= set && lines * ranks <= BLOCK_LINES);
                    assert!(
                        lines <= workers * BLOCK_LINES / THREADS
                            && lines.min(THREADS) <= grid.threads
                    );
                }
            }
        }
    }
}
