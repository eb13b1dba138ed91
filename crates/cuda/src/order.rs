//! Keeps a rank's work in the order in which it was issued, across streams and graphs.
//!
//! One event follows the latest work. Eager work waits for it and records it again. A captured
//! graph does the same with two nodes, one before its first kernel and one after its last.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Weak};

use allhands_core::{Error, Result};
use allhands_sys::cuda::Handle;
use allhands_sys::cuda::constants::*;

use crate::Gpu;
use crate::resources::Resources;

/// A capture that a stream is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Capturing {
    id: u64,
    graph: Handle,
}

/// The capture that `stream` is in, and if asked for, the node that it ends in.
///
/// # Safety
/// `stream` must be a stream, and the GPU's context must be current.
#[inline]
pub(crate) unsafe fn capturing(
    gpu: &Gpu,
    stream: Handle,
    last_node: Option<&mut Handle>,
) -> Result<Option<Capturing>> {
    let (mut status, mut id, mut graph, mut nodes, mut count) = (0, 0, 0, ptr::null(), 0);
    let (nodes_at, count_at) = if last_node.is_some() {
        (&raw mut nodes, &raw mut count)
    } else {
        (ptr::null_mut(), ptr::null_mut())
    };
    // SAFETY: the caller's promise; the pointers are to live values or optional.
    unsafe {
        cu!(
            gpu.driver,
            cuStreamGetCaptureInfo(stream, &mut status, &mut id, &mut graph, nodes_at, count_at)
        )
    }?;
    match status {
        STREAM_CAPTURE_STATUS_NONE => return Ok(None),
        STREAM_CAPTURE_STATUS_ACTIVE => {}
        _ => return Err(Error::invalid_usage("the stream's graph capture has been invalidated")),
    }
    if let Some(last_node) = last_node.filter(|_| count > 0) {
        // SAFETY: the driver's array has `count` nodes.
        *last_node = unsafe { *nodes };
    }
    Ok(Some(Capturing { id, graph }))
}

/// What a graph holds on to: the communicator's memory outlives it, though not the communicator.
type GraphHold = Arc<Arc<Resources>>;

/// Has strong references while a graph, or a replay of it, exists.
pub(crate) type GraphLife = Weak<Arc<Resources>>;

struct Capture {
    id: u64,
    hold: GraphLife,
    last_stream: Handle,
    /// Our last kernel in the graph, and the node that records the event after it.
    last_node: Handle,
    record_node: Handle,
}

pub(crate) struct Order {
    resources: Arc<Resources>,
    mixes_graphs: bool,
    /// The id of the stream of the latest work, while that is certain. Handles can be reused.
    last_stream: Option<u64>,
    was_captured: bool,
    captures: Vec<Capture>,
}

impl Order {
    pub(crate) fn new(resources: Arc<Resources>, mixes_graphs: bool) -> Self {
        Self {
            resources,
            mixes_graphs,
            last_stream: None,
            was_captured: false,
            captures: Vec::new(),
        }
    }

    /// The life of the graph that is being captured, once [`before`](Self::before) has seen it.
    pub(crate) fn life_of(&self, capturing: Capturing) -> &GraphLife {
        &self
            .captures
            .iter()
            .rfind(|capture| capture.id == capturing.id)
            .expect("`before` added it")
            .hold
    }

    /// Makes `stream` wait for the earlier work.
    ///
    /// # Safety
    /// `stream` must be a stream that is in `capturing`, and the GPU's context must be current.
    #[inline]
    pub(crate) unsafe fn before(
        &mut self,
        stream: Handle,
        capturing: Option<Capturing>,
    ) -> Result<()> {
        let (driver, event, mut id) =
            (self.resources.gpu.driver, self.resources.latest_work.handle, 0);
        // SAFETY: the caller's promise.
        unsafe {
            let Some(capturing) = capturing else {
                cu!(driver, cuStreamGetId(stream, &mut id))?;
                // A graph may have been replayed on any stream since.
                if self.last_stream != Some(id) || (self.was_captured && self.mixes_graphs) {
                    cu!(driver, cuStreamWaitEvent(stream, event, 0))?;
                }
                self.last_stream = Some(id);
                return Ok(());
            };
            match self.captures.iter_mut().rfind(|capture| capture.id == capturing.id) {
                Some(capture) if capture.last_node == 0 || capture.last_stream == stream => Ok(()),
                Some(capture) => {
                    cu!(
                        driver,
                        cuStreamUpdateCaptureDependencies(
                            stream,
                            &capture.last_node,
                            1,
                            STREAM_ADD_CAPTURE_DEPENDENCIES
                        )
                    )
                }
                None => self.enter_graph(stream, capturing),
            }
        }
    }

    /// Marks what is now on `stream` as the latest work.
    ///
    /// # Safety
    /// As for [`before`](Self::before), which must have succeeded.
    #[inline]
    pub(crate) unsafe fn after(
        &mut self,
        stream: Handle,
        capturing: Option<Capturing>,
    ) -> Result<()> {
        let (gpu, event) = (&self.resources.gpu, self.resources.latest_work.handle);
        // SAFETY: the caller's promise. The nodes are of a graph that is still being captured.
        unsafe {
            let Some(Capturing { id, graph }) = capturing else {
                return cu!(gpu.driver, cuEventRecord(event, stream));
            };
            let capture = self
                .captures
                .iter_mut()
                .rfind(|capture| capture.id == id)
                .expect("`before` added it");
            let earlier = capture.last_node;
            self::capturing(gpu, stream, Some(&mut capture.last_node))?;
            capture.last_stream = stream;
            if capture.last_node == earlier {
                Ok(())
            } else if capture.record_node == 0 {
                cu!(
                    gpu.driver,
                    cuGraphAddEventRecordNode(
                        &mut capture.record_node,
                        graph,
                        &capture.last_node,
                        1,
                        event
                    )
                )
            } else {
                // The graph stays a plain chain, which replays fastest.
                cu!(
                    gpu.driver,
                    cuGraphRemoveDependencies(graph, &earlier, &capture.record_node, 1)
                )?;
                cu!(
                    gpu.driver,
                    cuGraphAddDependencies(graph, &capture.last_node, &capture.record_node, 1)
                )
            }
        }
    }

    unsafe fn enter_graph(
        &mut self,
        stream: Handle,
        Capturing { id, graph }: Capturing,
    ) -> Result<()> {
        unsafe extern "C" fn let_go(hold: *mut c_void) {
            // SAFETY: the driver hands back, once, the pointer made below. A callback may not call
            // CUDA, so the rest is left to the reaper.
            crate::reaper::bury(unsafe { GraphHold::from_raw(hold.cast()) });
        }
        let (driver, hold, mut object) =
            (self.resources.gpu.driver, GraphHold::new(Arc::clone(&self.resources)), 0);
        self.was_captured = true;
        self.captures.retain(|capture| capture.hold.strong_count() > 0);
        self.captures.push(Capture {
            id,
            hold: Arc::downgrade(&hold),
            last_stream: 0,
            last_node: 0,
            record_node: 0,
        });
        // SAFETY: `before`'s caller's promise.
        unsafe {
            let hold = Arc::into_raw(hold).cast_mut().cast();
            cu!(
                driver,
                cuUserObjectCreate(&mut object, hold, let_go, 1, USER_OBJECT_NO_DESTRUCTOR_SYNC)
            )?;
            cu!(driver, cuGraphRetainUserObject(graph, object, 1, GRAPH_USER_OBJECT_MOVE))?;
            if self.mixes_graphs {
                cu!(
                    driver,
                    cuStreamWaitEvent(
                        stream,
                        self.resources.latest_work.handle,
                        EVENT_WAIT_EXTERNAL
                    )
                )?;
            }
        }
        Ok(())
    }
}
