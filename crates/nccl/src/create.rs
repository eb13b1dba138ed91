//! Making communicators. They start at the call; a blocking caller then waits, at the end of its
//! group if it is in one. The handle is written first, so that another thread can abort.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use allhands::{Communicator, Device, Result, UniqueId};

use crate::arguments::{Out, null, positive};
use crate::comm::{Comm, Origin};
use crate::config::{Options, RawConfig};
use crate::group::{self, Deferred};
use crate::handles::Handle;
use crate::outcome::Code;

const NO_COLOR: c_int = -1;

/// An `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RawId([u8; UniqueId::BYTES]);

fn start(id: &UniqueId, rank: usize, size: usize, options: &Options) -> Result<Arc<Comm>> {
    let pending = Communicator::start(id, rank, size, &options.config)?;
    Ok(Comm::new(Origin::Init(pending), options.is_blocking))
}

/// Hands out `comms`, and takes them back if making them has failed by the time it returns.
fn publish(comms: Vec<Arc<Comm>>, is_blocking: bool, set: impl Fn(usize, Handle)) -> Result<Code> {
    let handles = comms.iter().cloned().map(Handle::issue).collect::<Result<Vec<_>>>()?;
    handles.iter().enumerate().for_each(|(index, handle)| set(index, *handle));
    group::submit(comms.into_iter().map(|comm| Deferred::Making { comm, is_blocking })).inspect_err(
        |_| {
            for (index, handle) in handles.iter().enumerate() {
                set(index, Handle::NULL);
                handle.retire();
            }
        },
    )
}

/// # Safety
/// `config` must be null or point to an `ncclConfig_t`.
unsafe fn init(
    comm: Out<Handle>,
    size: c_int,
    id: &RawId,
    rank: c_int,
    config: *const RawConfig,
) -> Result<Code> {
    let comm = comm.checked("comm")?;
    comm.set(Handle::NULL);
    let (size, id) = (positive("nranks", size)?, UniqueId::from_bytes(&id.0)?);
    // SAFETY: the caller's promise.
    let options = unsafe { Options::read(config, Device::current()?) }?;
    publish(vec![start(&id, rank as usize, size, &options)?], options.is_blocking, |_, handle| {
        comm.set(handle)
    })
}

export! {
    fn ncclGetUniqueId(id: Out<RawId>) {
        id.checked("uniqueId")?.set(RawId(UniqueId::new()?.to_bytes()));
        Ok(Code::Success)
    }

    fn ncclCommInitRank(comm: Out<Handle>, size: c_int, id: RawId, rank: c_int) {
        // SAFETY: the configuration is null.
        unsafe { init(comm, size, &id, rank, ptr::null()) }
    }

    fn ncclCommInitRankConfig(comm: Out<Handle>, size: c_int, id: RawId, rank: c_int, config: *const RawConfig) {
        // SAFETY: the C caller's promise.
        unsafe { init(comm, size, &id, rank, config) }
    }

    fn ncclCommInitRankScalable(
        comm: Out<Handle>, size: c_int, rank: c_int, count: c_int, ids: *const RawId, config: *const RawConfig,
    ) {
        positive("nId", count)?;
        // SAFETY: the C caller's promise.
        unsafe { init(comm, size, ids.as_ref().ok_or_else(|| null("commIds"))?, rank, config) }
    }

    fn ncclCommInitAll(comms: Out<Handle>, size: c_int, ordinals: *const c_int) {
        let (comms, size) = (comms.checked("comm")?, positive("ndev", size)?);
        let on_host = Device::current()? == Device::Host;
        let options = (0..size).map(|rank| {
            // SAFETY: the C caller promises `size` ordinals, if any.
            let ordinal = if ordinals.is_null() { rank } else { unsafe { *ordinals.add(rank) as usize } };
            // SAFETY: the configuration is null.
            unsafe { Options::read(ptr::null(), if on_host { Device::Host } else { Device::Cuda(ordinal) }) }
        });
        let (options, id) = (options.collect::<Result<Vec<_>>>()?, UniqueId::loopback()?);
        let started = options.iter().enumerate().map(|(rank, options)| start(&id, rank, size, options));
        publish(started.collect::<Result<_>>()?, options[0].is_blocking, |rank, handle| comms.set_at(rank, handle))
    }

    fn ncclCommSplit(parent: Handle, color: c_int, key: c_int, child: Out<Handle>, config: *const RawConfig) {
        let (parent, child) = (parent.get()?, child.checked("newcomm")?);
        child.set(Handle::NULL);
        // A group may hold several splits of one parent, so earlier ones are no obstacle.
        let communicator = parent.ready()?;
        // SAFETY: the C caller's promise.
        let options = (!config.is_null()).then(|| unsafe { Options::read(config, communicator.device()) }).transpose()?;
        let pending = communicator.start_split((color != NO_COLOR).then_some(color as u32), key, options.as_ref().map(|options| &options.config))?;
        let comm = Comm::new(Origin::Split(pending), options.map_or(parent.is_blocking, |options| options.is_blocking));
        if !parent.is_blocking {
            parent.adopt(Arc::clone(&comm));
        }
        if color == NO_COLOR {
            return group::submit([Deferred::Making { comm, is_blocking: parent.is_blocking }]);
        }
        publish(vec![comm], parent.is_blocking, |_, handle| child.set(handle))
    }
}
