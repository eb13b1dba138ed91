//! Feeds `read` anything.
#![no_main]

#[path = "../tests/topo/invariants.rs"]
mod invariants;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    invariants::check(input);
});
