//! How an arena is divided, and how much of a GPU a call uses. All ranks come to the same figures.

use allhands_core::settings::Settings;
use allhands_net::Geometry;
use allhands_plan::{Cluster, Crossovers, LANES, LINK_DEPTH, NetworkKind, Profile};

use crate::abi::{
    self, LINE_BYTES, LINE_PAYLOAD, LINES_PER_THREAD, MAX_BLOCKS, MAX_STRIPES, THREADS,
};
use crate::kernels::Grid;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Enough to fill NVLink, while most of the GPU is left to the program.
const DEFAULT_BLOCKS: usize = 32;

/// Across machines each block has channels of its own to every peer, which cost memory.
const MOST_NETWORK_BLOCKS: usize = 16;
const NETWORK_STRIPES: usize = 4;

/// Where the arenas are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Path {
    /// On the GPUs, which reach each other's memory.
    Peer,
    /// For some or all pairs of ranks, in pinned host memory.
    Host,
}

impl Path {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Peer => "GPU peer memory",
            Self::Host => "pinned host memory",
        }
    }
}

/// The bounds on a collective's thread blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    pub(crate) most: Option<usize>,
    pub(crate) fewest: usize,
    /// What fits on the GPU beside the ranks that share it. They wait for each other, so all
    /// their blocks must run at once.
    pub(crate) resident: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) path: Path,
    pub(crate) blocks: usize,
    pub(crate) fewest_blocks: usize,
    /// A queue of transfers needs a block, and two of those fit on a multiprocessor.
    pub(crate) most_queues: usize,
    pub(crate) tile_bytes: usize,
    stripes: usize,
    stripe_tile_bytes: usize,
    peers: usize,
    small_up_to: usize,
}

/// What an executor on `cluster` would plan with, if each rank had a large GPU to itself.
pub fn profile(cluster: &Cluster, settings: &Settings) -> Profile {
    let is_near = cluster.machines().iter().all(|machine| machine.wiring.allows_peer_access());
    let path = if is_near && !settings.p2p_disable { Path::Peer } else { Path::Host };
    let (most, fewest) = (settings.most_blocks(), settings.fewest_blocks());
    Layout::new(path, cluster, Blocks { most, fewest, resident: 2 * MAX_BLOCKS }).profile()
}

impl Layout {
    /// An arena takes at most 57 MiB on a GPU, and 25 MiB on the host.
    pub(crate) fn new(path: Path, cluster: &Cluster, bounds: Blocks) -> Self {
        let peers =
            cluster.machines().iter().map(|machine| machine.ranks.len() - 1).fold(1, usize::max);
        let is_alone = cluster.machines().len() == 1;
        let (usual, most, longest_tile) = match cluster.network().kind {
            _ if is_alone => (DEFAULT_BLOCKS, MAX_BLOCKS, 128 * KIB),
            // TCP wants long messages, but an all-to-all opens a link to every rank.
            NetworkKind::Socket if cluster.ranks() <= 16 => (4, 8, 256 * KIB),
            NetworkKind::Socket => (8, MOST_NETWORK_BLOCKS, 64 * KIB),
            NetworkKind::Rdma => (MOST_NETWORK_BLOCKS, MOST_NETWORK_BLOCKS, 64 * KIB),
        };
        // Half of what fits leaves room for another communicator.
        let wanted = bounds.most.unwrap_or(usual.min(bounds.resident / 2).max(bounds.fewest));
        let blocks = wanted.min(most).min(bounds.resident).min(256 / peers).max(1);
        let stripes = (64 / peers).clamp(1, MAX_STRIPES);
        let budget = if path == Path::Peer { 16 * MIB } else { 5 * MIB };
        let share =
            |budget: usize, slots: usize, most: usize| (budget / slots).min(most) / KIB * KIB;
        Self {
            path,
            blocks,
            fewest_blocks: bounds.fewest.min(blocks),
            most_queues: 2 * bounds.resident,
            tile_bytes: share(2 * budget, blocks * peers * LANES * LINK_DEPTH, longest_tile),
            stripes,
            stripe_tile_bytes: share(budget, stripes * peers * LINK_DEPTH, 256 * KIB),
            peers,
            small_up_to: match path {
                _ if !is_alone => 0,
                Path::Peer => 512 * KIB / peers,
                Path::Host => 32 * KIB / peers,
            },
        }
    }

    pub(crate) fn profile(&self) -> Profile {
        let crossovers = Crossovers {
            two_shot: if self.peers == 1 { 8 * MIB } else { 2 * MIB / self.peers },
            chain: if self.peers == 1 { usize::MAX } else { 8 * MIB },
            direct: if self.path == Path::Peer { 0 } else { usize::MAX },
        };
        Profile {
            channels: self.fewest_blocks..=self.blocks,
            blocks: self.blocks,
            message_bytes: self.tile_bytes,
            network_depth: allhands_net::DEPTH,
            most_operands: abi::MAX_OPERANDS,
            crossovers: Some(crossovers),
            low_latency_up_to: self.small_up_to,
            ..Profile::gpu()
        }
    }

    /// A channel for each lane of each block, and then the stripes for sends.
    pub(crate) fn geometry(&self) -> Geometry {
        Geometry {
            channels: self.first_network_stripe() + NETWORK_STRIPES,
            capacity: self.tile_bytes,
        }
    }

    pub(crate) fn first_network_stripe(&self) -> usize {
        self.blocks * LANES
    }

    /// The sizes of an arena's parts, in order. Only the first three must start as zeros.
    fn parts(&self) -> [usize; 5] {
        let (ports, stripes) = (self.blocks * self.peers, self.stripes * self.peers);
        let parts = [
            ports * abi::PORT_BYTES,
            stripes * abi::STRIPE_PORT_BYTES,
            ports * 2 * LINES_PER_THREAD * THREADS * LINE_BYTES,
            ports * LANES * LINK_DEPTH * self.tile_bytes,
            stripes * LINK_DEPTH * self.stripe_tile_bytes,
        ];
        parts.map(|bytes| bytes.next_multiple_of(4 * KIB))
    }

    fn offset(&self, part: usize) -> usize {
        self.parts()[..part].iter().sum()
    }

    pub(crate) fn arena_bytes(&self) -> usize {
        self.offset(5)
    }

    pub(crate) fn flag_bytes(&self) -> usize {
        self.offset(3)
    }

    /// The kernels' view of the layout, less the addresses and the rank.
    pub(crate) fn describe(&self) -> abi::Comm {
        abi::Comm {
            stripe_ports_at: self.offset(1) as u32,
            lines_at: self.offset(2) as u32,
            tiles_at: self.offset(3) as u32,
            stripe_tiles_at: self.offset(4) as u32,
            tile_bytes: self.tile_bytes as u32,
            stripe_tile_bytes: self.stripe_tile_bytes as u32,
            stripes: self.stripes as u32,
            ..abi::Comm::default()
        }
    }

    /// The launch of the kernel for small messages, if blocks of `bytes` are small.
    #[inline]
    pub(crate) fn small_grid(&self, bytes: usize) -> Option<Grid> {
        let lines = bytes.div_ceil(LINE_PAYLOAD);
        (bytes <= self.small_up_to && lines <= self.blocks * THREADS * LINES_PER_THREAD).then(
            || Grid {
                blocks: lines.div_ceil(THREADS / 2).min(self.blocks),
                threads: match lines.div_ceil(THREADS / 2) <= self.blocks {
                    true => lines.max(self.peers + 1).min(THREADS / 2).next_multiple_of(32),
                    false => THREADS,
                },
            },
        )
    }

    /// The thread blocks for a plan that handles `bytes`.
    pub(crate) fn blocks_for(&self, bytes: usize) -> usize {
        bytes.div_ceil(8 * KIB).clamp(self.fewest_blocks, self.blocks)
    }

    /// The stripes and the tile of a send of `bytes`, which spread it unless it is small.
    pub(crate) fn transfer_cut(&self, bytes: usize, is_local: bool) -> (usize, usize) {
        let (stripes, shortest, longest) = match is_local {
            true => (self.stripes, 16 * KIB, self.stripe_tile_bytes),
            false => (NETWORK_STRIPES, 64 * KIB, self.tile_bytes),
        };
        (stripes, bytes.div_ceil(stripes).next_multiple_of(KIB).max(shortest).min(longest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_keeps_its_budget_and_covers_its_small_messages() {
        for (path, budget) in [(Path::Peer, 57 * MIB), (Path::Host, 25 * MIB)] {
            for (ranks, most) in
                (1..=abi::MAX_RANKS).flat_map(|ranks| [0, 1, 7, 64, 999].map(|most| (ranks, most)))
            {
                let layout = Layout::new(
                    path,
                    &Cluster::single(ranks),
                    Blocks { most: Some(most), fewest: 4, resident: 132 },
                );
                assert!(layout.arena_bytes() <= budget && layout.tile_bytes > 0, "{layout:?}");
                assert!((1..=most.max(1)).contains(&layout.blocks_for(usize::MAX / 2)));
                for bytes in (0..20).flat_map(|power| [1 << power, (1 << power) + 1]) {
                    let Some(grid) = layout.small_grid(bytes) else { continue };
                    assert!(
                        grid.blocks <= layout.blocks && (ranks..=THREADS).contains(&grid.threads)
                    );
                    assert!(grid.blocks * grid.threads * LINES_PER_THREAD * LINE_PAYLOAD >= bytes);
                }
            }
        }
    }
}
