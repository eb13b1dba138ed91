//! How ranks find each other and stay informed: rendezvous, membership, faults, flight records.
//!
//! This crate is internal. Its interface changes without notice; use the `allhands` crate.

mod agent;
mod coordinator;
mod interface;
mod meeting;
mod membership;
mod page;
mod server;
mod sharing;
mod unique_id;
mod wire;

pub use agent::{Agent, Attendant};
pub use meeting::{Card, Meeting};
pub use membership::{Membership, mismatch};
pub use unique_id::UniqueId;

use std::thread::{Builder, JoinHandle};

use allhands_core::{Error, Result};

/// Starts a thread called `name`.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    Builder::new()
        .name(name.into())
        .spawn(work)
        .map_err(|error| Error::system("start a thread", error))
}
