//! Which devices and hosts the ranks get, and whether their buffers fit.

use std::collections::BTreeSet;
use std::env;

use allhands::{Config, Device, Error, Result, cuda};
use allhands_sys::machine;

use super::crew::Crew;
use super::options::{DeviceFlag, Options};

/// Bounds on what a rank needs beside its two buffers.
const GPU_OVERHEAD: usize = 64 << 20;
const HOST_OVERHEAD: usize = 16 << 20;

pub(super) struct Machine {
    /// The GPUs to use in turn; none for host memory.
    gpus: std::ops::Range<usize>,
    /// The value of `NCCL_HOSTID`.
    host_id: Option<String>,
}

/// A rank's device, and what all ranks have said of theirs.
pub(super) struct Seat {
    pub(super) config: Config,
    /// What the header says about the devices.
    pub(super) summary: String,
    /// What it says about each rank.
    pub(super) ranks: Vec<String>,
}

fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn distinct(lines: &[String]) -> usize {
    lines.iter().collect::<BTreeSet<_>>().len()
}

/// The CPUs on which any rank may run, since a launcher may bind each process to a few.
fn usable_cpus(crew: &Crew, hosts: &[String]) -> Result<usize> {
    let mut own = [0u8; rustix::thread::CpuSet::MAX_CPU];
    machine::allowed_cpus().into_iter().for_each(|cpu| own[cpu] = 1);
    let all = crew.all_gather(&own)?;
    let cpus = all.chunks(own.len()).zip(hosts).flat_map(|(allowed, host)| {
        (0..allowed.len()).filter(|&cpu| allowed[cpu] == 1).map(move |cpu| (host, cpu))
    });
    Ok(cpus.collect::<BTreeSet<_>>().len())
}

/// The free bytes of `device`.
pub(super) fn free_memory(device: Device) -> Result<usize> {
    match device {
        Device::Cuda(ordinal) => cuda::free_memory(ordinal),
        _ => Ok(machine::available_memory().unwrap_or(usize::MAX)),
    }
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
        let host_id = allhands_log::read_settings(&[])?.host_id;
        let complaint = if on_gpus && gpus.is_empty() {
            format!("there is no GPU {first}; --device cpu uses host memory")
        } else if !on_gpus && options.cudagraph > 0 {
            "-G needs a GPU".into()
        } else if options.hosts.is_some() && host_id.is_some() {
            "--hosts cannot be combined with NCCL_HOSTID".into()
        } else {
            return Ok(Self { gpus, host_id });
        };
        Err(Error::invalid_argument(complaint))
    }

    fn device(&self, local_rank: usize) -> Device {
        local_rank
            .checked_rem(self.gpus.len())
            .map_or(Device::Host, |turn| Device::Cuda(self.gpus.start + turn))
    }

    /// Puts `rank` on its pretend host, if there are such.
    pub(super) fn config(options: &Options, rank: usize, device: Device) -> Config {
        let config = Config::new(device);
        match (options.pretend_host(rank), options.team.launcher) {
            (None, _) => config,
            (Some(host), None) => config.set("NCCL_HOSTID", host).set("NCCL_SOCKET_IFNAME", "lo"),
            (Some(host), Some(_)) => {
                config.set("NCCL_HOSTID", format_args!("{}/{host}", machine::host_name()))
            }
        }
    }

    /// Judges by the first device, which has the most ranks.
    pub(super) fn check_memory(&self, options: &Options) -> Result<()> {
        let (device, on_host) = (self.device(0), self.gpus.is_empty());
        if !on_host && options.team.launcher.is_some() {
            // Each process may see other GPUs, and asking would leave a context on the first.
            return Ok(());
        }
        let ranks = options.team.local_size * options.ranks_per_process();
        let (ranks, free) = (ranks.div_ceil(self.gpus.len().max(1)), free_memory(device)?);
        let overhead = if on_host { HOST_OVERHEAD } else { GPU_OVERHEAD };
        let needed = (2 * options.buffer_bytes() + overhead).saturating_mul(ranks);
        if needed > free {
            let [needed, free] = [needed, free].map(|bytes| bytes >> 20);
            let message = format!(
                "{ranks} ranks need {needed} MiB of {device}, but {free} MiB are free: lower -e"
            );
            return Err(Error::invalid_argument(message));
        }
        Ok(())
    }

    /// As in nccl-tests, a rank's GPU follows from the number of earlier ranks on its host.
    pub(super) fn seat(&self, options: &Options, crew: &Crew, rank: usize) -> Result<Seat> {
        let name = machine::host_name();
        let names = crew.lines(&name)?;
        let device = self.device(names[..rank].iter().filter(|each| **each == names[rank]).count());
        let host = match options.pretend_host(rank).or(self.host_id.clone()) {
            Some(id) => format!("{name}/{id}"),
            None => name.clone(),
        };
        let ranks = count(options.ranks(), "rank");
        let mut config = Self::config(options, rank, device);
        let (place, mut summary) = if let Device::Cuda(ordinal) = device {
            let bus_id = cuda::bus_id(ordinal)?;
            let gpus = distinct(&crew.lines(&format!("{bus_id} {name}"))?);
            let are_shared = gpus < options.ranks();
            config = config.set("NCCL_MULTI_RANK_GPU_ENABLE", u8::from(are_shared));
            let summary = match (are_shared, options.team.size) {
                (false, _) => format!("GPU ({ranks}, one on each)"),
                (true, 1) => format!("GPU ({ranks} share {})", count(gpus, "GPU")),
                (true, _) => format!(
                    "GPU ({ranks} share {}; without MPS, processes take turns and each call waits)",
                    count(gpus, "GPU")
                ),
            };
            (format!("device {ordinal:2} [{bus_id}] {}", cuda::device_name(ordinal)?), summary)
        } else {
            let cpus = usable_cpus(crew, &names)?;
            ("host memory".into(), format!("host memory ({ranks} on {})", count(cpus, "CPU")))
        };
        let hosts = distinct(&crew.lines(&host)?);
        if hosts > 1 {
            let kind = if hosts > distinct(&names) { "pretend hosts" } else { "hosts" };
            summary += &format!(" across {hosts} {kind}");
        }
        let pid = std::process::id();
        let line = format!("Rank {rank:2} Group  0 Pid {pid:6} on {host:>10} {place}");
        Ok(Seat { config, summary, ranks: crew.lines(&line)? })
    }
}
