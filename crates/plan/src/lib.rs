//! Collective algorithms as data. A [`Planner`] chooses among them for a [`Cluster`] and builds
//! each rank's [`Plan`]; [`check`] proves a set of plans right.
//!
//! This crate is internal. Its interface changes without notice; use the `allhands` crate.
#![forbid(unsafe_code)]

mod algorithms;
mod check;
mod cluster;
mod describe;
mod layout;
mod model;
mod plan;
mod planner;
mod policy;
mod profile;
mod rings;
mod tiling;
mod trees;
mod wiring;

pub use algorithms::{Algorithm, Shape};
pub use check::{Flaw, Placement, check};
pub use cluster::{Cluster, Machine, Network, NetworkKind};
pub use model::Prediction;
pub use plan::{Action, Cut, LANES, LINK_DEPTH, Move, Place, Plan, Step, slice_bytes};
pub use planner::{Candidate, Choice, Planner};
pub use policy::Exclusion;
pub use profile::{Crossovers, Profile};
pub use tiling::Tiling;
pub use wiring::Wiring;
