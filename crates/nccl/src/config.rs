//! `ncclConfig_t`, which has grown with NCCL's versions.

use std::ffi::c_int;

use allhands::{Config, Device, Error, Result};

use crate::arguments::Head;

const UNSET: c_int = c_int::MIN;

/// The fields of `ncclConfig_t` that have an effect. A caller's struct may be shorter or longer.
#[repr(C)]
pub(crate) struct RawConfig {
    head: Head,
    blocking: c_int,
    cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
}

/// A caller's configuration, copied at the call.
pub(crate) struct Options {
    pub(crate) config: Config,
    pub(crate) is_blocking: bool,
}

impl Options {
    /// # Safety
    /// `raw` must be null or point to an `ncclConfig_t`.
    pub(crate) unsafe fn read(raw: *const RawConfig, device: Device) -> Result<Self> {
        let (mut blocking, mut bounds) = (UNSET, [UNSET; 2]);
        if !raw.is_null() {
            // SAFETY: the caller's promise; no field is read that `head.size` does not cover.
            unsafe {
                let head = Head::read(
                    raw.cast(),
                    "config",
                    std::mem::offset_of!(RawConfig, cluster_size),
                )?;
                blocking = (*raw).blocking;
                if head.size >= size_of::<RawConfig>() && head.version >= 21700 {
                    bounds = [(*raw).min_ctas, (*raw).max_ctas];
                }
            }
        }
        if !matches!(blocking, UNSET | 0 | 1) {
            return Err(Error::invalid_argument(format!(
                "config.blocking is {blocking}, but must be 0 or 1"
            )));
        }
        let [fewest, most] = bounds;
        if bounds.iter().any(|&bound| bound != UNSET && bound < 1)
            || (most != UNSET && fewest > most)
        {
            return Err(Error::invalid_argument(
                "config.minCTAs and config.maxCTAs must be positive and in order",
            ));
        }
        let set = ["NCCL_MIN_CTAS", "NCCL_MAX_CTAS"]
            .into_iter()
            .zip(bounds)
            .filter(|(_, bound)| *bound != UNSET);
        Ok(Self {
            config: set.fold(Config::new(device), |config, (name, bound)| config.set(name, bound)),
            is_blocking: allhands_log::read_settings(&[])?.blocking.unwrap_or(blocking != 0),
        })
    }
}
