//! One-shot and two-shot, tuned by hand. They give the bits of their plans, but go through the
//! board: what several ranks need is written once, and no acknowledgement is sent.

use allhands_core::{Party, Result};
use allhands_plan::{Algorithm, slice_bytes};

use crate::Progress;
use crate::arithmetic::{self, Source, Target};
use crate::endpoint::{Call, Endpoint, peers};

/// What this rank is waiting to hear.
#[derive(Clone, Copy)]
enum Awaiting {
    /// One-shot: tiles of the senders' inputs.
    Inputs,
    /// Two-shot: tiles of this rank's slice.
    Shares,
    /// Two-shot: the reduced tiles of the other slices.
    Results,
}

/// A collective under way. Making one posts its first round.
pub(crate) struct Flat {
    awaiting: Awaiting,
    /// The bytes of a block (one-shot) or a slice (two-shot) in all, in a round, and done so far.
    length: usize,
    tile: usize,
    offset: usize,
}

/// Where `receiver`'s part lies in the post of `sender`, which leaves out its own.
#[inline]
fn position(receiver: usize, sender: usize) -> usize {
    receiver - usize::from(receiver > sender)
}

impl Flat {
    /// # Safety
    /// The call's buffers must stay valid, and untouched by others, until the collective is over.
    #[inline]
    pub(crate) unsafe fn start(algorithm: Algorithm, call: &Call<'_>, end: &mut Endpoint) -> Self {
        let (awaiting, length) = match algorithm {
            Algorithm::TwoShot => (Awaiting::Shares, slice_bytes(call.bytes, end.ranks)),
            _ => (Awaiting::Inputs, call.bytes),
        };
        let mut flat = Self { awaiting, length, tile: length, offset: 0 };
        let (parts, capacity) = (flat.parts(call, end), end.board.slots().capacity());
        if parts * length > capacity {
            flat.tile = capacity / parts / 128 * 128;
        }
        flat.post_input(call, end);
        flat
    }

    #[inline]
    pub(crate) fn poll(&mut self, call: &Call<'_>, end: &mut Endpoint) -> Result<Progress> {
        let Some(offers) = end.hear(call)? else { return Ok(Progress::Blocked) };
        match self.awaiting {
            // Peers that made offers have ignored the first round, so it is posted again.
            _ if offers > 0 => {}
            Awaiting::Inputs => {
                self.combine_inputs(call, end);
                self.offset += self.tile;
            }
            Awaiting::Shares => {
                self.reduce_own_slice(call, end);
                self.awaiting = Awaiting::Results;
                return Ok(Progress::Advanced);
            }
            Awaiting::Results => {
                self.collect_results(call, end);
                self.awaiting = Awaiting::Shares;
                self.offset += self.tile;
            }
        }
        if self.offset >= self.length {
            return Ok(Progress::Done);
        }
        self.post_input(call, end);
        Ok(Progress::Advanced)
    }

    /// The tiles in a post of input.
    #[inline]
    fn parts(&self, call: &Call<'_>, end: &Endpoint) -> usize {
        if self.is_sliced() || call.pattern.split { end.ranks - 1 } else { 1 }
    }

    #[inline]
    fn is_sliced(&self) -> bool {
        !matches!(self.awaiting, Awaiting::Inputs)
    }

    /// The bytes between the tiles of a post in this round.
    #[inline]
    fn pitch(&self) -> usize {
        self.tile.min(self.length - self.offset)
    }

    /// The offset in the block, and the length, of this round's tile of `slice`.
    #[inline]
    fn tile_of(&self, slice: usize, call: &Call<'_>) -> (usize, usize) {
        let start = (slice * self.length + self.offset).min(call.bytes);
        (start, self.pitch().min(call.bytes - start))
    }

    #[inline]
    fn post_input(&self, call: &Call<'_>, end: &mut Endpoint) {
        let (pattern, pitch, rank, root) =
            (call.pattern, self.pitch(), end.rank, call.request.root);
        let sends = pattern.senders.includes(rank, root);
        let payload = end.next_slot().payload(self.parts(call, end) * pitch);
        let place = |peer| Target::cached(payload + position(peer, rank) * pitch);
        // SAFETY: the slot is this rank's and holds all parts, and `start`'s caller vouched for
        // the buffers.
        unsafe {
            if self.is_sliced() {
                for peer in peers(rank, end.ranks) {
                    let (start, bytes) = self.tile_of(peer, call);
                    arithmetic::copy(call.input(0, start), place(peer), bytes);
                }
            } else if sends && pattern.split {
                for peer in peers(rank, end.ranks) {
                    arithmetic::copy(call.input(peer, self.offset), place(peer), pitch);
                }
            } else if sends && (rank != root || pattern.receivers == Party::All) {
                arithmetic::copy(call.input(0, self.offset), Target::cached(payload), pitch);
            }
            end.post(call, false);
            // A rank's own block is copied while its post travels.
            if sends && !pattern.reduces() && pattern.receivers.includes(rank, root) {
                let target = call.output(pattern.block_from(rank), self.offset);
                arithmetic::copy(call.input(pattern.block_for(rank), self.offset), target, pitch);
            }
        }
    }

    /// The address of the tile of input that `sender` has for this rank; `own` if that is itself.
    #[inline]
    fn tile_from(&self, sender: usize, own: usize, call: &Call<'_>, end: &Endpoint) -> usize {
        if sender == end.rank {
            return own;
        }
        let (parts, pitch) = (self.parts(call, end), self.pitch());
        let part = if parts > 1 { position(end.rank, sender) } else { 0 };
        end.slot_of(sender).payload(parts * pitch) + part * pitch
    }

    #[inline]
    fn gather_sources(&self, own: usize, call: &Call<'_>, end: &mut Endpoint) {
        end.operands.clear();
        for sender in 0..end.ranks {
            let source = Source {
                address: self.tile_from(sender, own, call, end),
                factor: end.factors[sender],
            };
            end.operands.sources.push(source);
        }
    }

    #[inline]
    fn combine_inputs(&self, call: &Call<'_>, end: &mut Endpoint) {
        let (pattern, rank, root) = (call.pattern, end.rank, call.request.root);
        if !pattern.receivers.includes(rank, root) {
            return;
        }
        if pattern.reduces() {
            self.gather_sources(call.input(pattern.block_for(rank), self.offset), call, end);
            end.operands.targets.push(call.output(0, self.offset));
            // SAFETY: the round has been heard, and `start`'s caller vouched for the buffers.
            return unsafe { end.operands.reduce(call, self.pitch(), 0, end.ranks) };
        }
        for sender in peers(rank, end.ranks).filter(|&peer| pattern.senders.includes(peer, root)) {
            let target = call.output(pattern.block_from(sender), self.offset);
            // SAFETY: as above.
            unsafe { arithmetic::copy(self.tile_from(sender, 0, call, end), target, self.pitch()) };
        }
    }

    /// Between two ranks the result overwrites the peer's share, in cache lines just fetched.
    fn reduce_own_slice(&self, call: &Call<'_>, end: &mut Endpoint) {
        let (start, bytes) = self.tile_of(end.rank, call);
        self.gather_sources(call.input(0, start), call, end);
        let result = Target::cached(end.next_slot().payload(self.pitch()));
        end.operands.targets.push(result);
        if call.pattern.receivers.includes(end.rank, call.request.root) {
            end.operands.targets.push(call.output(0, start));
        }
        // SAFETY: as in `combine_inputs`. If the next slot is a source, it is at the same address.
        unsafe { end.operands.reduce(call, bytes, 0, end.ranks) };
        end.post(call, false);
    }

    fn collect_results(&self, call: &Call<'_>, end: &Endpoint) {
        if call.pattern.receivers.includes(end.rank, call.request.root) {
            for peer in peers(end.rank, end.ranks) {
                let (start, bytes) = self.tile_of(peer, call);
                // SAFETY: as in `combine_inputs`.
                unsafe {
                    arithmetic::copy(
                        end.slot_of(peer).payload(self.pitch()),
                        call.output(0, start),
                        bytes,
                    )
                };
            }
        }
    }
}
