//! Real messages, cut, mixed and with noise put in, which reach the rules far more often than bytes do.
#![no_main]

use std::sync::LazyLock;

static LINES: LazyLock<Vec<&str>> =
    LazyLock::new(|| include_str!("../../tests/explain/cases.txt").lines().collect());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut text = Vec::new();
    for &[high, low, cut, noise] in bytes.as_chunks().0 {
        let line = LINES[usize::from(u16::from_be_bytes([high, low])) % LINES.len()].as_bytes();
        let (before, after) = line.split_at(line.len().min(cut.into()));
        text.extend([before, &[noise], after, if noise % 8 == 0 { b"" } else { b"\n" }].concat());
    }
    let mut log = allhands_explain::Log::default();
    let _ = log.read("input", &text[..]);
    assert!(log.explain().findings.iter().all(|finding| !finding.evidence.is_empty()));
});
