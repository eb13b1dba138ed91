//! The readers and discovery, on fixtures.

mod discovery;
mod invariants;
mod machine;
mod mutation;
mod overlay;
mod paste;
mod saved;
mod xml;

use allhands_topo::{Snapshot, read};

const MATRIX: &str = include_str!("../fixtures/matrix.txt");
const XML: &str = include_str!("../fixtures/system.xml");
const VERSION_1: &str = include_str!("../fixtures/snapshot-v1.json");

fn parsed(text: &str) -> Snapshot {
    read(text.as_bytes()).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
}

fn refusal(text: &str) -> String {
    read(text.as_bytes()).expect_err(text).to_string()
}

/// The matrix, a string to a row.
fn rows(snapshot: &Snapshot) -> Vec<String> {
    let cells = |a| snapshot.devices().map(|b| snapshot.path(a, b).to_string()).collect::<Vec<_>>();
    snapshot.devices().map(|a| cells(a).join(" ")).collect()
}
