use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use allhands_control::Membership;
use allhands_core::lock;

use crate::config::Resolved;
use crate::{Communicator, Config, Error, Pending, Result, UniqueId};

/// A communicator's unfinished splits, each known by its child's abort flag. They run in the order
/// in which they were started, which is the same on all ranks.
#[derive(Default)]
pub(crate) struct Splits {
    queue: Mutex<VecDeque<Arc<AtomicBool>>>,
    changed: Condvar,
}

/// A place in the queue, given up when dropped.
struct Turn {
    splits: Arc<Splits>,
    aborted: Arc<AtomicBool>,
}

impl Splits {
    pub(crate) fn abort(&self) {
        lock(&self.queue).iter().for_each(|aborted| aborted.store(true, Ordering::Relaxed));
    }

    pub(crate) fn wait(&self) {
        self.wait_while(|queue| !queue.is_empty());
    }

    fn wait_while(&self, condition: impl FnMut(&mut VecDeque<Arc<AtomicBool>>) -> bool) {
        drop(
            self.changed
                .wait_while(lock(&self.queue), condition)
                .unwrap_or_else(PoisonError::into_inner),
        );
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(&self.splits.queue).retain(|other| !Arc::ptr_eq(other, &self.aborted));
        self.splits.changed.notify_all();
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
        lock(&self.splits.queue).push_back(Arc::clone(&turn.aborted));
        // After queueing, so that an abort from another thread is either seen here or finds us.
        self.check()?;
        let parent = Arc::clone(&self.membership);
        Pending::spawn(Arc::clone(&turn.aborted), move |aborted| {
            turn.splits.wait_while(|queue| !Arc::ptr_eq(&queue[0], &turn.aborted));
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
    let ids = parent.all_gather(&id.transpose().map_err(|error| parent.raise(error))?, &aborted)?;
    let Some(rank) = rank else { return Ok(None) };
    let id = ids[members[0]].ok_or_else(|| Error::internal("a child's first rank made no id"))?;
    Communicator::connect(&UniqueId(id), rank, members.len(), resolved, aborted).map(Some)
}
