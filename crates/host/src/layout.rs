//! How a communicator's shared memory is divided.

use allhands_bootstrap::Machines;
use allhands_net::{DEPTH, Geometries, Geometry, Way};
use allhands_plan::{Cluster, Crossovers, LINK_DEPTH, LINKS, Profile};
use allhands_shm::{Board, Duplex, Lease, SlotAllocator, Slots};
use allhands_sys::Mapping;

use crate::links::LinkSet;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The messages that a link for sends holds.
pub(crate) const TRANSFER_DEPTH: usize = 4;

/// The sizes that depend on the number of ranks. They bound a rank's share to 8 MiB.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentLayout {
    /// The ranks on this machine.
    ranks: usize,
    /// Bytes in a slot of the board.
    board: usize,
    /// Bytes in a slot of a plan's link.
    pub(crate) plan: usize,
    /// Bytes in a slot of a link for sends within the machine.
    pub(crate) transfer: usize,
    /// Bytes in a slot of a link over the network.
    network: usize,
    /// The same for a one-way link, if sends have links of their own.
    one_way: Option<usize>,
    /// The size of an output from which it is written with non-temporal stores.
    pub(crate) non_temporal_from: usize,
}

/// One rank's handles on the parts of the segment.
pub(crate) struct SegmentParts {
    pub(crate) board: Board<Slots>,
    pub(crate) lease: Lease<Slots>,
    pub(crate) plan_links: [LinkSet<LINK_DEPTH>; LINKS],
    pub(crate) transfer_links: LinkSet<TRANSFER_DEPTH>,
    /// A flag for each ordered pair of ranks.
    pub(crate) signals: Slots,
}

/// What an executor on `cluster` would plan with.
pub fn profile(cluster: &Cluster) -> Profile {
    let machines = Machines::new(0, (0..cluster.ranks()).map(|rank| cluster.seat(rank).0));
    SegmentLayout::new(&machines, false).profile()
}

impl SegmentLayout {
    /// With `crowded`, every round costs a context switch for each rank, so rounds are made large.
    pub(crate) fn new(machines: &Machines, crowded: bool) -> Self {
        let share = |budget: usize, slots: usize| budget / slots / 128 * 128;
        let sizes = machines.all().iter().map(Vec::len);
        let (ranks, most) = (machines.local().len(), sizes.clone().fold(1, usize::max));
        // An all-to-all opens a link to every rank, so slots shrink as the communicator grows.
        let network =
            (4 * MIB / sizes.sum::<usize>().next_power_of_two()).clamp(64 * KIB, 256 * KIB);
        let transfer = share(3 * MIB, ranks * TRANSFER_DEPTH).min(128 * KIB);
        let (board, plan) = match machines.all().len() {
            1 => (
                if crowded { MIB } else { (256 * KIB * (ranks - 1)).clamp(256 * KIB, MIB) },
                share(2 * MIB, ranks * LINKS * LINK_DEPTH).min(128 * KIB),
            ),
            _ => (0, share(4 * MIB, most * LINKS * LINK_DEPTH).min(network)),
        };
        Self {
            ranks,
            board,
            plan,
            transfer,
            network,
            one_way: None,
            non_temporal_from: (32 * MIB / ranks.max(2)).max(4 * MIB),
        }
    }

    /// The layout for a network that pins its buffers. If a two-way link to each of `ranks` would exceed
    /// `budget`, sends get one-way links, whose receive buffers together keep to it as far as they can.
    pub(crate) fn pinning(self, ranks: usize, budget: usize) -> Self {
        let is_over = 2 * self.geometries().two_way.staging_bytes() * ranks > budget;
        let share = budget / DEPTH / ranks.next_power_of_two() / KIB * KIB;
        Self { one_way: is_over.then(|| share.clamp(16 * KIB, self.network)), ..self }
    }

    /// Bytes in a slot of a link for sends over the network.
    #[inline]
    pub(crate) fn remote_transfer(&self) -> usize {
        self.one_way.unwrap_or(self.network)
    }

    /// The way of the links on which transfers from other machines come.
    pub(crate) fn transfer_way(&self) -> Way {
        if self.one_way.is_some() { Way::In } else { Way::Both }
    }

    pub(crate) fn profile(&self) -> Profile {
        let crossovers = Crossovers {
            ll_two_shot: usize::MAX,
            two_shot: if self.ranks == 2 {
                32 * KIB
            } else {
                (32 * KIB / self.ranks).clamp(KIB, 8 * KIB)
            },
            chain: usize::MAX,
            direct: 16 * KIB,
            rooted_direct: 0,
        };
        let (message_bytes, network_depth) = (self.plan, DEPTH);
        Profile {
            crossovers: Some(crossovers),
            tuned_message_bytes: Some(self.board),
            message_bytes,
            network_depth,
            ..Profile::host()
        }
    }

    /// A two-way link has a channel for each link of a plan, and then one for sends unless they have links
    /// of their own. A call ends only when its messages have left, so those may not wait for a shared buffer.
    pub(crate) fn geometries(&self) -> Geometries {
        let channels = LINKS + usize::from(self.one_way.is_none());
        Geometries {
            two_way: Geometry { channels, capacity: self.network },
            one_way: self.one_way.map(|capacity| Geometry { channels: 1, capacity }),
            is_pooled: false,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        let pair = LINKS * SlotAllocator::bytes_for(LINK_DEPTH, self.plan)
            + SlotAllocator::bytes_for(TRANSFER_DEPTH, self.transfer);
        SlotAllocator::bytes_for(Board::<Slots>::slots_for(self.ranks), self.board)
            + SlotAllocator::bytes_for(self.ranks, 0)
            + self.ranks * self.ranks * pair
            + SlotAllocator::bytes_for(self.ranks * self.ranks, 0)
    }

    /// `rank` is an index on this machine.
    pub(crate) fn divide(&self, mapping: Mapping, rank: usize) -> SegmentParts {
        let (mut allocator, ranks) = (SlotAllocator::new(mapping), self.ranks);
        SegmentParts {
            board: Board::new(
                allocator.take(Board::<Slots>::slots_for(ranks), self.board),
                rank,
                ranks,
            ),
            lease: Lease::new(allocator.take(ranks, 0), rank),
            plan_links: std::array::from_fn(|index| {
                LinkSet::new(self.links(&mut allocator, self.plan, rank), index, Way::Both)
            }),
            transfer_links: LinkSet::new(
                self.links(&mut allocator, self.transfer, rank),
                if self.one_way.is_some() { 0 } else { LINKS },
                self.transfer_way(),
            ),
            signals: allocator.take(ranks * ranks, 0),
        }
    }

    fn links<const DEPTH: usize>(
        &self,
        allocator: &mut SlotAllocator,
        capacity: usize,
        rank: usize,
    ) -> Vec<Duplex<DEPTH>> {
        let pairs = 0..self.ranks * self.ranks;
        let all: Vec<_> = pairs.map(|_| allocator.take(DEPTH, capacity)).collect();
        let link = |from: usize, to: usize| all[from * self.ranks + to].clone();
        (0..self.ranks).map(|peer| Duplex::new(link(rank, peer), link(peer, rank))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pinned_buffers_for_receives_from_every_rank_keep_to_the_budget() {
        for ranks in [2, 21, 22, 85, 86, 500, 1024, 1025, 2048] {
            let layout = SegmentLayout::new(&Machines::new(0, 0..ranks), false);
            let Geometries { two_way, one_way, .. } = layout.pinning(ranks, 128 * MIB).geometries();
            let each = one_way.map_or(2 * two_way.staging_bytes(), |it| it.staging_bytes());
            assert!(each * ranks <= 128 * MIB, "{ranks} ranks take {each} bytes each");
            assert_eq!(one_way.is_some(), ranks > 85);
        }
    }
}
