//! The vocabulary in which algorithms are written.
//!
//! A buffer is one or more *blocks* of `count` elements. An executor cuts each block into chunks
//! that fit its buffers, and each chunk into as many *slices* as the plan says. The steps are
//! written for one chunk of every block, a *round*, and are repeated for each round.
//!
//! A rank may keep partial results in its own output. There is no other scratch memory.

/// The fewest messages that a link must be able to hold.
pub const LINK_DEPTH: usize = 2;

/// The number of links from one rank to another.
pub const LANES: usize = 2;

/// Where a tile is read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// In a rank's input.
    Input {
        /// Whose input.
        rank: usize,
        /// Which block of it.
        block: usize,
    },
    /// In a rank's output.
    Output {
        /// Whose output.
        rank: usize,
        /// Which block of it.
        block: usize,
    },
    /// In the next message of a first-in, first-out link: from the peer when it is a source, to
    /// the peer when it is a target.
    Link {
        /// The rank at the other end.
        peer: usize,
        /// Which of the links between the two.
        lane: usize,
    },
}

/// How a [`Move`] makes its result from its sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Takes the one source as it is.
    Copy,
    /// Folds the sources from left to right.
    Reduce {
        /// This many sources at the front are partial results, which are not scaled again.
        partials: usize,
        /// The result is complete, so an integer average is divided now.
        finishes: bool,
    },
}

/// Reads some places and writes one result to some others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    /// What to compute.
    pub action: Action,
    /// The first slice that it works on.
    pub slice: usize,
    /// How many neighbouring slices it works on. They travel as one message.
    pub span: usize,
    /// In iteration `i` it works on round `i - lag`, which pipelines a step's moves.
    pub lag: usize,
    /// What it reads.
    pub sources: Vec<Place>,
    /// What it writes.
    pub targets: Vec<Place>,
}

/// Moves that may run at once. An executor waits until all their links have a message or room for
/// one, runs them in any order, and then signals on all those links.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    /// The moves.
    pub moves: Vec<Move>,
}

/// What decides how a call is cut into rounds. All ranks' plans for a call have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// Slices in a round.
    pub slices: usize,
    /// The most slices that a message holds.
    pub longest_span: usize,
    /// The links that a round passes one after another, and that other rounds can use meanwhile.
    pub stages: usize,
}

/// What one rank does in a collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// How its rounds are cut.
    pub cut: Cut,
    /// Whether it first waits until all ranks have entered the call.
    pub entry_barrier: bool,
    /// The steps of one iteration.
    pub steps: Vec<Step>,
    /// Whether it finally waits until all ranks have run their steps.
    pub exit_barrier: bool,
}

impl Move {
    /// The round that it works on in `iteration`, if any.
    #[inline]
    pub fn round(&self, iteration: usize, rounds: usize) -> Option<usize> {
        iteration.checked_sub(self.lag).filter(|round| *round < rounds)
    }
}

impl Plan {
    /// Every move of an iteration.
    pub fn moves(&self) -> impl Iterator<Item = &Move> {
        self.steps.iter().flat_map(|step| &step.moves)
    }

    /// The iterations that it takes beyond one for each round.
    pub fn most_lag(&self) -> usize {
        self.moves().map(|each| each.lag).max().unwrap_or(0)
    }
}

/// The length of all but the last slices of a block. They start on cache lines of their own, so
/// that two ranks never write the same line; slices past the block's end are empty.
#[inline]
pub fn slice_bytes(block_bytes: usize, slices: usize) -> usize {
    block_bytes.div_ceil(slices).next_multiple_of(128)
}
