//! Instruction sets, and the few operations that the compiler does not vectorise by itself.

use std::sync::OnceLock;

use half::f16;

/// The bytes that [`Isa::stream`] writes, and the alignment that it needs.
pub(super) const STREAM_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Level {
    /// The levels that this machine runs, best last.
    pub(super) fn supported() -> Vec<Level> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            let avx512 = is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl");
            return [Self::Baseline, Self::Avx2]
                .into_iter()
                .chain(avx512.then_some(Self::Avx512))
                .collect();
        }
        vec![Self::Baseline]
    }

    #[inline]
    pub(super) fn best() -> Level {
        static BEST: OnceLock<Level> = OnceLock::new();
        *BEST.get_or_init(|| Self::supported().pop().unwrap_or(Self::Baseline))
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Baseline => "baseline",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "AVX-512",
        }
    }
}

/// Portable versions, which an instruction set may replace. Only kernels compiled for an
/// instruction set name its implementation, so its instructions are there when they run.
pub(super) trait Isa {
    #[inline(always)]
    fn widen_halves<const N: usize>(halves: [f16; N]) -> [f32; N] {
        halves.map(f16::to_f32)
    }

    #[inline(always)]
    fn narrow_to_halves<const N: usize>(floats: [f32; N]) -> [f16; N] {
        floats.map(f16::from_f32)
    }

    /// Copies [`STREAM_BYTES`], past the caches if it can.
    ///
    /// # Safety
    /// Both must be valid for that many bytes, `to` aligned to it, and [`finish_streams`] called
    /// before another thread is told.
    #[inline(always)]
    unsafe fn stream(from: *const u8, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(from, to, STREAM_BYTES) }
    }
}

pub(super) struct Portable;

impl Isa for Portable {}

/// Streaming stores escape the ordering of a release store unless they are fenced.
#[inline(always)]
pub(super) fn finish_streams() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use x86::Avx;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use half::f16;

    /// AVX2 with F16C.
    pub(in crate::arithmetic) struct Avx;

    /// Converts eight lanes at a time, padding the last eight.
    #[inline(always)]
    fn by_eights<A: Copy + Default, B: Copy + Default, const N: usize>(
        from: [A; N],
        convert: impl Fn([A; 8]) -> [B; 8],
    ) -> [B; N] {
        let mut to = [B::default(); N];
        for eighth in 0..N.div_ceil(8) {
            let (start, length) = (8 * eighth, (N - 8 * eighth).min(8));
            let mut lanes = [A::default(); 8];
            lanes[..length].copy_from_slice(&from[start..start + length]);
            to[start..start + length].copy_from_slice(&convert(lanes)[..length]);
        }
        to
    }

    impl super::Isa for Avx {
        #[inline(always)]
        fn widen_halves<const N: usize>(halves: [f16; N]) -> [f32; N] {
            by_eights(
                halves,
                #[inline(always)]
                // SAFETY: see `Isa`; the arrays and the vectors have the same bits.
                |lanes| unsafe {
                    transmute(_mm256_cvtph_ps(transmute::<[f16; 8], __m128i>(lanes)))
                },
            )
        }

        #[inline(always)]
        fn narrow_to_halves<const N: usize>(floats: [f32; N]) -> [f16; N] {
            by_eights(
                floats,
                #[inline(always)]
                // SAFETY: as above.
                |lanes| unsafe {
                    transmute(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(transmute::<
                        [f32; 8],
                        __m256,
                    >(
                        lanes
                    )))
                },
            )
        }

        #[inline(always)]
        unsafe fn stream(from: *const u8, to: *mut u8) {
            // SAFETY: see `Isa`, and the caller's promise.
            unsafe { _mm256_stream_si256(to.cast(), _mm256_loadu_si256(from.cast())) }
        }
    }
}
