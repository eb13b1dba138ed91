//! Copies, alone and in pairs.

use allhands_core::{DataType, Fold};

use super::cache::{self, LINE};
use super::isa::{self, Isa, Level, STREAM_BYTES};
use super::{Job, Source, Target, kernel};

/// From this size the C library uses `rep movsb`, which some alignments slow several times.
const LONG: usize = 2048;

/// A copy yet to be made.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Copying {
    pub(crate) source: usize,
    pub(crate) target: Target,
    pub(crate) bytes: usize,
}

impl Copying {
    /// The source and the target may be the same.
    ///
    /// # Safety
    /// As for a [`Kernel`](super::Kernel).
    #[inline(always)]
    pub(crate) unsafe fn run(self) {
        // SAFETY: the caller's promise.
        unsafe { copy(self.source, self.target, self.bytes) }
    }

    /// Copies out of a slot that this rank alone reads, and leaves its lines quick to write again.
    ///
    /// # Safety
    /// As for [`run`](Self::run). The source must be writable, and nobody else may read it.
    #[inline(always)]
    pub(crate) unsafe fn take(self) {
        // SAFETY: the caller's promise.
        unsafe {
            if cache::shuns_shared_lines(self.bytes) {
                self.run_and_write_back()
            } else {
                self.run()
            }
        }
    }

    /// # Safety
    /// As for [`take`](Self::take).
    pub(super) unsafe fn run_and_write_back(self) {
        // SAFETY: the caller's promise.
        unsafe { copy_to_all(self.source, &[self.target, Target::cached(self.source)], self.bytes) }
    }

    /// Runs this copy and then `later`, whose target may be this one's source. If they are long it
    /// makes one pass, in which one's wait for memory hides behind the other's.
    ///
    /// # Safety
    /// As for [`run`](Self::run), for both. They may overlap in no other way.
    #[inline(always)]
    pub(crate) unsafe fn run_before(self, later: Self) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.bytes.min(later.bytes) >= LONG && !later.target.streams {
                return interleave(Level::best(), self, later);
            }
            self.run();
            later.run();
        }
    }

    fn part(self, start: usize, end: usize) -> Self {
        let target = Target { address: self.target.address + start, ..self.target };
        Self { source: self.source + start, target, bytes: end - start }
    }
}

/// Copies `bytes` from `source` to `target`, which may be the same.
///
/// # Safety
/// As for a [`Kernel`](super::Kernel).
#[inline(always)]
pub(crate) unsafe fn copy(source: usize, target: Target, bytes: usize) {
    if source == target.address || bytes == 0 {
        return;
    }
    // SAFETY: the caller's promise.
    unsafe {
        if target.streams || bytes >= LONG {
            copy_to_all(source, &[target], bytes);
        } else {
            std::ptr::copy(source as *const u8, target.address as *mut u8, bytes);
        }
    }
}

/// # Safety
/// As for a [`Kernel`](super::Kernel).
#[inline(always)]
unsafe fn copy_to_all(source: usize, targets: &[Target], bytes: usize) {
    let sources = &[Source { address: source, factor: 0 }];
    // SAFETY: the caller's promise. The sum of one byte is that byte.
    unsafe {
        kernel(DataType::U8, Fold::Sum)(&Job { sources, targets, bytes, partials: 0, divisor: 1 })
    }
}

/// # Safety
/// As for [`Copying::run_before`]. `level` must be one that this machine supports.
pub(super) unsafe fn interleave(level: Level, first: Copying, later: Copying) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn with_avx(first: Copying, later: Copying) {
        // SAFETY: the caller's promise.
        unsafe { blocks::<isa::Avx>(first, later) }
    }

    let common = first.bytes.min(later.bytes);
    let start = first.target.head(common);
    let end = start + (common - start) / LINE * LINE;
    // SAFETY: the caller's promise. Each part of `first` comes before the same part of `later`.
    unsafe {
        first.part(0, start).run();
        later.part(0, start).run();
        match level {
            Level::Baseline => {
                blocks::<isa::Portable>(first.part(start, end), later.part(start, end))
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => with_avx(first.part(start, end), later.part(start, end)),
        }
        first.part(end, first.bytes).run();
        later.part(end, later.bytes).run();
    }
}

/// Both are the same whole number of lines, and only `first` streams.
#[inline(always)]
unsafe fn blocks<I: Isa>(first: Copying, later: Copying) {
    let claims_until = cache::claims_until(first.bytes);
    for offset in (0..first.bytes).step_by(LINE) {
        if offset + LINE <= claims_until {
            let cached = [first.target, later.target].into_iter().filter(|target| !target.streams);
            cached.for_each(|target| cache::claim(target.address + offset + cache::AHEAD, LINE));
        }
        // SAFETY: the block lies within both, and a target that streams is aligned.
        unsafe {
            let read = |source: usize| ((source + offset) as *const [u8; LINE]).read_unaligned();
            let write = |target: Target, block| {
                ((target.address + offset) as *mut [u8; LINE]).write_unaligned(block);
            };
            let (block, later_block) = (read(first.source), read(later.source));
            if first.target.streams {
                for at in (0..LINE).step_by(STREAM_BYTES) {
                    I::stream(
                        block.as_ptr().add(at),
                        (first.target.address + offset + at) as *mut u8,
                    );
                }
            } else {
                write(first.target, block);
            }
            write(later.target, later_block);
        }
    }
    if first.target.streams {
        isa::finish_streams();
    }
}
