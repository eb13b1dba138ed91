//! The checker: runs every rank's plan on symbols instead of numbers.
//!
//! Ranks block only on links and barriers and never choose between them, so every schedule
//! delivers the same messages: one run shows whether any run deadlocks. Vector clocks then find
//! each pair of accesses that the messages do not order, so the result holds for every schedule.

mod memory;
mod run;

use std::fmt;

use crate::{LINK_DEPTH, Place, Plan, Shape};

/// How a rank's input and output lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// In separate buffers.
    OutOfPlace,
    /// In one buffer, as the collective's in-place form has them.
    InPlace,
}

/// Why a set of plans is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// A rank's move names a place that it may not use, or has the wrong number of sources.
    Malformed(usize, String),
    /// These ranks wait for ever.
    Deadlock(Vec<usize>),
    /// Two accesses to this place are unordered, and one is a write.
    Race(Place),
    /// A rank leaves a message unread, or takes it for a different tile or kind of value.
    Misrouted(usize),
    /// This output does not hold each input that it should exactly once.
    WrongResult(Place),
    /// This output was reduced in another order than the same output of another rank.
    Divergent(Place),
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed(rank, what) => write!(f, "rank {rank} {what}"),
            Self::Deadlock(ranks) => write!(f, "ranks {ranks:?} wait for ever"),
            Self::Race(place) => write!(f, "unordered accesses to {place:?}"),
            Self::Misrouted(rank) => write!(f, "rank {rank} misreads or misses a message"),
            Self::WrongResult(place) => write!(f, "{place:?} holds the wrong inputs"),
            Self::Divergent(place) => write!(f, "{place:?} differs between ranks"),
        }
    }
}

impl std::error::Error for Flaw {}

/// Proves that `plans`, one for each rank, compute `shape` without a race or a deadlock.
///
/// Rounds touch disjoint tiles and iterations repeat, so it tries each number of rounds up to the
/// one at which the pipeline is full and every slot of every link has been reused.
pub fn check(plans: &[Plan], shape: Shape, placement: Placement) -> Result<(), Flaw> {
    assert_eq!(plans.len(), shape.ranks, "one plan for each rank");
    let most_lag = plans.iter().map(Plan::most_lag).max().unwrap_or(0);
    (1..=most_lag + LINK_DEPTH + 1).try_for_each(|rounds| run::run(plans, shape, placement, rounds))
}
