//! Which devices the ranks get, and whether their buffers fit.

use std::env;

use allhands::{Config, Device, Error, Result, cuda};
use allhands_sys::machine;

use super::options::{DeviceFlag, Options};

/// A bound on what a rank needs beside its two buffers.
const OVERHEAD: usize = 64 << 20;

pub(super) struct Machine {
    /// The GPUs to use in turn; none for host memory.
    gpus: std::ops::Range<usize>,
    ranks: usize,
}

impl Machine {
    pub(super) fn find(options: &Options) -> Result<Self> {
        let on_gpus = match options.device {
            DeviceFlag::Auto => Device::current()? != Device::Host,
            flag => flag == DeviceFlag::Cuda,
        };
        let first =
            env::var("NCCL_TESTS_DEVICE").ok().and_then(|text| text.parse().ok()).unwrap_or(0);
        let gpus = if on_gpus { first..cuda::device_count()? } else { 0..0 };
        if on_gpus && gpus.is_empty() {
            return Err(Error::invalid_argument(format!(
                "there is no GPU {first}; --device cpu uses host memory"
            )));
        }
        if !on_gpus && options.cudagraph > 0 {
            return Err(Error::invalid_argument("-G needs a GPU"));
        }
        Ok(Self { gpus, ranks: options.ranks() })
    }

    pub(super) fn device(&self, rank: usize) -> Device {
        rank.checked_rem(self.gpus.len())
            .map_or(Device::Host, |turn| Device::Cuda(self.gpus.start + turn))
    }

    fn shares_gpus(&self) -> bool {
        !self.gpus.is_empty() && self.ranks > self.gpus.len()
    }

    pub(super) fn config(&self, rank: usize) -> Config {
        Config::new(self.device(rank))
            .set("NCCL_MULTI_RANK_GPU_ENABLE", u8::from(self.shares_gpus()))
    }

    /// The free bytes where `rank`'s buffers go.
    pub(super) fn free_memory(&self, rank: usize) -> Result<usize> {
        match self.device(rank) {
            Device::Cuda(ordinal) => cuda::free_memory(ordinal),
            _ => Ok(machine::available_memory().unwrap_or(usize::MAX)),
        }
    }

    /// Judges by the first rank's device, which has the most ranks.
    pub(super) fn check_memory(&self, options: &Options) -> Result<()> {
        let (ranks, free) = (self.ranks.div_ceil(self.gpus.len().max(1)), self.free_memory(0)?);
        let needed = (2 * options.buffer_bytes() + OVERHEAD).saturating_mul(ranks);
        if needed > free {
            let (device, [needed, free]) =
                (self.device(0), [needed, free].map(|bytes| bytes >> 20));
            let message = format!(
                "{ranks} ranks need {needed} MiB of {device}, but {free} MiB are free: lower -e"
            );
            return Err(Error::invalid_argument(message));
        }
        Ok(())
    }

    /// What the header says about the device.
    pub(super) fn summary(&self, options: &Options) -> String {
        let (ranks, gpus) = (self.ranks, self.gpus.len());
        let count = |count: usize, noun: &str| {
            format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
        };
        if gpus == 0 {
            return format!(
                "host memory ({} on {})",
                count(ranks, "rank"),
                count(machine::allowed_cpus().len(), "CPU")
            );
        }
        if !self.shares_gpus() {
            return format!("GPU ({}, one on each)", count(ranks, "rank"));
        }
        let caveat = if options.procs > 1 {
            "; without MPS, processes take turns and each call waits"
        } else {
            ""
        };
        format!("GPU ({ranks} ranks share {}{caveat})", count(gpus, "GPU"))
    }

    pub(super) fn describe(&self, rank: usize) -> Result<String> {
        let place = match self.device(rank) {
            Device::Cuda(gpu) => {
                format!("device {gpu:2} [{}] {}", cuda::bus_id(gpu)?, cuda::device_name(gpu)?)
            }
            _ => "host memory".into(),
        };
        Ok(format!(
            "Rank {rank:2} Group  0 Pid {:6} on {:>10} {place}",
            std::process::id(),
            machine::host_name()
        ))
    }
}
