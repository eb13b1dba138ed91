use std::marker::PhantomData;
use std::ops::Range;
use std::{fmt, ptr};

use allhands_cuda::{Gpu, ShareableMemory};
use allhands_health::Rounds;
use allhands_memory::{Allocation, Series, Windows};

use crate::executor::Executor;
use crate::size::bytes_of;
use crate::{Buffer, BufferMut, Communicator, Device, Element, Error, Result};

/// Memory on every rank of a communicator, which the ranks of a machine can load and store directly.
/// Each rank's share is its *part*. Large collectives on it are zero-copy. For an all-gather or an
/// all-to-all [on copy engines](crate::CallConfig::use_copy_engines), all ranks must then pass the
/// same windows.
///
/// Dropping it needs no other rank: a part lasts until all that reach it have dropped the window.
///
/// ```
/// use allhands::{Communicator, Config, Device, ReduceOp};
///
/// let ranks = Communicator::new_all(&[Config::new(Device::Host), Config::new(Device::Host)])?;
/// let program = |communicator: &Communicator| {
///     let (rank, mut window) = (communicator.rank(), communicator.window::<u32>(1)?);
///     window.write(0, &[10 + rank as u32])?;
///     communicator.all_reduce_in_place(&mut [0u8], ReduceOp::Sum)?;
///     // SAFETY: the peer wrote its part before the all-reduce, and does not write it again.
///     assert_eq!(unsafe { *window.address_of(1 - rank).unwrap() }, 11 - rank as u32);
///     Ok::<_, allhands::Error>(())
/// };
/// std::thread::scope(|scope| {
///     ranks.iter().for_each(|rank| _ = scope.spawn(|| program(rank).unwrap()));
/// });
/// # Ok::<(), allhands::Error>(())
/// ```
pub struct Window<T> {
    /// Dropped first, because on a GPU that waits for the kernels that use the window.
    memory: Memory,
    pub(crate) raw: allhands_memory::Window,
    /// The length of each rank's part, in bytes.
    sizes: Vec<usize>,
    elements: PhantomData<T>,
}

enum Memory {
    Host(Allocation),
    /// With the stream that copies to and from it.
    Gpu(ShareableMemory, allhands_cuda::Stream),
}

impl Memory {
    fn zeroed(gpu: Option<Gpu>, bytes: usize, is_shared: bool) -> Result<Self> {
        allhands_sys::reserve_standard_descriptors();
        let Some(gpu) = gpu else { return Allocation::new(bytes).map(Self::Host) };
        let memory = ShareableMemory::new(gpu, bytes, is_shared)?;
        let stream = allhands_cuda::Stream::new(gpu)?;
        // SAFETY: the range is the allocation, whose drop waits for the GPU.
        unsafe { stream.fill(memory.address(), bytes, 0) }?;
        stream.synchronize().map(|()| Self::Gpu(memory, stream))
    }

    fn address(&self) -> usize {
        match self {
            Self::Host(allocation) => allocation.address(),
            Self::Gpu(memory, _) => memory.address(),
        }
    }

    /// # Safety
    /// Both ranges must be valid, and apart.
    unsafe fn copy(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            Self::Host(_) => unsafe { ptr::copy_nonoverlapping(from as *const u8, to as _, bytes) },
            // SAFETY: likewise.
            Self::Gpu(_, stream) => unsafe { stream.copy_and_wait(from, to, bytes) }?,
        }
        Ok(())
    }
}

impl Communicator {
    /// Makes a window in which this rank's part is `len` zeros. Every rank must call it, and may
    /// give another length. If one cannot allocate or map, the call fails on all.
    pub fn window<T: Element>(&self, len: usize) -> Result<Window<T>> {
        self.check()?;
        self.check_awake()?;
        let turn = self.take_turn()?;
        let mut rounds = Rounds::new(&self.exchange, &turn.interrupt)?;
        let mut agree = |own: Result<usize>| -> Result<Vec<usize>> {
            let own = own.map_err(|error| error.within(format_args!("rank {}", self.rank())));
            rounds.all_gather(&own)?.into_iter().collect()
        };
        let (gpu, is_shared) = (self.resolved.gpu, self.windows().are_shared());
        let memory = bytes_of::<T>(len).and_then(|bytes| Memory::zeroed(gpu, bytes, is_shared));
        let sizes = agree(memory.as_ref().map(|_| len * size_of::<T>()).map_err(Error::clone))?;
        let (memory, bytes) = (memory?, sizes[self.rank()]);
        let raw = self.open_window(Series::Library, memory.address(), bytes, true);
        agree(raw.connect().map(|()| bytes))?;
        Ok(Window { memory, raw, sizes, elements: PhantomData })
    }

    /// This rank's *load/store team*: consecutive ranks that all reach each other's parts of a
    /// [`Window`]. All teams have the same size. Usually a team is the ranks of a machine.
    pub fn team(&self) -> Range<usize> {
        self.windows().team()
    }

    /// What all of this rank's windows have in common. It is for the project's own language bindings.
    #[doc(hidden)]
    pub fn windows(&self) -> &Windows {
        match &*self.executor {
            Executor::Host(executor) => executor.windows(),
            Executor::Cuda(executor) => executor.windows(),
        }
    }

    /// What serves the program's own kernels. It is for the project's own language bindings.
    #[doc(hidden)]
    pub fn gpu_executor(&self) -> Option<&allhands_cuda::Executor> {
        self.executor.on_gpu()
    }

    /// Opens a window on the program's own memory, and waits for no other rank. It is for the
    /// project's own language bindings, and not for a forked child.
    #[doc(hidden)]
    pub fn open_window(
        &self,
        series: Series,
        address: usize,
        bytes: usize,
        is_symmetric: bool,
    ) -> allhands_memory::Window {
        match &*self.executor {
            Executor::Host(executor) => {
                executor.listen();
                executor.windows().open_on_host(series, address, bytes)
            }
            Executor::Cuda(executor) => executor.open_window(series, address, bytes, is_symmetric),
        }
    }
}

impl<T: Element> Window<T> {
    /// The number of elements in this rank's part.
    pub fn len(&self) -> usize {
        self.raw.bytes() / size_of::<T>()
    }

    /// Whether this rank's part has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of elements in the part of `rank`, on whichever machine; or `None` if there is no
    /// such rank.
    pub fn len_of(&self, rank: usize) -> Option<usize> {
        self.sizes.get(rank).map(|bytes| bytes / size_of::<T>())
    }

    /// Where this rank, or its GPU, loads and stores the part of `rank`. It is `None` for a rank on
    /// another machine, and for all peers if their GPUs lack peer access or VMM memory.
    ///
    /// The address holds until the window is dropped. The program must order its accesses against
    /// the owner's, with a barrier for example.
    pub fn address_of(&self, rank: usize) -> Option<*mut T> {
        self.sizes.get(rank)?;
        self.raw.range_of(rank).ok()?.map(|(address, _)| address as *mut T)
    }

    /// Copies this rank's elements from `start` on. On a GPU it does not wait for queued work.
    pub fn read(&self, start: usize, elements: &mut [T]) -> Result<()> {
        let from = self.locate(start, elements.len())?;
        // SAFETY: the range is within the part, to which no reference exists.
        unsafe { self.memory.copy(from, elements.as_mut_ptr() as usize, size_of_val(elements)) }
    }

    /// Overwrites this rank's elements from `start` on. On a GPU it does not wait for queued work.
    pub fn write(&mut self, start: usize, elements: &[T]) -> Result<()> {
        let to = self.locate(start, elements.len())?;
        // SAFETY: as for `read`.
        unsafe { self.memory.copy(elements.as_ptr() as usize, to, size_of_val(elements)) }
    }

    fn locate(&self, start: usize, len: usize) -> Result<usize> {
        if start.saturating_add(len) > self.len() {
            let message = format!("{len} elements from {start} do not lie within {}", self.len());
            return Err(Error::invalid_argument(message));
        }
        Ok(self.raw.address() + start * size_of::<T>())
    }
}

// SAFETY: the memory lasts until the drop, which waits for the GPU.
unsafe impl<T: Element> Buffer for Window<T> {
    type Element = T;

    fn as_raw(&self) -> (*const T, usize) {
        (self.raw.address() as *const T, self.len())
    }

    fn device(&self) -> Device {
        match &self.memory {
            Memory::Host(_) => Device::Host,
            Memory::Gpu(_, stream) => Device::Cuda(stream.gpu().ordinal()),
        }
    }
}

// SAFETY: as above, and peers get only raw pointers to the elements.
unsafe impl<T: Element> BufferMut for Window<T> {
    fn as_raw_mut(&mut self) -> *mut T {
        self.raw.address() as *mut T
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("bytes", &self.raw.bytes()).finish_non_exhaustive()
    }
}
