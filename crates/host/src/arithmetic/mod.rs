//! Vector reductions and copies, compiled for several instruction sets and picked at run time.

pub(crate) mod cache;
mod copy;
mod isa;
mod kernel;
mod number;

use allhands_core::{DataType, Fold};
pub(crate) use copy::{Copying, copy};
use isa::Level;

/// A run of elements to read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Source {
    pub(crate) address: usize,
    /// The bits of the element by which a scaled sum multiplies it.
    pub(crate) factor: u64,
}

/// A run of elements to write.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Target {
    pub(crate) address: usize,
    /// Whether to write past the caches.
    pub(crate) streams: bool,
}

impl Target {
    #[inline]
    pub(crate) fn cached(address: usize) -> Self {
        Self { address, streams: false }
    }

    /// For `bytes` in a slot whose readers do not write it.
    #[inline(always)]
    pub(crate) fn for_readers(address: usize, bytes: usize) -> Self {
        Self { address, streams: cache::shuns_shared_lines(bytes) }
    }

    /// How many of `bytes` come before streaming starts: it pays only for whole cache lines.
    #[inline(always)]
    fn head(self, bytes: usize) -> usize {
        if self.streams { (self.address.wrapping_neg() % cache::LINE).min(bytes) } else { 0 }
    }
}

/// Folds `sources` from left to right into every one of `targets`. A target may be a source, but
/// may not overlap one in any other way.
pub(crate) struct Job<'a> {
    pub(crate) sources: &'a [Source],
    pub(crate) targets: &'a [Target],
    pub(crate) bytes: usize,
    /// So many sources at the front are partial results, which are scaled already.
    pub(crate) partials: usize,
    /// What [`Fold::DividedSum`] divides by.
    pub(crate) divisor: usize,
}

/// Runs a [`Job`].
///
/// # Safety
/// The job's sources must be readable and its targets writable, and nobody else may write them.
pub(crate) type Kernel = unsafe fn(&Job<'_>);

/// The name of the instruction set that reductions use on this machine.
pub fn instruction_set() -> &'static str {
    Level::best().name()
}

#[inline(always)]
pub(crate) fn kernel(data_type: DataType, fold: Fold) -> Kernel {
    kernel::select(Level::best(), data_type, fold)
}

#[cfg(test)]
mod tests;
