//! Allocating and registering buffers.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use allhands::cuda::DeviceBuffer;
use allhands::{Buffer, Device, Error, Result, SharedBuffer};
use allhands_core::lock;

use crate::arguments::{Out, null};
use crate::handles::Handle;
use crate::outcome::Code;

/// What `ncclMemAlloc` has handed out, by address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

fn keep(buffer: impl Buffer + Send + 'static) -> usize {
    let address = buffer.as_raw().0 as usize;
    lock(&ALLOCATIONS).insert(address, Box::new(buffer));
    address
}

fn register(comm: Handle, buffer: *const c_void, bytes: usize, handle: Out<usize>) -> Result<Code> {
    let (comm, handle) = (comm.get()?, handle.checked("handle")?);
    if buffer.is_null() && bytes > 0 {
        return Err(null("buff"));
    }
    handle.set(comm.add_registration(comm.ready()?.register_raw(buffer, bytes)?));
    Ok(Code::Success)
}

fn deregister(comm: Handle, handle: usize) -> Result<Code> {
    let comm = comm.get()?;
    if handle != 0 {
        comm.remove_registration(handle)?;
    }
    Ok(Code::Success)
}

export! {
    fn ncclMemAlloc(pointer: Out<usize>, bytes: usize) {
        pointer.checked("ptr")?.set(match Device::current()? {
            _ if bytes == 0 => 0,
            Device::Cuda(ordinal) => keep(DeviceBuffer::<u8>::new(ordinal, bytes)?),
            _ => keep(SharedBuffer::<u8>::zeroed(bytes)?),
        });
        Ok(Code::Success)
    }

    fn ncclMemFree(pointer: usize) {
        let freed = lock(&ALLOCATIONS).remove(&pointer);
        if freed.is_none() && pointer != 0 {
            return Err(Error::invalid_argument(format!("{pointer:#x} is not from ncclMemAlloc, or was freed")));
        }
        Ok(Code::Success)
    }

    fn ncclCommRegister(comm: Handle, buffer: *const c_void, bytes: usize, handle: Out<usize>) {
        register(comm, buffer, bytes, handle)
    }

    fn ncclCommDeregister(comm: Handle, handle: usize) {
        deregister(comm, handle)
    }

    fn ncclCommWindowRegister(comm: Handle, buffer: *const c_void, bytes: usize, window: Out<usize>, _flags: c_int) {
        register(comm, buffer, bytes, window)
    }

    fn ncclCommWindowDeregister(comm: Handle, window: usize) {
        deregister(comm, window)
    }
}
