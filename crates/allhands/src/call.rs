use std::ffi::c_void;
use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ptr;

use allhands_core::{
    Address, CollectiveRequest, Direction, Matching, Party, Pattern, Request, StreamHandle,
    TransferRequest, Uneven, ValidRequest,
};

use crate::cuda::Stream;
use crate::one_sided::OneSidedCall;
use crate::{
    Buffer, BufferMut, CallConfig, Collective, DataType, Device, Element, Error, ReduceOp, Result,
};

/// One rank's part in an operation, with the buffers that it borrows. Hand it to
/// [`Communicator::run`](crate::Communicator::run) or [`Group::add`](crate::Group::add).
///
/// Counts follow from the buffers' lengths. A buffer that a rank does not use, such as the output
/// of a reduce on a rank other than the root, may have any length.
#[derive(Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    request: Request,
    buffers: Buffers,
    pub(crate) config: Option<CallConfig>,
    borrows: PhantomData<&'a mut ()>,
}

/// What is known of a buffer beside its address.
#[derive(Clone, Copy, Debug)]
struct Extent {
    len: usize,
    device: Device,
}

#[derive(Clone, Copy, Debug)]
enum Buffers {
    Raw,
    Separate {
        input: Extent,
        output: Extent,
    },
    InPlace(Extent),
    /// The request is a transfer only in that it has the source, the peer and the stream.
    OneSided(OneSidedCall),
    /// The call was given an option that it cannot have, for this reason.
    Refused(&'static str),
}

fn extent(buffer: &(impl Buffer + ?Sized)) -> Extent {
    Extent { len: buffer.as_raw().1, device: buffer.device() }
}

impl<'a> Call<'a> {
    #[inline(always)]
    fn collective(request: CollectiveRequest, buffers: Buffers) -> Self {
        Self { request: Request::Collective(request), buffers, config: None, borrows: PhantomData }
    }

    #[inline(always)]
    fn transfer(request: TransferRequest, buffer: Address, buffers: Buffers) -> Self {
        let request = Request::Transfer(TransferRequest { buffer, ..request });
        Self { request, buffers, config: None, borrows: PhantomData }
    }

    pub(crate) fn one_sided(request: TransferRequest, call: OneSidedCall) -> Self {
        Self::transfer(request, request.buffer, Buffers::OneSided(call))
    }

    /// A call that fails with `reason` when it is run.
    pub(crate) fn refused(reason: &'static str) -> Self {
        let request = TransferRequest::new(Direction::Send, 0, DataType::U8, 0);
        Self::transfer(request, request.buffer, Buffers::Refused(reason))
    }

    /// What [`one_sided`](Self::one_sided) was given, if the call is from there.
    #[inline(always)]
    pub(crate) fn as_one_sided(&self) -> Option<(TransferRequest, OneSidedCall)> {
        match (self.request, self.buffers) {
            (Request::Transfer(request), Buffers::OneSided(call)) => Some((request, call)),
            _ => None,
        }
    }

    /// The collective of `request` from `input` to `output`. Its count follows from their lengths.
    #[inline(always)]
    pub(crate) fn separate<T: Element>(
        request: CollectiveRequest,
        input: &'a (impl Buffer<Element = T> + ?Sized),
        output: &'a mut (impl BufferMut<Element = T> + ?Sized),
    ) -> Self {
        let buffers = Buffers::Separate { input: extent(input), output: extent(output) };
        let (input, output) = (Address::of(input.as_raw().0), Address::of(output.as_raw_mut()));
        Self::collective(CollectiveRequest { input, output, ..request }, buffers)
    }

    /// The collective of `request` within `data`. Its count follows from the length.
    #[inline(always)]
    pub(crate) fn in_place<T: Element>(
        request: CollectiveRequest,
        data: &'a mut (impl BufferMut<Element = T> + ?Sized),
    ) -> Self {
        let (buffers, address) = (Buffers::InPlace(extent(data)), Address::of(data.as_raw_mut()));
        Self::collective(CollectiveRequest { input: address, output: address, ..request }, buffers)
    }

    /// Sends `data` to `peer`. Sends match receives of their [tag](Self::with_tag) in order, and may
    /// wait until they are received: put those that must overlap in a [`Group`](crate::Group), or
    /// [submit](crate::Scope::submit) them.
    pub fn send<T: Element>(data: &'a (impl Buffer<Element = T> + ?Sized), peer: usize) -> Self {
        let extent = extent(data);
        let request = TransferRequest::new(Direction::Send, extent.len, T::DATA_TYPE, peer);
        Self::transfer(request, Address::of(data.as_raw().0), Buffers::InPlace(extent))
    }

    /// Receives `data` from `peer`, whose send must have the same length in bytes.
    pub fn receive<T: Element>(
        data: &'a mut (impl BufferMut<Element = T> + ?Sized),
        peer: usize,
    ) -> Self {
        let extent = extent(data);
        let request = TransferRequest::new(Direction::Receive, extent.len, T::DATA_TYPE, peer);
        Self::transfer(request, Address::of(data.as_raw_mut()), Buffers::InPlace(extent))
    }

    /// Replaces `data` with a message of any length and type from `peer`. On host memory only.
    pub fn receive_bytes(data: &'a mut Vec<u8>, peer: usize) -> Self {
        let request = TransferRequest {
            matching: Matching { any_length: true, ..Matching::default() },
            ..TransferRequest::new(Direction::Receive, 0, DataType::U8, peer)
        };
        Self::transfer(request, Address::of(ptr::from_mut(data)), Buffers::Raw)
    }

    /// Gives a send or a receive a tag in place of 0. A receive gets only messages with its tag, even
    /// if others were sent before them. On host memory only.
    #[inline]
    pub fn with_tag(mut self, tag: u64) -> Self {
        match &mut self.request {
            Request::Transfer(request) => request.matching.tag = tag,
            _ => self.buffers = Buffers::Refused("only a send or a receive can have a tag"),
        }
        self
    }

    /// Limits the thread blocks and the algorithms of a collective.
    #[inline]
    pub fn with_config(mut self, config: CallConfig) -> Self {
        match self.request {
            Request::Collective(_) => self.config = Some(config),
            _ => self.buffers = Buffers::Refused("only a collective can have a configuration"),
        }
        self
    }

    /// Lets a receive accept any tag. Its [`Request`](crate::Request) tells which it got. On host
    /// memory only.
    #[inline]
    pub fn with_any_tag(self) -> Self {
        self.change_receive(|receive| receive.matching.any_tag = true)
    }

    /// Lets a receive accept a message from any rank, in place of its peer. Its
    /// [`Request`](crate::Request) tells which it got. It fails if a rank dies meanwhile, or once all
    /// others have left. On host memory only.
    #[inline]
    pub fn with_any_source(self) -> Self {
        self.change_receive(|receive| (receive.matching.any_source, receive.peer) = (true, 0))
    }

    /// Has a receive drop a message whose length or type is not its own, and fail without failing the
    /// communicator. On host memory only.
    #[inline]
    pub fn failing_alone(self) -> Self {
        self.change_receive(|receive| receive.matching.fails_alone = true)
    }

    #[inline]
    fn change_receive(mut self, change: impl FnOnce(&mut TransferRequest)) -> Self {
        match &mut self.request {
            Request::Transfer(request) if !request.is_send() => change(request),
            _ => {
                self.buffers =
                    Buffers::Refused("only a receive can accept any tag or source, or fail alone")
            }
        }
        self
    }

    /// A collective with NCCL's arguments: `count` is the number of elements in one rank's chunk.
    /// `op` and `root` are ignored where the collective has none.
    ///
    /// # Safety
    /// Until the call has finished, the buffers that this rank uses must be valid on the
    /// communicator's device, and untouched by others. They may overlap only as in NCCL's in-place
    /// form of the collective.
    #[inline]
    pub unsafe fn raw_collective(
        collective: Collective,
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        data_type: DataType,
        op: ReduceOp,
        root: usize,
    ) -> Self {
        let pattern = Pattern::of(collective);
        let request = CollectiveRequest {
            input: Address::of(input),
            output: Address::of(output),
            op: if pattern.reduces() { op } else { ReduceOp::Sum },
            root: if pattern.is_rooted() { root } else { 0 },
            ..CollectiveRequest::new(collective, count, data_type)
        };
        Self::collective(request, Buffers::Raw)
    }

    /// [`send`](Self::send) from an address.
    ///
    /// # Safety
    /// As for [`raw_collective`](Self::raw_collective).
    #[inline]
    pub unsafe fn raw_send(
        data: *const c_void,
        count: usize,
        data_type: DataType,
        peer: usize,
    ) -> Self {
        let request = TransferRequest::new(Direction::Send, count, data_type, peer);
        Self::transfer(request, Address::of(data), Buffers::Raw)
    }

    /// [`receive`](Self::receive) to an address.
    ///
    /// # Safety
    /// As for [`raw_collective`](Self::raw_collective).
    #[inline]
    pub unsafe fn raw_receive(
        data: *mut c_void,
        count: usize,
        data_type: DataType,
        peer: usize,
    ) -> Self {
        let request = TransferRequest::new(Direction::Receive, count, data_type, peer);
        Self::transfer(request, Address::of(data), Buffers::Raw)
    }

    /// Queues the call on `stream` instead of the default stream. A host communicator ignores it.
    pub fn on(self, stream: &'a Stream) -> Self {
        // SAFETY: the stream is borrowed for as long as the call.
        unsafe { self.on_raw_stream(stream.as_raw()) }
    }

    /// Has a GPU record `event`, a `CUevent` or `cudaEvent_t`, once all thread blocks of this collective
    /// have started. That is CUDA's best effort, and needs an event that disables timing and is not shared
    /// with other processes or APIs. In a graph, in a group with
    /// other calls of the communicator, on copy engines and before CUDA 12.3, it is recorded only once the
    /// calls have ended. Null means no event, and an empty collective or a host communicator records none.
    ///
    /// # Safety
    /// The event must be valid until the call is run, and for as long as a graph holds the call.
    pub unsafe fn with_launch_event(mut self, event: *mut c_void) -> Self {
        match &mut self.request {
            Request::Collective(request) => {
                request.launch_event = NonZeroUsize::new(event as usize)
            }
            _ => self.buffers = Buffers::Refused("only a collective can have a launch event"),
        }
        self
    }

    /// Like [`on`](Self::on), for a `CUstream` or `cudaStream_t` made elsewhere.
    ///
    /// # Safety
    /// The stream must be valid until the call is run.
    #[inline]
    pub unsafe fn on_raw_stream(mut self, stream: *mut c_void) -> Self {
        match &mut self.request {
            Request::Collective(request) => request.stream = StreamHandle::of(stream),
            Request::Transfer(request) => request.stream = StreamHandle::of(stream),
        }
        self
    }

    /// Makes a collective uneven. The slices that `uneven` refers to must be borrowed for `'a`.
    #[inline(always)]
    pub(crate) fn with_counts(mut self, uneven: Uneven) -> Self {
        if let Request::Collective(request) = &mut self.request {
            request.uneven = Some(uneven);
        }
        self
    }

    /// The collective that this call is for and the type of its elements, if it is for one.
    #[inline(always)]
    pub(crate) fn as_collective(&self) -> Option<(Collective, DataType)> {
        match &self.request {
            Request::Collective(request) => Some((request.collective, request.data_type)),
            Request::Transfer(_) => None,
        }
    }

    /// The valid request that this call is for `rank`, whose executor alone may run it.
    #[inline(always)]
    pub(crate) fn to_request(
        &self,
        rank: usize,
        ranks: usize,
        device: Device,
    ) -> Result<ValidRequest<'a>> {
        let mut request = match self.buffers {
            Buffers::Raw => self.request,
            _ => self.fit_to_buffers(rank, ranks, device)?,
        };
        match (&mut request, device) {
            (_, Device::Host) => {}
            (Request::Collective(request), _) => crate::gpu_limits::fit(request)?,
            (Request::Transfer(request), _) => crate::gpu_limits::check_matching(request)?,
        }
        // SAFETY: typed buffers, counts and the stream are borrowed for `'a`, and `fit_to_buffers`
        // has checked the buffers' lengths and device. Raw ones were vouched for by whoever called
        // the `unsafe` constructor. A call that is run is consumed, so one thread runs the request.
        unsafe { ValidRequest::new(request, rank, ranks) }
    }

    /// Works out the count from the lengths of typed buffers, and checks that they fit the call.
    fn fit_to_buffers(&self, rank: usize, ranks: usize, device: Device) -> Result<Request> {
        let mut fitted = self.request;
        let require = |name: &str, extent: Extent, len: usize| {
            if extent.len != len {
                let message = format!(
                    "the {name} has {} elements, but on {ranks} ranks the call needs {len}",
                    extent.len
                );
                return Err(Error::invalid_argument(message));
            }
            if len > 0 && extent.device != device {
                let message = format!(
                    "the {name} is on {}, but the communicator is for {device}",
                    extent.device
                );
                return Err(Error::invalid_argument(message));
            }
            Ok(())
        };
        match (&mut fitted, self.buffers) {
            (
                Request::Collective(request @ CollectiveRequest { uneven: Some(_), .. }),
                Buffers::Separate { input, output },
            ) => {
                // SAFETY: the counts are borrowed for as long as the call.
                let [read, written] = unsafe { request.check_counts(rank, ranks) }?;
                read.map_or(Ok(()), |len| require("input", input, len))?;
                written.map_or(Ok(()), |len| require("output", output, len))?;
            }
            (Request::Collective(request), Buffers::Separate { input, output }) => {
                let pattern = request.pattern();
                let (input_chunks, output_chunks) =
                    (pattern.input_chunks(ranks), pattern.output_chunks(ranks));
                request.count = match pattern.senders {
                    Party::All => input.len / input_chunks,
                    Party::Root => output.len / output_chunks,
                };
                if pattern.senders.includes(rank, request.root) {
                    require("input", input, request.count * input_chunks)?;
                }
                if pattern.receivers.includes(rank, request.root) {
                    require("output", output, request.count * output_chunks)?;
                }
            }
            (Request::Collective(request), Buffers::InPlace(data)) => {
                let pattern = request.pattern();
                let chunks = pattern.most_chunks(ranks);
                request.count = data.len / chunks;
                require("buffer", data, request.count * chunks)?;
                let (input, output) = pattern.in_place_chunks(rank);
                request.input = request.input + input * request.chunk_bytes();
                request.output = request.output + output * request.chunk_bytes();
            }
            (Request::Transfer(_), Buffers::InPlace(data)) => require("buffer", data, data.len)?,
            (_, Buffers::OneSided(_)) => {
                return Err(Error::unsupported(
                    "on host memory, a one-sided call cannot be submitted",
                ));
            }
            (_, Buffers::Refused(reason)) => return Err(Error::invalid_argument(reason)),
            _ => unreachable!("only collectives have two buffers"),
        }
        Ok(fitted)
    }
}
