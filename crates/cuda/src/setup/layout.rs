//! How an arena is divided, and how much of a GPU a call uses. All ranks come to the same figures.

use allhands_core::settings::Settings;
use allhands_net::{DEPTH, Geometries, Geometry};
use allhands_plan::{Cluster, Crossovers, Interconnect, NetworkKind, NetworkSpec, Profile};

use crate::abi::{self, LINK_DEPTH, LINKS, MAX_BLOCKS, MAX_STRIPES, PACKET_BYTES, SET_PACKETS};
use crate::setup::ll_limits::LlLimits;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The thread blocks that fill each kind of link. A block takes a whole multiprocessor from the program
/// for as long as it waits, so more only do harm. The first two are NCCL's counts.
const PCIE_BLOCKS: usize = 4;
const NVLINK_RING_BLOCKS: usize = 12;
const NVLINK_BLOCKS: usize = 32;
/// The same for the sends to one peer over PCIe, or the receives.
const PCIE_TRANSFER_BLOCKS: usize = 2;
/// A communicator does not know of the other ranks on its GPU. With this many blocks, four ranks can
/// each have two communicators waiting on an H100.
const SHARED_GPU_BLOCKS: usize = 16;
/// The communicators whose kernels fit on a GPU together. If those that are waiting fill it, they can
/// keep out the ones that their peers are waiting for.
const COMMUNICATORS_AT_ONCE: usize = 3;

/// The tile within a machine, unless there are few blocks.
const LOCAL_TILE: usize = 128 * KIB;
/// A step costs a block some microseconds of waits and fences, in which it moves nothing. Where no link hides
/// that, the tiles of all blocks together have this many bytes: the fewer the blocks, the longer their steps.
const TILES_OF_FEW_BLOCKS: usize = 4 * MIB;

/// What the second-level cache of an H100 can keep of tiles between their writing and their reading.
const CACHED_BYTES: usize = 14 * MIB;

/// What each block of a root must send or receive before zero-copy repays its exit barrier.
const ROOT_BYTES_FOR_ZERO_COPY: usize = 128 * KIB;

/// Across machines each block has channels of its own to every peer, which cost memory.
const MOST_NETWORK_BLOCKS: usize = 16;
const NETWORK_STRIPES: usize = 4;
/// The tile on a network of short latency, and the least for sends on any.
const NETWORK_TILE: usize = 64 * KIB;
/// An all-to-all opens a link to every rank, so only up to this many get longer tiles for their plans.
const MOST_RANKS_FOR_LONG_TILES: usize = 128;
/// Sends' tiles grow only while buffers for every rank's sends would stay within this.
const SEND_BUFFERS: usize = 512 * MIB;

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
    /// The most ranks on one GPU.
    pub(crate) sharers: usize,
}

impl Blocks {
    /// The blocks of a large call, if `usual` fill the links.
    fn wanted(&self, usual: usize) -> usize {
        if self.sharers > 1 {
            // No link bounds ranks that share a GPU, so the upper bound says what to use.
            let default = usual.min(SHARED_GPU_BLOCKS).min(self.resident / 2).max(self.fewest);
            return self.most.unwrap_or(default);
        }
        let default = usual.min(self.resident / COMMUNICATORS_AT_ONCE).max(self.fewest);
        self.most.map_or(default, |most| default.min(most))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) path: Path,
    /// Whether PCIe bounds the speed between GPUs.
    pub(crate) is_over_pcie: bool,
    /// Whether any two ranks are on one GPU.
    pub(crate) shares_gpus: bool,
    pub(crate) blocks: usize,
    pub(crate) fewest_blocks: usize,
    /// A queue of transfers needs a block, and two of those fit on a multiprocessor.
    pub(crate) most_queues: usize,
    pub(crate) tile_bytes: usize,
    /// The parallel links to each peer for sends and receives.
    stripes: usize,
    stripe_tile_bytes: usize,
    /// The size of a slot for sends to other machines.
    pub(crate) remote_stripe_tile_bytes: usize,
    peers: usize,
    is_one_machine: bool,
    ll: LlLimits,
    /// The bytes of all a rank's tiles in a step that stay cached, if ranks share a GPU.
    cached_bytes: Option<usize>,
}

/// What an executor on `cluster` would plan with, if each rank had a large GPU to itself.
pub fn profile(cluster: &Cluster, settings: &Settings) -> Profile {
    let (most, fewest) = (settings.most_blocks(), settings.fewest_blocks());
    Layout::new(cluster, Blocks { most, fewest, resident: 2 * MAX_BLOCKS, sharers: 1 })
        .profile(false)
}

impl Layout {
    /// An arena takes at most 62 MiB on a GPU, and 27 MiB on the host. A network that needs longer
    /// tiles adds up to 32 MiB on a GPU.
    pub(crate) fn new(cluster: &Cluster, bounds: Blocks) -> Self {
        let path = if cluster.allows_peer_access() { Path::Peer } else { Path::Host };
        let (for_local_links, is_over_pcie) = match cluster.interconnect() {
            Interconnect::Pcie if bounds.sharers == 1 => (PCIE_BLOCKS, true),
            Interconnect::NvLinkRing => (NVLINK_RING_BLOCKS, false),
            _ => (NVLINK_BLOCKS, false),
        };
        let peers =
            cluster.machines().iter().map(|machine| machine.ranks.len() - 1).fold(1, usize::max);
        let is_one_machine = cluster.machines().len() == 1;
        let (usual, most, longest_tile) = match cluster.network().kind {
            _ if is_one_machine => (for_local_links, MAX_BLOCKS, LOCAL_TILE),
            // TCP wants long messages, but an all-to-all opens a link to every rank.
            NetworkKind::Socket if cluster.ranks() <= 16 => (4, 8, 256 * KIB),
            NetworkKind::Socket => (8, MOST_NETWORK_BLOCKS, 64 * KIB),
            NetworkKind::Rdma => {
                (MOST_NETWORK_BLOCKS, MOST_NETWORK_BLOCKS, plan_tile_over_rdma(cluster))
            }
        };
        let is_rdma = !is_one_machine && cluster.network().kind == NetworkKind::Rdma;
        let stretch = if is_rdma && path == Path::Peer { longest_tile / NETWORK_TILE } else { 1 };
        let wanted = bounds.wanted(cluster.tuning().blocks.unwrap_or(usual.min(for_local_links)));
        let blocks = wanted.min(most).min(bounds.resident).min(256 / peers).max(1);
        let longest_tile = match is_one_machine && path == Path::Peer && !is_over_pcie {
            true => (TILES_OF_FEW_BLOCKS / blocks).clamp(longest_tile, MIB),
            false => longest_tile,
        };
        let stripes = (64 / peers).clamp(1, MAX_STRIPES);
        let budget = if path == Path::Peer { 16 * MIB } else { 5 * MIB };
        let share =
            |budget: usize, slots: usize, most: usize| (budget / slots).min(most) / KIB * KIB;
        let ll_budget = match path {
            _ if !is_one_machine => 0,
            Path::Peer if !is_over_pcie => 512 * KIB,
            _ => 32 * KIB,
        };
        let is_cached = is_one_machine && path == Path::Peer && bounds.sharers > 1;
        let tile_bytes =
            share(2 * budget * stretch, blocks * peers * LINKS * LINK_DEPTH, longest_tile);
        Self {
            path,
            is_over_pcie,
            shares_gpus: bounds.sharers > 1,
            blocks,
            fewest_blocks: bounds.fewest.min(blocks),
            most_queues: 2 * bounds.resident,
            tile_bytes,
            stripes,
            stripe_tile_bytes: share(budget, stripes * peers * LINK_DEPTH, 256 * KIB),
            remote_stripe_tile_bytes: if is_rdma {
                send_tile_over_rdma(cluster)
            } else {
                tile_bytes
            },
            peers,
            is_one_machine,
            ll: LlLimits::new(cluster.machines()[0].ranks.len(), blocks, ll_budget),
            cached_bytes: is_cached.then(|| CACHED_BYTES / bounds.sharers),
        }
    }

    /// What the planner may assume. Time-sliced ranks use no LL, and two-shot costs them another slice.
    pub(crate) fn profile(&self, is_time_sliced: bool) -> Profile {
        let crossovers = Crossovers {
            two_shot: match self.path {
                _ if self.peers == 1 => 8 * MIB,
                Path::Host if !is_time_sliced => 96 * KIB / self.peers,
                _ => 2 * MIB / self.peers,
            },
            ll_two_shot: if self.peers == 1 { usize::MAX } else { self.ll.one_shot_up_to / 2 + 1 },
            chain: if self.peers == 1 { usize::MAX } else { 8 * MIB },
            direct: if self.path == Path::Peer { 0 } else { usize::MAX },
            rooted_direct: ROOT_BYTES_FOR_ZERO_COPY * self.blocks / self.peers,
        };
        Profile {
            channels: self.fewest_blocks..=self.blocks,
            blocks: self.blocks,
            fewest_blocks: self.fewest_blocks,
            message_bytes: self.tile_bytes,
            // A time-sliced step costs a switch between processes, so its messages stay long.
            cached_bytes: self
                .cached_bytes
                .filter(|_| !is_time_sliced)
                .map(|all| all / (self.blocks * self.peers)),
            has_zero_copy: self.path == Path::Peer
                && !is_time_sliced
                && self.peers < abi::DIRECT_RANKS,
            is_over_pcie: self.is_over_pcie,
            is_through_host: self.path == Path::Host && self.is_one_machine && !is_time_sliced,
            is_time_sliced,
            network_depth: DEPTH,
            most_operands: abi::MAX_OPERANDS,
            crossovers: Some(crossovers),
            ll_one_shot_up_to: self.ll.one_shot_up_to,
            ll_two_shot_up_to: if is_time_sliced { 0 } else { self.ll.two_shot_up_to },
            ll_hop_up_to: if is_time_sliced { 0 } else { self.ll.hop_up_to },
            ..Profile::gpu()
        }
    }

    /// Plans have a channel for each link of each block, and sends one for each stripe.
    pub(crate) fn geometries(&self) -> Geometries {
        Geometries {
            two_way: Geometry { channels: self.blocks * LINKS, capacity: self.tile_bytes },
            one_way: Some(Geometry {
                channels: NETWORK_STRIPES,
                capacity: self.remote_stripe_tile_bytes,
            }),
            is_pooled: true,
        }
    }

    /// The sizes of an arena's parts: ports, stripe ports, LL packets, slots and stripe slots.
    /// Only the first three must start as zeros.
    fn parts(&self) -> [usize; 5] {
        let (ports, stripes) = (self.blocks * self.peers, self.stripes * self.peers);
        let parts = [
            ports * abi::PORT_BYTES,
            stripes * abi::STRIPE_PORT_BYTES,
            self.tuned_packet_bytes() + self.blocks * 2 * self.ll.plan_set_packets * PACKET_BYTES,
            ports * LINKS * LINK_DEPTH * self.tile_bytes,
            stripes * LINK_DEPTH * self.stripe_tile_bytes,
        ];
        parts.map(|bytes| bytes.next_multiple_of(4 * KIB))
    }

    /// The LL packets of sends and of the tuned forms, which come before those of plans.
    fn tuned_packet_bytes(&self) -> usize {
        (1 + self.blocks) * self.peers * 2 * SET_PACKETS * PACKET_BYTES
    }

    /// Where in an arena the LL packets of plans start, and how many make a set.
    pub(crate) fn ll_plan_packets(&self) -> (usize, usize) {
        (self.offset(2) + self.tuned_packet_bytes(), self.ll.plan_set_packets)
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
            packets_at: self.offset(2) as u32,
            tiles_at: self.offset(3) as u32,
            stripe_tiles_at: self.offset(4) as u32,
            tile_bytes: self.tile_bytes as u32,
            stripe_tile_bytes: self.stripe_tile_bytes as u32,
            stripes: self.stripes as u32,
            ..abi::Comm::default()
        }
    }

    /// The blocks that each of a launch's `queues` of transfers may take.
    pub(crate) fn most_blocks_per_queue(&self, queues: usize) -> usize {
        let most = if self.is_over_pcie { PCIE_TRANSFER_BLOCKS } else { self.blocks };
        (self.blocks / queues).min(most.max(self.fewest_blocks)).max(1)
    }

    /// The stripes and the tile of a send of `bytes`, which uses all stripes only if it is long.
    pub(crate) fn transfer_cut(&self, bytes: usize, is_local: bool) -> (usize, usize) {
        let (stripes, shortest, longest) = match is_local {
            true => (self.stripes, 16 * KIB, self.stripe_tile_bytes),
            false => (NETWORK_STRIPES, NETWORK_TILE, self.remote_stripe_tile_bytes),
        };
        // Each tile costs its block a fence, so there are no more than a send and a receive have blocks for.
        let tiles = if is_local { stripes.min(self.most_blocks_per_queue(2)) } else { stripes };
        (stripes, bytes.div_ceil(tiles).next_multiple_of(KIB).max(shortest).min(longest))
    }
}

/// The bytes that must be under way to fill `network`: its speed, times the time from a kernel's
/// filling a slot until it may do so again.
fn window(network: NetworkSpec) -> usize {
    let Profile { hop_nanos, proxy_nanos, .. } = Profile::gpu();
    let nanos = 2 * (network.latency_nanos as usize + (hop_nanos + proxy_nanos) as usize);
    nanos * network.megabits as usize / 8000
}

/// The tile with which a rank's blocks fill its NIC, if they all use that.
fn plan_tile_over_rdma(cluster: &Cluster) -> usize {
    let longest =
        if cluster.ranks() <= MOST_RANKS_FOR_LONG_TILES { 2 * NETWORK_TILE } else { NETWORK_TILE };
    Geometry::filling(window(cluster.network()), MOST_NETWORK_BLOCKS, NETWORK_TILE..=longest)
        .capacity
}

/// The tile with which one send fills a NIC.
fn send_tile_over_rdma(cluster: &Cluster) -> usize {
    let affordable = SEND_BUFFERS / (cluster.ranks().next_power_of_two() * NETWORK_STRIPES * DEPTH);
    let tiles = NETWORK_TILE..=affordable.min(512 * KIB);
    Geometry::filling(window(cluster.network()), NETWORK_STRIPES, tiles).capacity
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receive_from_each_of_1024_ranks_takes_a_mebibyte_whatever_the_latency() {
        let network = NetworkSpec {
            latency_nanos: 37_500,
            ..NetworkSpec::new(NetworkKind::Rdma, Some(400_000))
        };
        let buffer = |machines| {
            let cluster =
                Cluster::alike(machines, allhands_plan::Wiring::uniform(8), network).unwrap();
            let bounds = Blocks { most: None, fewest: 1, resident: 132, sharers: 1 };
            Layout::new(&cluster, bounds).geometries().one_way.unwrap().staging_bytes()
        };
        assert_eq!([2, 16, 128].map(buffer), [8 * MIB, 4 * MIB, MIB]);
    }

    #[test]
    fn the_root_of_a_gather_or_scatter_among_1024_ranks_takes_buffers_for_three_links() {
        use std::collections::BTreeSet;

        use allhands_core::Collective::{Gather, Scatter};
        use allhands_plan::{Algorithm, PlanKey, Planner, TileRef, Wiring};

        let settings = Settings::read(&allhands_core::settings::Source::default()).unwrap();
        for kind in [NetworkKind::Socket, NetworkKind::Rdma] {
            let network = NetworkSpec::new(kind, None);
            let cluster = Cluster::alike(128, Wiring::uniform(8), network).unwrap();
            let bounds = Blocks { most: None, fewest: 1, resident: 132, sharers: 1 };
            let layout = Layout::new(&cluster, bounds);
            let planner = Planner::new(&cluster, &settings, &layout.profile(false));
            for (collective, root) in [(Gather, 0), (Scatter, 0), (Gather, 24), (Scatter, 509)] {
                let mut peers = BTreeSet::new();
                for it in Algorithm::ALL.into_iter().filter(|&it| planner.may_run(it, collective)) {
                    let plan = planner.build(PlanKey::new(it, collective, root), 0, root);
                    let places = plan.moves().flat_map(|it| it.sources.iter().chain(&it.targets));
                    peers.extend(places.filter_map(|place| match *place {
                        TileRef::Link { peer, .. } if peer / 8 != root / 8 => Some(peer),
                        _ => None,
                    }));
                }
                assert!(peers.len() <= 3, "{collective} at {root}: {peers:?}");
            }
            assert!(2 * layout.geometries().two_way.staging_bytes() <= 16 * MIB);
        }
    }

    #[test]
    fn every_layout_keeps_its_budget() {
        for (path, budget) in [(Path::Peer, 62 * MIB), (Path::Host, 27 * MIB)] {
            for (ranks, most) in
                (1..=abi::MAX_RANKS).flat_map(|ranks| [0, 1, 7, 64, 999].map(|most| (ranks, most)))
            {
                let via_host = (path == Path::Host && ranks > 1).then_some((0, 1));
                let cluster = Cluster::single(ranks).with_pairs_via_host(via_host);
                let bounds = Blocks { most: Some(most), fewest: 64, resident: 132, sharers: 1 };
                let layout = Layout::new(&cluster, bounds);
                let budget = if ranks > 1 { budget } else { 62 * MIB };
                assert!(layout.arena_bytes() <= budget && layout.tile_bytes > 0, "{layout:?}");
                assert!(layout.transfer_cut(0, true).1 >= SET_PACKETS * abi::PACKET_PAYLOAD);
                assert!(layout.fewest_blocks <= layout.blocks && layout.blocks <= most.max(1));
            }
        }
    }
}
