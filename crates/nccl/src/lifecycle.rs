//! Ending communicators. All three functions accept null.

use crate::group::{self, Deferred};
use crate::handles::Handle;
use crate::outcome::Code;

export! {
    fn ncclCommFinalize(handle: Handle) {
        if handle == Handle::NULL {
            return Ok(Code::Success);
        }
        let comm = handle.get()?;
        comm.finalize()?;
        group::submit([Deferred::Finalize(comm)])
    }

    fn ncclCommDestroy(handle: Handle) {
        if handle == Handle::NULL {
            return Ok(Code::Success);
        }
        group::submit([Deferred::Destroy(handle.get()?, handle)])
    }

    fn ncclCommAbort(handle: Handle) {
        if handle == Handle::NULL {
            return Ok(Code::Success);
        }
        let comm = handle.get()?;
        comm.abort();
        // In a group all are signalled before any is freed, as freeing waits for the GPU.
        group::submit([Deferred::Destroy(comm, handle)])
    }
}
