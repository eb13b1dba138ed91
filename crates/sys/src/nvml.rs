//! NVIDIA's management library, opened at run time.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;

fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: loading runs only the library's own initialisers, and this is the function's signature.
    let open = || unsafe {
        let library = Library::new("libnvidia-ml.so.1").ok()?;
        let status = library.get::<unsafe extern "C" fn() -> c_int>(b"nvmlInit_v2").ok()?();
        (status == 0).then_some(library)
    };
    LIBRARY.get_or_init(open).as_ref()
}

/// The index that `nvidia-smi` gives the GPU at `bus_id`, if NVML is there.
pub fn index_of(bus_id: &str) -> Option<usize> {
    type Find = unsafe extern "C" fn(*const c_char, *mut usize) -> c_int;
    type Index = unsafe extern "C" fn(usize, *mut c_uint) -> c_int;
    let (library, bus_id, mut device, mut index) = (library()?, CString::new(bus_id).ok()?, 0, 0);
    // SAFETY: these are the functions' signatures, and the pointers are to live values.
    let found = unsafe {
        library.get::<Find>(b"nvmlDeviceGetHandleByPciBusId_v2").ok()?(bus_id.as_ptr(), &mut device)
            == 0
            && library.get::<Index>(b"nvmlDeviceGetIndex").ok()?(device, &mut index) == 0
    };
    found.then_some(index as usize)
}
