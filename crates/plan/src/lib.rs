//! Collective algorithms as data: [`build`] makes a rank's [`Plan`], [`check`] proves a set of
//! plans right, and [`Policy`] says which algorithm a call gets.
//!
//! This crate is internal. Its interface changes without notice; use the `allhands` crate.
#![forbid(unsafe_code)]

mod algorithms;
mod check;
mod plan;
mod policy;

pub use algorithms::{Algorithm, Shape, build};
pub use check::{Flaw, Placement, check};
pub use plan::{Action, LANES, LINK_DEPTH, Move, Place, Plan, Step, slice_bytes};
pub use policy::{Choice, Crossovers, Policy};
