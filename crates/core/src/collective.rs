//! The collectives, and what each must compute.

use std::fmt;

/// An operation in which every rank of a communicator takes part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// Every rank gets the root's input.
    Broadcast,
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// Rank `r` gets the reduction of block `r` of all inputs.
    ReduceScatter,
    /// Rank `r` gets block `r` of every input, in rank order.
    AllToAll,
    /// The root gets all inputs, in rank order.
    Gather,
    /// Rank `r` gets block `r` of the root's input.
    Scatter,
}

impl Collective {
    /// Every collective, in the order of the discriminants.
    pub const ALL: &[Collective] = &[
        Self::AllReduce,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Gather,
        Self::Scatter,
    ];
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
        })
    }
}

/// The ranks on one side of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Party {
    /// Every rank.
    All,
    /// The root alone.
    Root,
}

impl Party {
    /// Whether `rank` belongs.
    #[inline]
    pub fn includes(self, rank: usize, root: usize) -> bool {
        self == Self::All || rank == root
    }

    /// The ranks that belong.
    #[inline]
    pub fn ranks(self, root: usize, ranks: usize) -> std::ops::Range<usize> {
        match self {
            Self::All => 0..ranks,
            Self::Root => root..root + 1,
        }
    }
}

/// What a receiver does with the blocks meant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// Reduces them to one.
    Reduce,
    /// Lays them out in rank order.
    Concatenate,
    /// Keeps the only one.
    Keep,
}

/// The meaning of a collective, in blocks of `count` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Whose input is read.
    pub senders: Party,
    /// Whose output is written.
    pub receivers: Party,
    /// Whether an input holds a block for each receiver, rather than one for all.
    pub split: bool,
    /// How an output is made.
    pub combine: Combine,
}

impl Pattern {
    /// The pattern of `collective`.
    #[inline]
    pub const fn of(collective: Collective) -> Self {
        use {Combine::*, Party::*};
        let (senders, receivers, split, combine) = match collective {
            Collective::AllReduce => (All, All, false, Reduce),
            Collective::Reduce => (All, Root, false, Reduce),
            Collective::Broadcast => (Root, All, false, Keep),
            Collective::AllGather => (All, All, false, Concatenate),
            Collective::ReduceScatter => (All, All, true, Reduce),
            Collective::AllToAll => (All, All, true, Concatenate),
            Collective::Gather => (All, Root, false, Concatenate),
            Collective::Scatter => (Root, All, true, Keep),
        };
        Self { senders, receivers, split, combine }
    }

    /// Whether the collective has a root.
    #[inline]
    pub fn is_rooted(self) -> bool {
        self.senders == Party::Root || self.receivers == Party::Root
    }

    /// Whether the collective takes a reduction operation.
    #[inline]
    pub fn reduces(self) -> bool {
        self.combine == Combine::Reduce
    }

    /// Blocks in a sender's input.
    #[inline]
    pub fn input_blocks(self, ranks: usize) -> usize {
        if self.split { ranks } else { 1 }
    }

    /// Blocks in a receiver's output.
    #[inline]
    pub fn output_blocks(self, ranks: usize) -> usize {
        if self.combine == Combine::Concatenate { ranks } else { 1 }
    }

    /// The block of an input that is meant for `receiver`.
    #[inline]
    pub fn block_for(self, receiver: usize) -> usize {
        if self.split { receiver } else { 0 }
    }

    /// The block of an output to which `sender` contributes.
    #[inline]
    pub fn block_from(self, sender: usize) -> usize {
        if self.combine == Combine::Concatenate { sender } else { 0 }
    }

    /// The blocks of its one buffer at which `rank`'s input and output start when in place.
    #[inline]
    pub fn in_place_blocks(self, rank: usize) -> (usize, usize) {
        match (self.split, self.combine == Combine::Concatenate) {
            (false, true) => (rank, 0),
            (true, false) => (0, rank),
            _ => (0, 0),
        }
    }
}
