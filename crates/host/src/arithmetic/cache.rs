//! Hints that start a short message's cache lines on their way, all at once.

const LINE: usize = 64;

/// Beyond this the processor's own prefetchers do as well.
const MOST_BYTES: usize = 4 << 10;

macro_rules! hint {
    ($(#[$doc:meta])* $name:ident, $x86:literal, $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name(address: usize, bytes: usize) {
            let (mut line, end) = (address, address + bytes.min(MOST_BYTES));
            while line < end {
                // SAFETY: a hint accesses nothing. An x86-64 that lacks it takes it for a no-op.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    std::arch::asm!($x86, in(reg) line, options(nostack, readonly, preserves_flags));
                    #[cfg(target_arch = "aarch64")]
                    std::arch::asm!($arm, in(reg) line, options(nostack, readonly, preserves_flags));
                }
                line += LINE;
            }
        }
    };
}

hint! {
    /// Fetches lines that this core will read.
    fetch, "prefetcht0 [{}]", "prfm pldl1keep, [{}]"
}

hint! {
    /// Takes lines that this core will write away from the others.
    claim, "prefetchw [{}]", "prfm pstl1keep, [{}]"
}
