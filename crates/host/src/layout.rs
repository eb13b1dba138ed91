//! How a communicator's shared memory is divided.

use allhands_plan::{Crossovers, LANES, LINK_DEPTH};
use allhands_sys::Mapping;
use allhands_transport::{Board, Lease, Receiver, Region, Sender, Slots};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub(crate) const TRANSFER_DEPTH: usize = 4;

/// The sizes that depend on the number of ranks. They bound a rank's share to 8 MiB.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    ranks: usize,
    /// Bytes in a slot of the board, of a plan's link, and of a link for sends.
    board: usize,
    plan: usize,
    transfer: usize,
}

/// One rank's ends of the links to and from one peer.
pub(crate) struct Duplex<const DEPTH: usize> {
    pub(crate) sender: Sender<Slots, DEPTH>,
    pub(crate) receiver: Receiver<Slots, DEPTH>,
}

/// One rank's ends of everything.
pub(crate) struct Ends {
    pub(crate) board: Board<Slots>,
    pub(crate) lease: Lease<Slots>,
    /// By lane, then by peer.
    pub(crate) plan_links: [Vec<Duplex<LINK_DEPTH>>; LANES],
    pub(crate) transfer_links: Vec<Duplex<TRANSFER_DEPTH>>,
}

impl Layout {
    /// With `crowded`, every round costs a context switch for each rank, so rounds are made large.
    pub(crate) fn new(ranks: usize, crowded: bool) -> Self {
        let share = |budget: usize, slots: usize| (budget / slots).min(128 * KIB) / 128 * 128;
        Self {
            ranks,
            board: if crowded { MIB } else { (256 * KIB * (ranks - 1)).clamp(256 * KIB, MIB) },
            plan: share(2 * MIB, ranks * LANES * LINK_DEPTH),
            transfer: share(3 * MIB, ranks * TRANSFER_DEPTH),
        }
    }

    pub(crate) fn crossovers(&self) -> Crossovers {
        Crossovers {
            two_shot: if self.ranks == 2 { 32 * KIB } else { 8 * KIB },
            chain: usize::MAX,
            direct: 16 * KIB,
        }
    }

    /// The size of an output from which it is written past the caches.
    pub(crate) fn streams_from(&self) -> usize {
        (32 * MIB / self.ranks).max(4 * MIB)
    }

    pub(crate) fn bytes(&self) -> usize {
        let pair = LANES * Region::bytes_for(LINK_DEPTH, self.plan)
            + Region::bytes_for(TRANSFER_DEPTH, self.transfer);
        Region::bytes_for(Board::<Slots>::slots_for(self.ranks), self.board)
            + Region::bytes_for(self.ranks, 0)
            + self.ranks * self.ranks * pair
    }

    pub(crate) fn divide(&self, mapping: Mapping, rank: usize) -> Ends {
        let (mut region, ranks) = (Region::new(mapping), self.ranks);
        Ends {
            board: Board::new(
                region.take(Board::<Slots>::slots_for(ranks), self.board),
                rank,
                ranks,
            ),
            lease: Lease::new(region.take(ranks, 0), rank),
            plan_links: std::array::from_fn(|_| self.links(&mut region, self.plan, rank)),
            transfer_links: self.links(&mut region, self.transfer, rank),
        }
    }

    fn links<const DEPTH: usize>(
        &self,
        region: &mut Region,
        capacity: usize,
        rank: usize,
    ) -> Vec<Duplex<DEPTH>> {
        let (mut senders, mut receivers) = (Vec::new(), Vec::new());
        for from in 0..self.ranks {
            for to in 0..self.ranks {
                let slots = region.take(DEPTH, capacity);
                senders.extend((from == rank).then(|| Sender::new(slots.clone())));
                receivers.extend((to == rank).then(|| Receiver::new(slots)));
            }
        }
        senders
            .into_iter()
            .zip(receivers)
            .map(|(sender, receiver)| Duplex { sender, receiver })
            .collect()
    }
}
