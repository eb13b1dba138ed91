use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use allhands_control::Membership;
use allhands_core::lock;
use allhands_sys::Backoff;

use crate::config::Resolved;
use crate::{Communicator, Config, Error, Pending, Result, UniqueId};

/// A communicator's unfinished splits, each known by its child's abort flag. They run in the order
/// in which they were started, which is the same on all ranks.
#[derive(Default)]
pub(crate) struct Splits(Mutex<VecDeque<Arc<AtomicBool>>>);

/// A place in the queue, given up when dropped.
struct Turn {
    splits: Arc<Splits>,
    aborted: Arc<AtomicBool>,
}

impl Splits {
    pub(crate) fn abort(&self) {
        lock(&self.0).iter().for_each(|aborted| aborted.store(true, Ordering::Relaxed));
    }

    pub(crate) fn wait(&self) {
        let mut backoff = Backoff::new(true);
        while !lock(&self.0).is_empty() {
            backoff.pause();
        }
    }
}

impl Turn {
    /// Returns false if the split is aborted first.
    fn wait(&self) -> bool {
        let mut backoff = Backoff::new(true);
        while !Arc::ptr_eq(&lock(&self.splits.0)[0], &self.aborted) {
            if self.aborted.load(Ordering::Relaxed) {
                return false;
            }
            backoff.pause();
        }
        true
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(&self.splits.0).retain(|other| !Arc::ptr_eq(other, &self.aborted));
    }
}

impl Communicator {
    /// Divides the ranks into a new communicator for each colour, ordered by `key` and then by
    /// their rank here. Every rank must call it; those without a colour get `None`.
    ///
    /// The children take `config`, or else this communicator's, and may outlive it.
    pub fn split(
        &self,
        color: Option<u32>,
        key: i32,
        config: Option<&Config>,
    ) -> Result<Option<Self>> {
        self.start_split(color, key, config)?.finish()
    }

    /// Like [`split`](Self::split), but returns at once.
    pub fn start_split(
        &self,
        color: Option<u32>,
        key: i32,
        config: Option<&Config>,
    ) -> Result<Pending<Option<Self>>> {
        let mut resolved = config.map_or_else(|| Ok(self.resolved.clone()), Config::resolve)?;
        if resolved.config.device() == self.device() {
            resolved.gpu = self.resolved.gpu;
        }
        let turn = Turn { splits: Arc::clone(&self.splits), aborted: Arc::default() };
        lock(&self.splits.0).push_back(Arc::clone(&turn.aborted));
        // After queueing, so that an abort from another thread is either seen here or finds us.
        self.check()?;
        let parent = Arc::clone(&self.membership);
        Pending::spawn(Arc::clone(&turn.aborted), move |aborted| {
            if !turn.wait() {
                return Err(parent.give_up("a split"));
            }
            make_child(&parent, color, key, resolved, aborted)
        })
    }
}

fn make_child(
    parent: &Membership,
    color: Option<u32>,
    key: i32,
    resolved: Resolved,
    aborted: Arc<AtomicBool>,
) -> Result<Option<Communicator>> {
    let wishes = parent.all_gather(&(color, key), &aborted)?;
    let mut members: Vec<_> =
        (0..parent.ranks()).filter(|&rank| color.is_some() && wishes[rank].0 == color).collect();
    members.sort_by_key(|&rank| wishes[rank].1);
    let rank = members.iter().position(|&member| member == parent.rank());

    let id = (rank == Some(0)).then(|| allhands_control::UniqueId::listen_on(parent.local_ip()));
    let id = id.transpose().map_err(|error| parent.raise(error))?;
    let ids =
        parent.all_gather(&id, &aborted).inspect_err(|_| id.iter().for_each(|id| id.discard()))?;
    let Some(rank) = rank else { return Ok(None) };
    let id = ids[members[0]].ok_or_else(|| Error::internal("a child's first rank made no id"))?;
    // Until all have reached the child's rendezvous, only the parent can tell that one never will.
    let can_all_come = || match members.iter().find(|&&member| parent.is_gone(member)) {
        Some(&member) => Err(parent.departure_of(member)),
        None => parent.check(),
    };
    let child =
        Communicator::connect(&UniqueId(id), rank, members.len(), resolved, aborted, &can_all_come);
    child.map(Some).map_err(|error| parent.raise(error))
}
