//! Sends and receives. Each peer and direction is a queue of its own, so none holds up another.

use std::collections::VecDeque;

use allhands_control::{Membership, mismatch};
use allhands_core::{Kind, Request, Result, Signature};
use allhands_transport::Header;

use crate::Progress;
use crate::arithmetic::{self, Target};
use crate::layout::{Duplex, TRANSFER_DEPTH};

/// Messages are cut finer than a slot until they fill the link, so that both ends work at once.
const SMALLEST_TILE: usize = 8 << 10;

struct Transfer {
    signature: Signature,
    address: usize,
    bytes: usize,
    tile: usize,
    done: usize,
}

pub(crate) struct Transfers {
    rank: usize,
    streams_from: usize,
    links: Vec<Duplex<TRANSFER_DEPTH>>,
    /// The sends to peer `p` at `2 * p`, and the receives from it next.
    queues: Vec<VecDeque<Transfer>>,
    /// The queues that are not empty.
    busy: Vec<usize>,
}

impl Transfers {
    pub(crate) fn new(
        rank: usize,
        links: Vec<Duplex<TRANSFER_DEPTH>>,
        streams_from: usize,
    ) -> Self {
        let queues = (0..2 * links.len()).map(|_| VecDeque::new()).collect();
        Self { rank, streams_from, links, queues, busy: Vec::new() }
    }

    /// # Safety
    /// The buffer must stay valid, and untouched by others, until `poll` is done or never called again.
    pub(crate) unsafe fn add(&mut self, request: &Request) {
        let receives = request.kind == Kind::Receive;
        let (queue, bytes) = (2 * request.root + usize::from(receives), request.block_bytes());
        let capacity = self.links[request.root].sender.slots().capacity();
        if self.queues[queue].is_empty() {
            self.busy.push(queue);
        }
        self.queues[queue].push_back(Transfer {
            signature: Signature::of_transfer(request, self.rank),
            address: if receives { request.output } else { request.input },
            bytes,
            tile: (bytes / TRANSFER_DEPTH).next_multiple_of(128).max(SMALLEST_TILE).min(capacity),
            done: 0,
        });
    }

    /// Moves a tile of each queue that can. With `suspicious`, it fails if one never will.
    #[inline]
    pub(crate) fn poll(&mut self, membership: &Membership, suspicious: bool) -> Result<Progress> {
        if self.busy.is_empty() {
            return Ok(Progress::Done);
        }
        let mut advanced = false;
        for index in 0..self.busy.len() {
            let peer = self.busy[index] / 2;
            // Asked first: whatever a peer sent before it went is there by the time we look.
            let gone = suspicious && membership.is_gone(peer);
            match self.advance(self.busy[index])? {
                false if gone => return Err(membership.departure_of(peer)),
                moved => advanced |= moved,
            }
        }
        self.busy.retain(|&queue| !self.queues[queue].is_empty());
        Ok(match advanced {
            _ if self.busy.is_empty() => Progress::Done,
            true => Progress::Advanced,
            false => Progress::Blocked,
        })
    }

    /// An empty transfer is one empty message, so that it too needs its match.
    fn advance(&mut self, queue: usize) -> Result<bool> {
        let (peer, receives) = (queue / 2, queue % 2 == 1);
        let (link, transfer) = (&mut self.links[peer], &mut self.queues[queue][0]);
        let (buffer, bytes) =
            (transfer.address + transfer.done, transfer.tile.min(transfer.bytes - transfer.done));
        // SAFETY: the link gives this rank the slot, and `add`'s caller vouched for the buffer.
        unsafe {
            if receives {
                let Some(index) = link.receiver.arrived() else { return Ok(false) };
                let slot = link.receiver.slots().slot(index);
                let theirs = Signature(slot.header().signature);
                if theirs != transfer.signature {
                    return Err(mismatch(0, (self.rank, transfer.signature), (peer, theirs)));
                }
                let target =
                    Target { address: buffer, streams: transfer.bytes >= self.streams_from };
                arithmetic::copy(slot.payload(bytes), target, bytes);
                link.receiver.release();
            } else {
                let Some(index) = link.sender.vacant() else { return Ok(false) };
                let slot = link.sender.slots().slot(index);
                arithmetic::copy(buffer, Target::cached(slot.payload(bytes)), bytes);
                slot.set_header(Header { signature: transfer.signature.0, ..Header::default() });
                link.sender.publish();
            }
        }
        transfer.done += bytes;
        if transfer.done == transfer.bytes {
            self.queues[queue].pop_front();
        }
        Ok(true)
    }
}
