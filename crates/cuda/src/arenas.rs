//! Gives every rank an arena that its peers can write.

use std::any::Any;
use std::sync::Arc;

use allhands_control::Meeting;
use allhands_core::Result;
use allhands_sys::cuda::constants::ERROR_PEER_ACCESS_ALREADY_ENABLED;

use crate::layout::{Layout, Path};
use crate::memory::{self, DeviceMemory, ImportedMemory, PinnedMemory};
use crate::{Gpu, Stream};

#[derive(Default)]
pub(crate) struct Arenas {
    /// Where this rank's GPU sees each rank's arena.
    pub(crate) addresses: Vec<usize>,
    /// Whether a rank of this process is in another context.
    pub(crate) spans_contexts: bool,
    /// Any rank may leave first: siblings hold its arena here, and the driver keeps the memory for
    /// as long as another process has it mapped.
    holds: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Arenas {
    /// All ranks call it together. The inner error is this rank's reason why `layout`'s path
    /// cannot be used; the outer one fails the communicator.
    pub(crate) fn connect(
        &mut self,
        meeting: &mut Meeting,
        layout: &Layout,
        stream: &Stream,
    ) -> Result<Result<()>> {
        match layout.path {
            Path::Peer => self.on_gpus(meeting, layout, stream),
            Path::Host => self.on_host(meeting, layout, stream.gpu).map(Ok),
        }
    }

    fn on_gpus(
        &mut self,
        meeting: &mut Meeting,
        layout: &Layout,
        stream: &Stream,
    ) -> Result<Result<()>> {
        let (gpu, ranks) = (stream.gpu, meeting.cards().len());
        let own = Arc::new(DeviceMemory::new(
            gpu,
            if ranks > 1 { layout.arena_bytes() } else { layout.flag_bytes() },
        )?);
        self.holds.push(own.clone());
        // SAFETY: the range is within the allocation, which `holds` keeps.
        unsafe { stream.fill(own.address(), layout.flag_bytes(), 0) }?;
        stream.synchronize()?;

        let is_alone = (0..ranks).all(|peer| meeting.is_sibling(peer));
        let handle = if is_alone { Ok(Vec::new()) } else { memory::export(&gpu, own.address()) };
        let handles = meeting.all_gather(&handle)?;
        let siblings = meeting.share_in_process(Some(own))?;
        Ok(siblings.into_iter().zip(handles).try_for_each(|(sibling, handle)| match sibling {
            Some(arena) => self.reach_sibling(gpu, arena),
            None => {
                let imported = ImportedMemory::open(gpu, &handle?)?;
                self.addresses.push(imported.address);
                self.holds.push(Arc::new(imported));
                Ok(())
            }
        }))
    }

    fn reach_sibling(&mut self, gpu: Gpu, arena: Arc<DeviceMemory>) -> Result<()> {
        let context = arena.gpu.context;
        self.addresses.push(arena.address());
        self.holds.push(arena);
        if context == gpu.context {
            return Ok(());
        }
        self.spans_contexts = true;
        let _entered = gpu.enter()?;
        // SAFETY: the peer's context is live.
        match unsafe { (gpu.driver.cuCtxEnablePeerAccess)(context, 0) } {
            ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => gpu.driver.check("cuCtxEnablePeerAccess", status),
        }
    }

    fn on_host(&mut self, meeting: &mut Meeting, layout: &Layout, gpu: Gpu) -> Result<()> {
        let (ranks, each) = (meeting.cards().len(), layout.arena_bytes());
        let pinned =
            PinnedMemory::new(gpu, meeting.share_segment(ranks * each)?.map(ranks * each, true)?)?;
        self.addresses = (0..ranks).map(|rank| pinned.address + rank * each).collect();
        self.holds.push(Arc::new(pinned));
        Ok(())
    }
}
