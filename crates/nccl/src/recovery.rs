//! Carrying on with other ranks: revoke, shrink and grow.

use std::ffi::c_int;
use std::slice;

use allhands::{Communicator, Config, Error, UniqueId};

use crate::arguments::{Out, null, positive};
use crate::comm::Origin;
use crate::config::RawConfig;
use crate::create::{RawId, init, make_child};
use crate::handles::Handle;
use crate::outcome::Code;

const SHRINK_ABORT: c_int = 1;

fn unknown_flags(flags: c_int) -> Error {
    Error::invalid_argument(format!("{flags:#x} holds unknown flags"))
}

export! {
    fn ncclCommRevoke(comm: Handle, flags: c_int) {
        if flags != 0 {
            return Err(unknown_flags(flags));
        }
        if comm != Handle::NULL {
            comm.get()?.revoke()?;
        }
        Ok(Code::Success)
    }

    fn ncclCommShrink(
        parent: Handle, excluded: *const c_int, count: c_int, child: Out<Handle>, config: *const RawConfig, flags: c_int,
    ) {
        let (parent, count) = (parent.get()?, positive("excludeRanksCount", count)?);
        if excluded.is_null() {
            return Err(null("excludeRanksList"));
        } else if flags & !SHRINK_ABORT != 0 {
            return Err(unknown_flags(flags));
        }
        // SAFETY: the C caller promises `count` ranks.
        let excluded = unsafe { slice::from_raw_parts(excluded, count) };
        let excluded: Vec<_> = excluded.iter().map(|&rank| rank as usize).collect();
        let revoked = (flags == SHRINK_ABORT).then(|| parent.clone());
        let start = move |parent: &Communicator, config: Option<&Config>| {
            // Afterwards, so that a bad list leaves the parent as it was.
            let child = parent.start_shrink(&excluded, config)?;
            revoked.map_or(Ok(()), |parent| parent.revoke()).map(|()| Origin::Init(child))
        };
        // SAFETY: the C caller's promise.
        unsafe { make_child(parent, child, true, config, start) }
    }

    fn ncclCommGetUniqueId(comm: Handle, id: Out<RawId>) {
        id.checked("uniqueId")?.set(RawId(comm.get()?.ready()?.new_id()?.to_bytes()));
        Ok(Code::Success)
    }

    fn ncclCommGrow(
        parent: Handle, size: c_int, id: *const RawId, rank: c_int, child: Out<Handle>, config: *const RawConfig,
    ) {
        // SAFETY: the C caller promises null or an id.
        let id = unsafe { id.as_ref() };
        if parent == Handle::NULL {
            // SAFETY: the C caller's promise.
            return unsafe { init(child, size, id.ok_or_else(|| null("uniqueId"))?, rank, config) };
        } else if rank != -1 {
            return Err(Error::invalid_argument(format!("a member keeps its rank, so it must pass -1, not {rank}")));
        }
        let (size, id) = (positive("nRanks", size)?, id.map(|id| UniqueId::from_bytes(&id.0)).transpose()?);
        let start = move |parent: &Communicator, config: Option<&Config>| parent.start_grow(id.as_ref(), size, config).map(Origin::Init);
        // SAFETY: the C caller's promise.
        unsafe { make_child(parent.get()?, child, true, config, start) }
    }
}
