//! Decides whether a collective runs on [copy engines](crate::copy_engines), and queues it there.

use std::mem::offset_of;
use std::sync::Arc;

use allhands_core::{Combine, Result, ValidCollective};
use allhands_log::info;

use crate::abi::Status;
use crate::copy_engines::schedule::{Schedule, Staging};
use crate::driver::batches::Batches;
use crate::driver::stream::LiveStream;
use crate::setup::resources::Resources;

/// A thread that drives several ranks queues a whole call for one before it turns to the next. With more
/// copies than this, the first might fill the driver's queue and wait for the next for ever.
const MOST_COPIES_BESIDE_SIBLINGS: usize = 256;

pub(crate) struct CopyEngines {
    resources: Arc<Resources>,
    staging: Staging,
    batches: Batches,
    /// How many calls were queued zero-copy, and how many staged.
    pub(crate) calls: [u64; 2],
}

impl CopyEngines {
    pub(crate) fn new(resources: &Arc<Resources>) -> Self {
        let bytes = (resources.comm.stripe_tiles_at - resources.comm.tiles_at) as usize;
        let staging = Staging { addresses: Vec::new(), bytes };
        let mut new = Self {
            resources: Arc::clone(resources),
            staging,
            batches: Batches::default(),
            calls: [0; 2],
        };
        new.follow_arenas(&resources.arenas.table());
        new
    }

    /// Takes in where the arenas are, from their [table](crate::setup::arenas::Arenas::table).
    pub(crate) fn follow_arenas(&mut self, table: &[usize]) {
        let comm = &self.resources.comm;
        let (rank, ranks) = (comm.rank as usize, comm.ranks as usize);
        // A rank's own arena is the one that any peer writes to it.
        let arena = |owner| table[if owner == rank { (rank + 1) % ranks } else { ranks + owner }];
        self.staging.addresses = (0..ranks).map(|it| arena(it) + comm.tiles_at as usize).collect();
    }

    /// Queues `request`, which is collective `number` and not in a graph, and returns true; or returns
    /// false if it needs a kernel. Ranks that make the same call get the same answer.
    #[inline]
    pub(crate) fn try_queue(
        &mut self,
        request: &ValidCollective<'_>,
        number: u64,
        stream: LiveStream<'_>,
    ) -> Result<bool> {
        let is_asked = request.spares_multiprocessors.unwrap_or(self.resources.policy.is_zero);
        // A schedule is no plan, so it serves only the ways of combining that it was written for.
        if is_asked && matches!(request.pattern().combine, Combine::Concatenate | Combine::Keep) {
            return self.queue(request, number, stream);
        }
        Ok(false)
    }

    #[inline(never)]
    fn queue(
        &mut self,
        request: &ValidCollective<'_>,
        number: u64,
        stream: LiveStream<'_>,
    ) -> Result<bool> {
        let Resources { gpu, comm, barrier, symmetric_windows, policy, .. } = &*self.resources;
        let Some(barrier) = barrier else { return Ok(false) };
        // Between pinned host buffers, a copy blocks the thread until it has run. Behind a barrier it would
        // keep that thread from queuing the call of a sibling, for which the barrier waits.
        let (rank, copies_own_first) = (comm.rank as usize, policy.has_siblings);
        let schedule =
            Schedule::new(request, rank, &self.staging, symmetric_windows, copies_own_first);
        let (steps, signature) = (schedule.steps(), request.signature());
        if policy.has_siblings && 2 * steps * comm.ranks as usize > MOST_COPIES_BESIDE_SIBLINGS {
            return Ok(false);
        }
        let way = if schedule.is_staged() { "staged" } else { "zero-copy" };
        info!(Tuning, "operation {number}: {signature} gets copy engines, {way}, steps {steps}");

        let ticket = barrier.admit(steps, schedule.digest(signature), signature)?;
        self.calls[usize::from(schedule.is_staged())] += 1;
        let (driver, batches) = (gpu.driver, &mut self.batches);
        let trouble = comm.status + offset_of!(Status, trouble);
        // SAFETY: the request vouches for its buffers. The resources hold the words and the arenas, and
        // the mappings of a window outlast the work that is queued now.
        unsafe {
            for step in 0..steps {
                batches.copy(driver, stream, schedule.exposures(step))?;
                batches.operate(driver, stream, barrier.enter(ticket, step, trouble))?;
                batches.copy(driver, stream, schedule.pulls(step))?;
            }
            batches.operate(driver, stream, barrier.exit(ticket)).map(|()| true)
        }
    }
}
