//! A rank's executor, and the loop by which one thread drives any number of them.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use allhands_control::{Attendant, Meeting, Membership};
use allhands_core::settings::Settings;
use allhands_core::{
    Error, Kind, Pattern, Request, Result, ScalarValue, Signature, lock, self_copies,
};
use allhands_log::info;
use allhands_net::{Boxes, Network, Uplink};
use allhands_plan::{Cluster, Planner};
use allhands_sys::Backoff;
use allhands_transport::{Lease, Slots};

use crate::Progress;
use crate::allocation::{self, Imports};
use crate::arithmetic::{self, Target};
use crate::collective::{Collective, Plans};
use crate::endpoint::{Call, Endpoint, Operands, peers};
use crate::layout::Layout;
use crate::links::Reach;
use crate::offer::Access;
use crate::transfers::Transfers;

/// How long a failing rank waits for another process, which may be frozen, to let go of its buffers.
const LEASE_PATIENCE: Duration = Duration::from_millis(200);

/// Runs one rank's calls.
pub struct Executor {
    membership: Arc<Membership>,
    imports: Arc<Imports>,
    planner: Arc<Planner>,
    network: Option<Arc<Network>>,
    lease: Lease<Slots>,
    crowded: bool,
    streams_from: usize,
    pub(crate) state: Mutex<State>,
}

pub(crate) struct State {
    endpoint: Endpoint,
    pub(crate) plans: Plans,
    transfers: Transfers,
}

impl Executor {
    /// Sets up the shared memory, and the network if there is an `uplink`. All ranks of `meeting`
    /// call it together.
    pub fn new(
        meeting: &mut Meeting,
        membership: &Arc<Membership>,
        settings: &Settings,
        cluster: &Cluster,
        uplink: Option<Uplink>,
    ) -> Result<Self> {
        let (rank, ranks, crowded) = (membership.rank(), membership.ranks(), meeting.is_crowded());
        let machines = membership.machines();
        let layout = Layout::new(machines, crowded);
        let mapping = meeting.share_segment(layout.bytes())?.map(layout.bytes(), false)?;
        let ends = layout.divide(mapping, cluster.seat(rank).1);
        let geometry = layout.geometry();
        let allocate = Box::new(move || Boxes::private(geometry.box_bytes()));
        let network = uplink.map(|uplink| {
            Network::start(meeting, membership, settings, uplink, geometry, allocate)
        });
        let network = network.transpose()?.map(Arc::new);
        let planner = Arc::new(Planner::new(cluster, settings, &layout.profile()));
        let imports = Arc::<Imports>::default();
        let endpoint = Endpoint {
            rank,
            ranks,
            board: ends.board,
            lanes: ends.plan_lanes,
            reach: Reach::new(membership, network.clone()),
            message_bytes: layout.plan,
            pending: Vec::new(),
            access: Access::new(membership, Arc::clone(&imports), !settings.p2p_direct_disable),
            operands: Operands::default(),
            factors: vec![0; ranks],
        };
        let transfers = Transfers::new(ranks, ends.transfer_lane, layout);
        let plans = Plans::new(Arc::clone(&planner));
        info!(
            Init,
            "Using host memory: {} KiB shared by {} ranks, {} reductions{}",
            layout.bytes() >> 10,
            machines.local().len(),
            arithmetic::instruction_set(),
            if crowded { ", more ranks than CPUs" } else { "" }
        );
        Ok(Self {
            membership: Arc::clone(membership),
            imports,
            planner,
            network,
            lease: ends.lease,
            crowded,
            streams_from: layout.streams_from,
            state: Mutex::new(State { endpoint, plans, transfers }),
        })
    }

    /// What the rank's helper thread does for this executor.
    pub fn attendant(&self) -> Arc<dyn Attendant> {
        Arc::clone(&self.imports) as _
    }

    /// The algorithms that calls get.
    #[inline]
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// Waits until other machines have all that this rank has sent them.
    pub fn deliver(&self) {
        self.network.iter().for_each(|network| network.deliver());
    }

    /// Has peers map the range now rather than at its first use, if it is in an
    /// [`Allocation`](crate::Allocation).
    pub fn register(&self, address: usize, bytes: usize) {
        if self.network.is_none() {
            allocation::export(&self.membership, address, bytes);
        }
    }

    /// Runs `requests`: the collectives in order, and the sends and receives alongside them.
    ///
    /// # Safety
    /// The requests must be valid, and their buffers valid and untouched by others until this returns.
    #[inline]
    pub unsafe fn run(&self, requests: &[Request]) -> Result<()> {
        // SAFETY: the caller's promise.
        drive(&mut [unsafe { Batch::start(self, requests) }?])
    }
}

/// Runs several ranks' requests at once. A failure ends them all.
///
/// # Safety
/// As for [`Executor::run`]. No executor may appear twice.
pub unsafe fn run_group<'a>(
    work: impl Iterator<Item = (&'a Executor, &'a [Request])>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let batches = work.map(|(executor, requests)| unsafe { Batch::start(executor, requests) });
    drive(&mut batches.collect::<Result<Vec<_>>>()?)
}

#[inline]
fn drive(batches: &mut [Batch<'_>]) -> Result<()> {
    let crowded = batches.iter().any(|batch| batch.executor.crowded);
    let mut backoff = Backoff::new(crowded);
    loop {
        let mut progress = Progress::Done;
        for batch in batches.iter_mut().filter(|batch| !batch.is_done) {
            progress =
                progress.and(batch.poll(backoff.is_slow()).map_err(|error| batch.fail(error))?);
        }
        match progress {
            Progress::Done => return Ok(()),
            Progress::Advanced => backoff = Backoff::new(crowded),
            Progress::Blocked => backoff.pause(),
        }
    }
}

/// One rank's share of a group, under way.
struct Batch<'a> {
    executor: &'a Executor,
    state: MutexGuard<'a, State>,
    waiting: std::slice::Iter<'a, Request>,
    current: Option<Collective<'a>>,
    /// Tells a slow call from a stuck one.
    advances: u64,
    is_done: bool,
}

impl<'a> Batch<'a> {
    /// # Safety
    /// As for [`Executor::run`], until the batch is dropped.
    #[inline]
    unsafe fn start(executor: &'a Executor, requests: &'a [Request]) -> Result<Self> {
        let (membership, mut state) = (&executor.membership, lock(&executor.state));
        // A failure leaves the state half-way through a call, never to be used again.
        membership.check()?;
        for (from, to, bytes) in self_copies(requests, membership.rank())? {
            // SAFETY: the caller's promise.
            unsafe { arithmetic::copy(from, Target::cached(to), bytes) };
        }
        for request in
            requests.iter().filter(|request| request.is_transfer_with_peer(membership.rank()))
        {
            membership.record(Signature::of(request));
            // A small send does not wait, and so would not find out.
            if request.kind == Kind::Send && membership.is_gone(request.root) {
                return Err(membership.raise(membership.departure_of(request.root)));
            }
            state.endpoint.reach.open(request.root).map_err(|error| membership.raise(error))?;
            // SAFETY: the caller's promise.
            unsafe { state.transfers.add(request, membership) };
        }
        Ok(Self {
            executor,
            state,
            waiting: requests.iter(),
            current: None,
            advances: 0,
            is_done: false,
        })
    }

    /// With `suspicious`, it fails if it is waiting for a rank that is gone.
    #[inline]
    fn poll(&mut self, suspicious: bool) -> Result<Progress> {
        let membership = &*self.executor.membership;
        self.state.endpoint.reach.is_suspicious = suspicious;
        let progress = self.poll_collectives(suspicious)?;
        let State { endpoint: Endpoint { reach, .. }, transfers, .. } = &mut *self.state;
        let progress = progress.and(transfers.poll(reach)?).and(reach.flush()?);
        self.is_done = progress == Progress::Done;
        if !self.is_done {
            self.advances += u64::from(progress == Progress::Advanced);
            if suspicious && progress == Progress::Blocked {
                let collective =
                    self.current.as_ref().map(|it| (it.call.number, it.call.signature));
                membership.waiting(
                    self.advances,
                    collective,
                    self.state.transfers.heads(membership.rank()),
                );
            }
            membership.check()?;
        }
        Ok(progress)
    }

    #[inline]
    fn poll_collectives(&mut self, suspicious: bool) -> Result<Progress> {
        let (executor, membership) = (self.executor, &*self.executor.membership);
        let mut if_blocked = Progress::Blocked;
        loop {
            if self.current.is_none() {
                self.start_next_collective()?;
                if_blocked = Progress::Advanced;
            }
            let Some(current) = &mut self.current else { return Ok(Progress::Done) };
            let (State { endpoint, plans, .. }, number) = (&mut *self.state, current.call.number);
            match current.poll(endpoint, &executor.lease, plans)? {
                Progress::Advanced => return Ok(Progress::Advanced),
                Progress::Blocked => {
                    let deserted = |&peer: &usize| !membership.has_finished(peer, number);
                    let deserter = if suspicious { membership.gone().find(deserted) } else { None };
                    return deserter
                        .map_or(Ok(if_blocked), |peer| Err(membership.departure_of(peer)));
                }
                Progress::Done => {
                    membership.finish(number);
                    self.current = None;
                }
            }
        }
    }

    #[inline]
    fn start_next_collective(&mut self) -> Result<()> {
        let next = self.waiting.find_map(|request| match request.kind {
            Kind::Collective(collective) => Some((request, collective)),
            _ => None,
        });
        let Some((request, collective)) = next else { return Ok(()) };
        let (executor, State { endpoint, plans, .. }) = (self.executor, &mut *self.state);
        let (pattern, bytes, signature) =
            (Pattern::of(collective), request.block_bytes(), Signature::of(request));
        let choice = executor.planner.choose(collective, request.data_type, bytes)?;
        let (fold, factor) = request.fold(endpoint.ranks);
        let call = Call {
            request,
            collective,
            pattern,
            number: executor.membership.record(signature),
            signature,
            fold,
            factor: match factor {
                ScalarValue::Bits(bits) => bits,
                // SAFETY: whoever made the scalar vouched for its address.
                ScalarValue::At(address) => unsafe { request.data_type.read(address as *const u8) },
            },
            bytes,
            streams: pattern.output_blocks(endpoint.ranks) * bytes >= executor.streams_from,
        };
        // SAFETY: `start`'s caller vouched for the buffers until `drop`, which ends the lease.
        self.current = Some(unsafe { Collective::start(call, choice, endpoint, plans) }?);
        Ok(())
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        let membership = &self.executor.membership;
        let is_remote = error.peer().is_some_and(|peer| !membership.machines().is_local(peer));
        membership.raise(match error.link() {
            Some(_) => error,
            None => error.on_link(if is_remote { "the network" } else { "shared memory" }),
        })
    }

    #[cold]
    fn abandon(&mut self) {
        let Executor { membership, lease, .. } = self.executor;
        membership.give_up("a call because another call of its group failed");
        self.state.endpoint.access.release();
        let Some(Collective { call, .. }) = self.current.as_ref().filter(|current| current.is_open)
        else {
            return;
        };
        lease.revoke();
        let (rank, ranks) = (membership.rank(), membership.ranks());
        let (start, mut backoff) = (Instant::now(), Backoff::new(true));
        while let Some(peer) = peers(rank, ranks)
            .filter(|&peer| !lease.is_returned_by(peer))
            .max_by_key(|&peer| membership.is_sibling(peer))
        {
            let output = call.request.extents(rank, ranks).1;
            // SAFETY: the output is this call's, and no sibling holds the lease.
            let take_back = || unsafe { allocation::take_back(call.request.output, output) };
            if !membership.is_sibling(peer)
                && start.elapsed() > LEASE_PATIENCE
                && take_back().is_ok()
            {
                return;
            }
            backoff.pause();
        }
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_done {
            self.abandon();
        }
    }
}
