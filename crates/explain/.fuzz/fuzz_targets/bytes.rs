//! Any bytes as a file: the decoders, the scanner and the reader of flight records.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut log = allhands_explain::Log::default();
    let _ = log.read("input", bytes);
    log.explain();
});
