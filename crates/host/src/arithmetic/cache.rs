//! Getting cache lines from one core to another.

use std::sync::LazyLock;

pub(super) const LINE: usize = 64;

/// Hints start a short message's lines on their way all at once. Beyond this the processor's own
/// prefetchers do as well.
const MOST_BYTES: usize = 4 << 10;

/// Whether to keep a message of `bytes` out of lines that another core has read but not written.
/// AMD's cores take four to eight times as long to write those. A short message hides it.
#[inline(always)]
pub(crate) fn shuns_shared_lines(bytes: usize) -> bool {
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        #[cfg(not(target_arch = "x86_64"))]
        false
    });
    bytes >= 2 << 10 && *IS_AMD
}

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
