//! rustc gives a cdylib no SONAME, and without one a preloaded copy is not found by name.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
    // Helper threads may still be running when a program closes the library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");

    // A program linked with -lnccl asks for the SONAME, so the build folder gets that name too.
    let scratch = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    if let Some(profile) = scratch.ancestors().nth(3) {
        let _ = std::os::unix::fs::symlink("libnccl.so", profile.join("libnccl.so.2"));
    }
}
