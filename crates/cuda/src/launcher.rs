//! Turns requests into kernel launches.

use std::sync::Arc;

use allhands_control::Membership;
use allhands_core::settings::{Protocol, Settings};
use allhands_core::{
    Collective, Error, Kind, Party, Pattern, Request, Result, ScalarValue, Signature, self_copies,
};
use allhands_plan::{Algorithm, Choice};
use allhands_sys::cuda::Handle;

use crate::abi::{self, INLINE_TRANSFERS, STAGED_TRANSFERS, THREADS};
use crate::kernels::{Grid, argument};
use crate::lowering::Programs;
use crate::order::GraphLife;
use crate::registry::Registry;
use crate::resources::Resources;

/// A direct plan has no slots. Between tiles it looks whether a peer has taken its buffers back.
const DIRECT_TILE: usize = 1 << 20;

pub(crate) struct Launcher {
    membership: Arc<Membership>,
    resources: Arc<Resources>,
    programs: Programs,
    /// By collective: whether `NCCL_PROTO` allows the kernel for small messages.
    allows_lines: Vec<bool>,
    pub(crate) registry: Registry,
    transfers: Vec<abi::Transfer>,
}

impl Launcher {
    pub(crate) fn new(
        membership: &Arc<Membership>,
        resources: &Arc<Resources>,
        programs: Programs,
        settings: &Settings,
    ) -> Self {
        let allows_lines = Collective::ALL.iter().map(|&collective| {
            let allowed = settings.protocols.allowed(collective);
            allowed.contains(Protocol::LowLatency) || allowed.contains(Protocol::LowLatency128)
        });
        Self {
            membership: Arc::clone(membership),
            resources: Arc::clone(resources),
            programs,
            allows_lines: allows_lines.collect(),
            registry: Registry::new(membership, resources, !settings.p2p_direct_disable),
            transfers: Vec::new(),
        }
    }

    /// # Safety
    /// The request must be valid, and its buffers valid until the kernel has run. `stream` must be
    /// a stream, and the GPU's context must be current.
    #[inline]
    pub(crate) unsafe fn collective(
        &mut self,
        collective: Collective,
        request: &Request,
        choice: Choice,
        stream: Handle,
        graph: Option<&GraphLife>,
    ) -> Result<()> {
        let Resources { kernels, layout, comm, operands, .. } = &*self.resources;
        let (pattern, ranks) = (Pattern::of(collective), self.membership.ranks());
        let call = describe(pattern, request, ranks);
        self.membership.record(Signature(call.signature));

        if let Some(grid) = layout.small_grid(call.bytes)
            && choice.staged == Algorithm::OneShot
            && self.allows_lines[collective as usize]
        {
            // SAFETY: these are the kernel's arguments; the rest is the caller's promise.
            return unsafe {
                kernels.one_shot.launch(grid, stream, &[argument(comm), argument(&call)])
            };
        }

        // The grid must not depend on the offer, which differs between ranks.
        let blocks = layout
            .blocks_for(call.bytes * pattern.input_blocks(ranks).max(pattern.output_blocks(ranks)));
        let staged = self.programs.get(collective, choice.staged, request.root);
        let mut arguments = abi::PlanArguments {
            comm: *comm,
            call,
            staged: staged.program(*operands, call.bytes, blocks, layout.tile_bytes),
            hears_first: staged.receives_first.into(),
            ..abi::PlanArguments::default()
        };
        if let Some(offered) =
            choice.try_direct.then(|| self.registry.offer(request, graph)).flatten()
        {
            let direct = self.programs.get(collective, Algorithm::Direct, request.root);
            arguments.direct = direct.program(*operands, call.bytes, blocks, DIRECT_TILE);
            (arguments.offers, arguments.hears_first, arguments.offered) = (1, 1, offered);
        }
        // SAFETY: as above.
        unsafe {
            kernels.run_plan.launch(
                Grid { blocks, threads: THREADS },
                stream,
                &[argument(&arguments)],
            )
        }
    }

    /// Launches the sends and receives among `requests`, all in one kernel.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective).
    pub(crate) unsafe fn transfers(&mut self, requests: &[Request], stream: Handle) -> Result<()> {
        let (queues, stripes) = self.list_transfers(requests)?;
        let Resources { kernels, layout, comm, .. } = &*self.resources;
        if queues > layout.most_queues {
            return Err(Error::unsupported(format!(
                "too many ranks share a GPU for {queues} sends and receives to run at once"
            )));
        }
        let blocks_per_queue = (layout.blocks / queues).clamp(1, stripes);
        let mut arguments = abi::TransferArguments {
            comm: *comm,
            count: self.transfers.len() as u32,
            blocks_per_queue: blocks_per_queue as u32,
            ..abi::TransferArguments::default()
        };
        // SAFETY: these are the kernel's arguments; the rest is the caller's promise.
        unsafe {
            match self.transfers.len() {
                count @ ..=INLINE_TRANSFERS => {
                    arguments.first[..count].copy_from_slice(&self.transfers)
                }
                _ => arguments.list = self.stage_transfers(stream)?,
            }
            let grid = Grid { blocks: queues * blocks_per_queue, threads: THREADS };
            kernels.transfer.launch(grid, stream, &[argument(&arguments)])
        }
    }

    /// Fills `self.transfers`, and returns the number of queues and the most stripes that any uses.
    fn list_transfers(&mut self, requests: &[Request]) -> Result<(usize, usize)> {
        let (layout, rank) = (&self.resources.layout, self.membership.rank());
        let (mut queue_of, mut queues, mut stripes) = ([[None; 2]; abi::MAX_RANKS], 0, 1);
        self.transfers.clear();
        let mut add = |peer: usize, sends: bool, buffer, bytes, signature| {
            let queue = *queue_of[peer][usize::from(sends)].get_or_insert(queues);
            let tile = layout.transfer_tile(bytes);
            (queues, stripes) = (queues.max(queue + 1), stripes.max(bytes.div_ceil(tile)));
            let (tile_bytes, peer) = (tile as u32, peer as u8);
            self.transfers.push(abi::Transfer {
                buffer,
                bytes,
                signature,
                tile_bytes,
                queue,
                peer,
                sends,
            });
        };
        for (from, to, bytes) in self_copies(requests, rank)? {
            add(rank, true, from, bytes, to as u64);
        }
        for request in requests.iter().filter(|request| request.is_transfer_with_peer(rank)) {
            self.membership.record(Signature::of(request));
            let sends = request.kind == Kind::Send;
            let buffer = if sends { request.input } else { request.output };
            add(
                request.root,
                sends,
                buffer,
                request.block_bytes(),
                Signature::of_transfer(request, rank).0,
            );
        }
        Ok((queues.into(), stripes.min(layout.stripes)))
    }

    /// Queues writing `self.transfers` to the GPU, and returns their address there.
    unsafe fn stage_transfers(&self, stream: Handle) -> Result<usize> {
        let list = self.resources.transfer_list(self.transfers.len())?;
        for (index, piece) in self.transfers.chunks(STAGED_TRANSFERS).enumerate() {
            let list = list + index * STAGED_TRANSFERS * size_of::<abi::Transfer>();
            let mut arguments =
                abi::StageArguments { list, count: piece.len(), ..abi::StageArguments::default() };
            arguments.transfers[..piece.len()].copy_from_slice(piece);
            let grid = Grid { blocks: 1, threads: STAGED_TRANSFERS };
            // SAFETY: the piece lies within the list, and `transfers`'s caller vouched for the rest.
            unsafe {
                self.resources.kernels.stage_transfers.launch(grid, stream, &[argument(&arguments)])
            }?;
        }
        Ok(list)
    }
}

#[inline]
fn describe(pattern: Pattern, request: &Request, ranks: usize) -> abi::Call {
    let (fold, factor) = request.fold(ranks);
    let (factor, factor_at) = match factor {
        ScalarValue::Bits(bits) => (bits, 0),
        ScalarValue::At(address) => (0, address),
    };
    abi::Call {
        input: request.input,
        output: request.output,
        bytes: request.block_bytes(),
        signature: Signature::of(request).0,
        factor,
        factor_at,
        data_type: request.data_type as u8,
        fold: fold as u8,
        element_bytes: request.data_type.size() as u8,
        root: request.root as u8,
        all_send: pattern.senders == Party::All,
        all_receive: pattern.receivers == Party::All,
        split: pattern.split,
        reduces: pattern.reduces(),
    }
}
