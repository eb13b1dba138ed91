//! Sends and receives. Each peer and direction is a queue of its own, so none holds up another.

use std::collections::VecDeque;

use allhands_control::Membership;
use allhands_core::{Kind, Request, Result, Signature};
use allhands_net::Label;

use crate::Progress;
use crate::arithmetic::{self, Target};
use crate::layout::{Layout, TRANSFER_DEPTH};
use crate::links::{Lane, Reach};

/// Messages are cut finer than a slot until they fill the link, so that both ends work at once; but
/// not finer than this, in shared memory and where each tile costs a system call.
const SMALLEST_TILE: usize = 8 << 10;
const SMALLEST_NETWORK_TILE: usize = 64 << 10;

struct Transfer {
    label: Label,
    address: usize,
    bytes: usize,
    tile: usize,
    done: usize,
}

pub(crate) struct Transfers {
    layout: Layout,
    lane: Lane<TRANSFER_DEPTH>,
    /// The sends to peer `p` at `2 * p`, and the receives from it next.
    queues: Vec<VecDeque<Transfer>>,
    /// The queues that are not empty.
    busy: Vec<usize>,
}

impl Transfers {
    pub(crate) fn new(ranks: usize, lane: Lane<TRANSFER_DEPTH>, layout: Layout) -> Self {
        let queues = (0..2 * ranks).map(|_| VecDeque::new()).collect();
        Self { layout, lane, queues, busy: Vec::new() }
    }

    /// # Safety
    /// The buffer must stay valid, and untouched by others, until `poll` is done or never called again.
    pub(crate) unsafe fn add(&mut self, request: &Request, membership: &Membership) {
        let receives = request.kind == Kind::Receive;
        let (queue, bytes) = (2 * request.root + usize::from(receives), request.block_bytes());
        let (smallest, capacity) = match membership.machines().is_local(request.root) {
            true => (SMALLEST_TILE, self.layout.transfer),
            false => (SMALLEST_NETWORK_TILE, self.layout.network),
        };
        if self.queues[queue].is_empty() {
            self.busy.push(queue);
        }
        let signature = Signature::of_transfer(request, membership.rank()).0;
        self.queues[queue].push_back(Transfer {
            label: Label { signature, ..Label::default() },
            address: if receives { request.output } else { request.input },
            bytes,
            tile: (bytes / TRANSFER_DEPTH).next_multiple_of(128).max(smallest).min(capacity),
            done: 0,
        });
    }

    /// Moves a tile of each queue that can.
    #[inline]
    pub(crate) fn poll(&mut self, reach: &mut Reach) -> Result<Progress> {
        if self.busy.is_empty() {
            return Ok(Progress::Done);
        }
        let mut advanced = false;
        for index in 0..self.busy.len() {
            advanced |= self.advance(self.busy[index], reach)?;
        }
        self.busy.retain(|&queue| !self.queues[queue].is_empty());
        Ok(match advanced {
            _ if self.busy.is_empty() => Progress::Done,
            true => Progress::Advanced,
            false => Progress::Blocked,
        })
    }

    /// The first unfinished transfer of each queue, as `rank` called it.
    pub(crate) fn heads(&self, rank: usize) -> impl Iterator<Item = Signature> {
        let head = move |&queue: &usize| {
            Signature(self.queues[queue][0].label.signature).seen_by(rank, queue / 2)
        };
        self.busy.iter().map(head)
    }

    /// An empty transfer is one empty message, so that it too needs its match.
    fn advance(&mut self, queue: usize, reach: &mut Reach) -> Result<bool> {
        let (peer, receives) = (queue / 2, queue % 2 == 1);
        let (lane, transfer) = (&mut self.lane, &mut self.queues[queue][0]);
        let (buffer, bytes) =
            (transfer.address + transfer.done, transfer.tile.min(transfer.bytes - transfer.done));
        if receives {
            let Some((slot, _)) = lane.arrived(reach, peer, &transfer.label, bytes)? else {
                return Ok(false);
            };
            let streams = transfer.bytes >= self.layout.streams_from;
            // SAFETY: the link gives this rank the slot, and `add`'s caller vouched for the buffer.
            unsafe { arithmetic::copy(slot, Target { address: buffer, streams }, bytes) };
            lane.release(reach, peer);
        } else {
            let Some(slot) = lane.vacant(reach, peer, bytes)? else { return Ok(false) };
            // SAFETY: as above.
            unsafe { arithmetic::copy(buffer, Target::cached(slot), bytes) };
            lane.publish(reach, peer, transfer.label, bytes);
        }
        transfer.done += bytes;
        if transfer.done == transfer.bytes {
            self.queues[queue].pop_front();
        }
        Ok(true)
    }
}
