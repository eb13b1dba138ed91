//! Loading and launching the kernels.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use allhands_core::{Cause, Error, ErrorKind, Result, lock};
use allhands_sys::cuda::Handle;
use allhands_sys::cuda::constants::DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;

use crate::Gpu;
use crate::abi::{STAGED_PACKS, StageArguments};

const PTX: &str = concat!(include_str!("../kernels/kernels.ptx"), "\0");

#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    gpu: Gpu,
    function: Handle,
}

/// The shape of a launch.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub(crate) blocks: usize,
    pub(crate) threads: usize,
}

impl Kernel {
    /// # Safety
    /// `arguments` must point to what the kernel takes, whose addresses must be valid while it
    /// runs. `stream` must be a stream, and the GPU's context must be current.
    #[inline]
    pub(crate) unsafe fn launch(
        &self,
        grid: Grid,
        stream: Handle,
        arguments: &[*const c_void],
    ) -> Result<()> {
        let (blocks, threads, arguments) =
            (grid.blocks as u32, grid.threads as u32, arguments.as_ptr().cast_mut().cast());
        // SAFETY: the caller's promise. The driver only reads the arguments.
        unsafe {
            cu!(
                self.gpu.driver,
                cuLaunchKernel(
                    self.function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    ptr::null_mut()
                )
            )
        }
    }
}

pub(crate) fn argument<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}

#[derive(Clone, Copy)]
pub(crate) struct Kernels {
    pub(crate) one_shot: Kernel,
    pub(crate) run_plan: Kernel,
    pub(crate) transfer: Kernel,
    stage: Kernel,
    pub(crate) probe: Kernel,
}

impl Kernels {
    /// Loads all kernels, once for each context. Loading one later, while a peer's kernel spins,
    /// could deadlock.
    pub(crate) fn of(gpu: Gpu) -> Result<Self> {
        static LOADED: Mutex<BTreeMap<u64, Arc<Mutex<Option<Kernels>>>>> =
            Mutex::new(BTreeMap::new());
        let (_entered, mut id) = (gpu.enter()?, 0);
        // SAFETY: `id` is a valid place for the result.
        unsafe { cu!(gpu.driver, cuCtxGetId(gpu.context, &mut id)) }?;
        let entry = Arc::clone(lock(&LOADED).entry(id).or_default());
        let mut loaded = lock(&entry);
        match *loaded {
            Some(kernels) => Ok(kernels),
            None => Ok(*loaded.insert(Self::load(gpu)?)),
        }
    }

    /// Queues writing `items`, which have no padding and a size that 16 divides, to `address`.
    ///
    /// # Safety
    /// There must be room there. `stream` must be a stream, and the GPU's context must be current.
    pub(crate) unsafe fn stage<T: Copy>(
        &self,
        items: &[T],
        address: usize,
        stream: Handle,
    ) -> Result<()> {
        const { assert!(size_of::<T>().is_multiple_of(16) && align_of::<T>() >= 8) };
        // SAFETY: the items are that many initialised and aligned words.
        let packs = unsafe {
            std::slice::from_raw_parts(items.as_ptr().cast::<[u64; 2]>(), size_of_val(items) / 16)
        };
        for (piece, to) in packs.chunks(STAGED_PACKS).zip((address..).step_by(16 * STAGED_PACKS)) {
            let mut arguments =
                StageArguments { to, count: piece.len(), ..StageArguments::default() };
            arguments.packs[..piece.len()].copy_from_slice(piece);
            let grid = Grid { blocks: 1, threads: STAGED_PACKS };
            // SAFETY: the caller's promise.
            unsafe { self.stage.launch(grid, stream, &[argument(&arguments)]) }?;
        }
        Ok(())
    }

    fn load(gpu: Gpu) -> Result<Self> {
        if gpu.attribute(DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < 7 {
            return Err(Error::new(ErrorKind::Cuda, format!("the {} is too old", gpu.name()?))
                .because(Cause::GpuArchNotBuilt));
        }
        let mut module = 0;
        // SAFETY: the text ends in a NUL.
        unsafe { cu!(gpu.driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let kernel = |name: &CStr| {
            let mut function = 0;
            // SAFETY: the module is never unloaded.
            unsafe { cu!(gpu.driver, cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            Ok::<_, Error>(Kernel { gpu, function })
        };
        Ok(Self {
            one_shot: kernel(c"one_shot")?,
            run_plan: kernel(c"run_plan")?,
            transfer: kernel(c"transfer")?,
            stage: kernel(c"stage")?,
            probe: kernel(c"probe")?,
        })
    }
}
