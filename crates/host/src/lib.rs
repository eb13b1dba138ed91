//! Runs plans on host memory.
//!
//! This crate is internal. Its interface changes without notice; use the `allhands` crate.

mod allocation;
mod arithmetic;
mod batch;
mod collective;
mod endpoint;
mod exchange;
mod executor;
mod flat;
mod interpreter;
mod layout;
mod links;
mod offer;
mod transfers;

pub use allocation::Allocation;
pub use arithmetic::instruction_set;
pub use batch::run_group;
pub use executor::Executor;
pub use layout::profile;

/// What came of polling a state machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    /// Nothing can be done until a peer acts.
    Blocked,
    /// Some work was done, and more remains.
    Advanced,
    Done,
}

impl Progress {
    /// The progress of two state machines together.
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Done, Self::Done) => Self::Done,
            (Self::Advanced, _) | (_, Self::Advanced) => Self::Advanced,
            _ => Self::Blocked,
        }
    }
}

#[cfg(test)]
mod tests;
