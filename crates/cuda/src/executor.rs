//! A rank's executor: its life, its failures and its registrations.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use allhands_control::{Attendant, Meeting, Membership, mismatch};
use allhands_core::settings::Settings;
use allhands_core::{Error, Request, Result, Signature, lock};
use allhands_log::info;
use allhands_plan::Policy;
use allhands_sys::Backoff;

use crate::group::{self, Queue};
use crate::launcher::Launcher;
use crate::lowering::Programs;
use crate::memory::ImportedMemory;
use crate::reaper::{self, Buried};
use crate::resources::Resources;
use crate::{Gpu, abi};

/// How long a failed rank waits for its kernels to end. They may be queued behind other work.
const FAILED_DRAIN: Duration = Duration::from_millis(400);

/// Queues one rank's calls on CUDA streams.
pub struct Executor {
    pub(crate) membership: Arc<Membership>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) policy: Policy,
    pub(crate) queue: Mutex<Queue>,
    /// Keys on their way to the registry, whose lock a stuck launch may hold.
    deregistered: Mutex<Vec<u64>>,
}

impl Executor {
    /// Loads the kernels and connects the GPUs. All ranks of `meeting` call it together.
    pub fn new(
        meeting: &mut Meeting,
        membership: &Arc<Membership>,
        settings: &Settings,
        gpu: Gpu,
    ) -> Result<Self> {
        let (rank, ranks) = (membership.rank(), membership.ranks());
        if ranks > abi::MAX_RANKS {
            return Err(Error::unsupported(format!(
                "a communicator can have at most {} GPU ranks",
                abi::MAX_RANKS
            )));
        }
        let (programs, operands) = Programs::lower(rank, ranks);
        let resources = Arc::new(Resources::new(meeting, gpu, settings, &operands)?);
        let layout = &resources.layout;
        info!(
            Init,
            "Using {}: {} KiB a rank, Max CTAs {}, Min CTAs {}",
            layout.path.name(),
            layout.arena_bytes() >> 10,
            layout.blocks,
            layout.fewest_blocks
        );
        let launcher = Launcher::new(membership, &resources, programs, settings);
        Ok(Self {
            membership: Arc::clone(membership),
            policy: Policy::new(settings, layout.crossovers(), ranks),
            queue: Mutex::new(Queue::new(launcher, &resources, settings.graph_mixing)?),
            deregistered: Mutex::default(),

            resources,
        })
    }

    /// The algorithms that calls get.
    #[inline]
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Queues `requests`: the collectives in order, then the sends and receives together.
    ///
    /// # Safety
    /// The requests and their streams must be valid, and their buffers valid until they have run.
    #[inline]
    pub unsafe fn run(&self, requests: &[Request]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { group::run_one(self, requests) }
    }

    /// Fails if a kernel has, or the communicator. It takes no lock and makes no CUDA call.
    #[inline]
    pub fn check(&self) -> Result<()> {
        // Acquire: a kernel writes the details first.
        match self.resources.status().trouble.load(Acquire) {
            0 => self.membership.check(),
            trouble => Err(self
                .membership
                .raise(self.explain(trouble).on_link(self.resources.layout.path.name()))),
        }
    }

    #[cold]
    fn explain(&self, trouble: u32) -> Error {
        let (status, membership) = (self.resources.status(), &self.membership);
        let [peer, number, own, theirs] =
            [&status.peer, &status.number, &status.own_signature, &status.peer_signature]
                .map(|word| word.load(Relaxed));
        match (trouble, peer as usize) {
            (abi::MISMATCH, peer) => {
                mismatch(number, (membership.rank(), Signature(own)), (peer, Signature(theirs)))
            }
            (abi::DEPARTURE, peer) if peer < membership.ranks() => membership.departure_of(peer),
            _ => Error::internal(format!("a kernel reported trouble {trouble} with rank {peer}")),
        }
    }

    /// Ends the waits of all kernels, running or queued.
    pub fn abort(&self) {
        self.resources.status().abort.store(1, Release);
    }

    /// Whether all queued work has run.
    pub fn is_idle(&self) -> Result<bool> {
        self.resources.latest_work.has_happened()
    }

    /// Waits until all queued work has run, or for a short while if the communicator has failed.
    pub fn drain(&self) -> Result<()> {
        let (mut backoff, mut failed_at) = (Backoff::new(true), None);
        while !self.is_idle()? {
            if self.check().is_err() {
                self.abort();
                if failed_at.get_or_insert_with(Instant::now).elapsed() > FAILED_DRAIN {
                    break;
                }
            }
            backoff.pause();
        }
        self.check()
    }

    /// Lets peers use the allocation that holds `address` directly, if they can. Returns the key
    /// to deregister it by.
    pub fn register(&self, address: usize) -> Option<u64> {
        lock(&self.queue).launcher.registry.register(address)
    }

    /// Undoes [`register`](Self::register), without waiting for the GPU or a peer.
    pub fn deregister(&self, key: u64) {
        lock(&self.deregistered).push(key);
    }

    /// Gives the memory of dropped executors a moment to be freed.
    pub fn settle() {
        reaper::settle();
    }

    /// Has peers unmap deregistered buffers, once no queued work or graph can use them.
    fn withdraw_deregistered(&self) {
        let Ok(mut queue) = self.queue.try_lock() else { return };
        let registry = &mut queue.launcher.registry;
        std::mem::take(&mut *lock(&self.deregistered))
            .into_iter()
            .for_each(|key| registry.deregister(key));
        if registry.has_retired() && self.is_idle().unwrap_or(true) {
            let retired = registry.take_retired(Membership::WITHDRAWALS);
            drop(queue);
            self.membership.withdraw(&retired);
        }
    }
}

impl Attendant for Executor {
    fn import(&self, owner: usize, key: u64, handle: &[u8], _: Option<OwnedFd>) -> Result<usize> {
        let imported = ImportedMemory::open(self.resources.gpu, handle)?;
        let address = imported.address;
        lock(&self.resources.imports).insert((owner, key), Buried::new(imported));
        Ok(address)
    }

    fn forget(&self, owner: usize, key: u64) {
        lock(&self.resources.imports).remove(&(owner, key));
    }

    /// Carries news between the kernels and the other ranks.
    fn tick(&self) {
        if self.check().is_err() {
            self.abort();
        }
        self.membership
            .gone()
            .for_each(|peer| self.resources.status().gone[peer].store(1, Release));
        self.withdraw_deregistered();
    }
}
