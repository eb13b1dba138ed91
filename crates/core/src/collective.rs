//! The collectives, and what each must compute.

use std::fmt;

/// Declares the enum and its list together, so that no collective can be missing from the checks
/// and tables that are made from the list.
macro_rules! collectives {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// An operation in which every rank of a communicator takes part.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Collective {
            $($(#[$doc])* $variant,)*
        }

        impl Collective {
            /// Every collective, in the order of the discriminants.
            pub const ALL: &[Collective] = &[$(Self::$variant),*];

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl fmt::Display for Collective {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

collectives! {
    /// Every rank gets the reduction of all inputs.
    AllReduce = "all_reduce",
    /// The root gets the reduction of all inputs.
    Reduce = "reduce",
    /// Every rank gets the root's input.
    Broadcast = "broadcast",
    /// Every rank gets all inputs, in rank order.
    AllGather = "all_gather",
    /// Rank `r` gets the reduction of chunk `r` of all inputs.
    ReduceScatter = "reduce_scatter",
    /// Rank `r` gets chunk `r` of every input, in rank order.
    AllToAll = "all_to_all",
    /// The root gets all inputs, in rank order.
    Gather = "gather",
    /// Rank `r` gets chunk `r` of the root's input.
    Scatter = "scatter",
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

/// What a receiver does with the chunks meant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// Reduces them to one.
    Reduce,
    /// Lays them out in rank order.
    Concatenate,
    /// Keeps the only one.
    Keep,
}

/// The meaning of a collective, in chunks. A chunk is one rank's part of a buffer: `count` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Whose input is read.
    pub senders: Party,
    /// Whose output is written.
    pub receivers: Party,
    /// Whether an input holds a chunk for each receiver, rather than one for all.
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
    pub const fn is_rooted(self) -> bool {
        matches!(self.senders, Party::Root) || matches!(self.receivers, Party::Root)
    }

    /// Whether the collective takes a reduction operation.
    #[inline]
    pub const fn reduces(self) -> bool {
        matches!(self.combine, Combine::Reduce)
    }

    /// Chunks in a sender's input.
    #[inline]
    pub fn input_chunks(self, ranks: usize) -> usize {
        if self.split { ranks } else { 1 }
    }

    /// Chunks in a receiver's output.
    #[inline]
    pub fn output_chunks(self, ranks: usize) -> usize {
        if self.combine == Combine::Concatenate { ranks } else { 1 }
    }

    /// Chunks in the larger of an input and an output.
    #[inline]
    pub fn most_chunks(self, ranks: usize) -> usize {
        self.input_chunks(ranks).max(self.output_chunks(ranks))
    }

    /// The chunk of an input that is meant for `receiver`.
    #[inline]
    pub fn chunk_for(self, receiver: usize) -> usize {
        if self.split { receiver } else { 0 }
    }

    /// The chunk of an output to which `sender` contributes.
    #[inline]
    pub fn chunk_from(self, sender: usize) -> usize {
        if self.combine == Combine::Concatenate { sender } else { 0 }
    }

    /// The chunks of its one buffer at which `rank`'s input and output start when in place.
    #[inline]
    pub fn in_place_chunks(self, rank: usize) -> (usize, usize) {
        match (self.split, self.combine == Combine::Concatenate) {
            (false, true) => (rank, 0),
            (true, false) => (0, rank),
            _ => (0, 0),
        }
    }
}
