//! The checker: runs every rank's plan on symbols instead of numbers.
//!
//! Ranks block only on links and barriers and never choose between them, so every schedule
//! delivers the same messages: one run shows whether any run deadlocks. Vector clocks then find
//! each pair of accesses that the messages do not order, so the result holds for every schedule.

mod flow;
mod memory;
mod replay;
mod values;

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use memory::Memory;

use crate::{Action, LANES, Move, Place, Plan, Shape};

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
    /// A rank's move names a place or slice that it may not use, or has the wrong sources.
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

/// Proves that `plans`, one for each rank, compute `shape` without a race or a deadlock, if the
/// links from one rank to another hold `depth` messages. Returns the orders in which outputs are
/// reduced, such as `((0 1) 2)`, where each pair of brackets rounds once.
///
/// Rounds touch disjoint tiles, and more rounds only add to what ranks wait for. So races and
/// results are judged on a single round, and deadlocks on a call that does not end.
pub fn check(
    plans: &[Plan],
    shape: Shape,
    placement: Placement,
    depth: impl Fn(usize, usize) -> usize,
) -> Result<BTreeSet<String>, Flaw> {
    assert_eq!(plans.len(), shape.ranks, "one plan for each rank");
    let memory = Memory::new(shape, placement, plans[0].cut.slices);
    for rank in 0..plans.len() {
        validate(plans, rank, &memory).map_err(|what| Flaw::Malformed(rank, what))?;
    }
    let links = flow::Links::new(plans, depth);
    let events = links.run_once()?;
    links.run_on()?;
    replay::replay(&events, memory)
}

fn validate(plans: &[Plan], rank: usize, memory: &Memory) -> Result<(), String> {
    let (plan, ranks) = (&plans[rank], plans.len());
    if plan.steps.is_empty() || plan.cut != plans[0].cut {
        return Err("has no step, or cuts its rounds unlike rank 0".into());
    }
    for step in &plan.steps {
        let mut links = HashSet::new();
        for each @ Move { action, slice, span, sources, targets, .. } in &step.moves {
            let sources_fit = match *action {
                Action::Copy => sources.len() == 1,
                Action::Reduce { partials, .. } => partials.max(1) <= sources.len(),
            };
            let slices_fit =
                (1..=plan.cut.longest_span).contains(span) && slice + span <= plan.cut.slices;
            if !sources_fit || !slices_fit || targets.is_empty() {
                return Err(format!("cannot run {each:?}"));
            }
            let sources = sources.iter().map(|place| (*place, false));
            for (place, writes) in sources.chain(targets.iter().map(|place| (*place, true))) {
                let usable = match place {
                    // Twice in a step, a link's slot would be shared by two moves.
                    Place::Link { peer, lane } => {
                        peer != rank
                            && peer < ranks
                            && lane < LANES
                            && links.insert((place, writes))
                    }
                    Place::Input { .. } => !writes && memory.holds(place),
                    Place::Output { .. } => memory.holds(place),
                };
                if !usable {
                    return Err(format!("may not use {place:?}"));
                }
            }
        }
    }
    Ok(())
}
