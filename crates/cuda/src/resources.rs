//! All that a rank's kernels use, set up and proved before the first call.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use allhands_control::Meeting;
use allhands_core::settings::Settings;
use allhands_core::{Cause, Error, ErrorKind, Result, lock};
use allhands_sys::cuda::constants::DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use allhands_sys::{Backoff, Segment};
use serde::{Deserialize, Serialize};

use crate::abi::{self, COUNTERS_BYTES, Operand, Status};
use crate::arenas::Arenas;
use crate::kernels::{Grid, Kernels, argument};
use crate::layout::{Blocks, Layout, Path};
use crate::memory::{DeviceMemory, ImportedMemory, PinnedMemory};
use crate::reaper::{self, Buried};
use crate::stream::Event;
use crate::{Gpu, Stream};

/// Generous, because the GPU may be busy with the program's own work, or with another process's.
const PROBE_PATIENCE: Duration = Duration::from_secs(30);

/// What a rank says about its GPU and its wishes.
#[derive(Serialize, Deserialize)]
struct Profile {
    uuid: [u8; 16],
    bus_id: String,
    multiprocessors: usize,
    most_blocks: Option<usize>,
    fewest_blocks: usize,
    p2p_disable: bool,
}

pub(crate) struct Resources {
    pub(crate) gpu: Gpu,
    pub(crate) kernels: Kernels,
    pub(crate) layout: Layout,
    pub(crate) comm: abi::Comm,
    /// The address of the lowered plans.
    pub(crate) operands: usize,
    /// Follows the rank's latest work, whatever stream or graph that was in. It is buried first,
    /// so that the reaper waits for that work before it frees the rest.
    pub(crate) latest_work: Buried<Arc<Event>>,
    /// The buffers of peers that this rank has mapped, by owner and key.
    pub(crate) imports: Mutex<BTreeMap<(usize, u64), Buried<ImportedMemory>>>,
    pub(crate) arenas: Buried<Arenas>,
    status: Buried<PinnedMemory>,
    _private: Buried<DeviceMemory>,
    /// Buffers for long lists of transfers, with their sizes. Graphs may still use the older ones.
    transfer_lists: Mutex<Vec<(Buried<DeviceMemory>, usize)>>,
}

impl Resources {
    /// All ranks call it together, and all end up on the same path.
    pub(crate) fn new(
        meeting: &mut Meeting,
        gpu: Gpu,
        settings: &Settings,
        operands: &[Operand],
    ) -> Result<Self> {
        let profiles = meeting.all_gather(&Profile {
            uuid: gpu.uuid()?,
            bus_id: gpu.bus_id()?,
            multiprocessors: gpu.attribute(DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            most_blocks: settings.most_blocks(),
            fewest_blocks: settings.fewest_blocks(),
            p2p_disable: settings.p2p_disable,
        })?;
        let blocks = agree_on_blocks(&profiles, settings)?;
        let stream = Stream::new(gpu)?;
        let mut attempt = |path| {
            Self::on_path(meeting, &stream, Layout::new(path, profiles.len(), blocks), operands)
        };

        if profiles.len() == 1 || !profiles.iter().any(|profile| profile.p2p_disable) {
            match attempt(Path::Peer)? {
                Ok(resources) => return Ok(resources),
                Err(reason) => {
                    let reason = reason
                        .within("using host memory between GPUs, which is slower")
                        .because(Cause::P2pBroken);
                    allhands_log::notice("connect", &reason.to_string());
                }
            }
        }
        attempt(Path::Host)?
    }

    /// The inner error, which is the same on all ranks, says why the path cannot be used.
    fn on_path(
        meeting: &mut Meeting,
        stream: &Stream,
        layout: Layout,
        operands: &[Operand],
    ) -> Result<Result<Self>> {
        let (gpu, mut arenas) = (stream.gpu, Arenas::default());
        let kernels = Kernels::of(gpu)?;
        let connected = arenas.connect(meeting, &layout, stream);
        let arenas = Buried::new(arenas);
        if let Err(reason) = first_failure(meeting, connected?)? {
            return Ok(Err(reason));
        }

        let status = Segment::create(size_of::<Status>())?.map(size_of::<Status>(), true)?;
        let status = Buried::new(PinnedMemory::new(gpu, status)?);
        let table = size_of_val(&arenas.addresses[..]);
        let private =
            Buried::new(DeviceMemory::new(gpu, COUNTERS_BYTES + table + size_of_val(operands))?);
        let (counters, addresses) = (private.address(), private.address() + COUNTERS_BYTES);
        // SAFETY: the ranges lie within `private`, and the stream is done with them before we return.
        unsafe {
            stream.fill(counters, COUNTERS_BYTES, 0)?;
            stream.copy_and_wait(arenas.addresses.as_ptr() as usize, addresses, table)?;
            stream.copy_and_wait(
                operands.as_ptr() as usize,
                addresses + table,
                size_of_val(operands),
            )?;
        }

        let (rank, ranks) = (meeting.rank() as u32, arenas.addresses.len() as u32);
        let comm = abi::Comm {
            arenas: addresses,
            counters,
            status: status.address,
            rank,
            ranks,
            ..layout.describe()
        };
        let latest_work = Buried::new(Arc::new(Event::new(gpu)?));
        reaper::watch(&latest_work);
        let operands = addresses + table;
        let (_private, (imports, transfer_lists)) = (private, Default::default());
        let resources = Self {
            gpu,
            kernels,
            layout,
            comm,
            operands,
            latest_work,
            imports,
            arenas,
            status,
            _private,
            transfer_lists,
        };
        for verifies in [0, 1] {
            if let Err(reason) = first_failure(meeting, resources.probe(stream, verifies)?)? {
                return Ok(Err(reason));
            }
        }
        Ok(Ok(resources))
    }

    fn probe(&self, stream: &Stream, verifies: u32) -> Result<Result<()>> {
        let (_entered, grid) =
            (self.gpu.enter()?, Grid { blocks: 1, threads: self.comm.ranks as usize });
        // SAFETY: these are the kernel's arguments, and `self` owns what they point to.
        unsafe {
            self.kernels.probe.launch(
                grid,
                stream.handle(),
                &[argument(&self.comm), argument(&verifies)],
            )
        }?;
        let (start, mut backoff) = (Instant::now(), Backoff::new(true));
        let broken =
            |message: String| Error::new(ErrorKind::Cuda, message).on_link(self.layout.path.name());
        while !stream.is_idle()? {
            if start.elapsed() > PROBE_PATIENCE {
                // Nothing can end a kernel that is stuck on the bus, so there is no falling back.
                return Err(broken(format!("a test pattern did not arrive in {PROBE_PATIENCE:?}"))
                    .because(Cause::P2pBroken));
            }
            backoff.pause();
        }
        if self.status().trouble.load(Acquire) == 0 {
            return Ok(Ok(()));
        }
        let peer = self.status().peer.load(Relaxed) as usize;
        Ok(Err(
            broken(format!("a test pattern exchanged with rank {peer} came out wrong")).about(peer)
        ))
    }

    /// The address of room for `count` transfers. A rank's kernels run in turn, so they share it.
    pub(crate) fn transfer_list(&self, count: usize) -> Result<usize> {
        let bytes = count * size_of::<abi::Transfer>();
        let mut lists = lock(&self.transfer_lists);
        if let Some((list, _)) = lists.last().filter(|(_, room)| *room >= bytes) {
            return Ok(list.address());
        }
        let room = bytes.next_power_of_two().max(64 << 10);
        let list = DeviceMemory::new(self.gpu, room)?;
        let address = list.address();
        lists.push((Buried::new(list), room));
        Ok(address)
    }

    #[inline]
    pub(crate) fn status(&self) -> &Status {
        // SAFETY: the mapping is as large as a `Status`, which is all atomics.
        unsafe { &*self.status.mapping.start().cast() }
    }
}

/// The first rank's failure, if any rank had one.
fn first_failure(meeting: &mut Meeting, own: Result<()>) -> Result<Result<()>> {
    let mut all = meeting.all_gather(&own)?.into_iter().enumerate();
    Ok(all.try_for_each(|(rank, outcome)| {
        outcome.map_err(|error| error.within(format_args!("rank {rank}")))
    }))
}

fn agree_on_blocks(profiles: &[Profile], settings: &Settings) -> Result<Blocks> {
    let mut resident = usize::MAX;
    for (rank, profile) in profiles.iter().enumerate() {
        let sharers: Vec<_> =
            (0..profiles.len()).filter(|&other| profiles[other].uuid == profile.uuid).collect();
        if sharers[0] != rank && !settings.share_gpus {
            let message = format!(
                "Duplicate GPU detected: ranks {} and {rank} both use {}",
                sharers[0], profile.bus_id
            );
            return Err(Error::invalid_usage(message).about(rank).because(Cause::DuplicateGpu));
        }
        resident = resident.min(profile.multiprocessors / sharers.len());
    }
    let most = profiles.iter().filter_map(|profile| profile.most_blocks).min();
    Ok(Blocks {
        most,
        fewest: profiles.iter().map(|profile| profile.fewest_blocks).fold(1, usize::max),
        resident,
    })
}
