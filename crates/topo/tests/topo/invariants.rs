//! What must hold for any input. The fuzzer checks this too.

use allhands_topo::{Origin, read};

/// Returns whether the input was accepted.
pub(crate) fn check(input: &[u8]) -> bool {
    let Ok(snapshot) = read(input) else { return false };
    for a in snapshot.devices() {
        for b in snapshot.devices() {
            assert_eq!(snapshot.path(a, b), snapshot.path(b, a));
            assert!(snapshot.bandwidth(a, b) > 0.0);
            assert_eq!(snapshot.bridges(a, b).len(), snapshot.bridges(b, a).len());
        }
    }
    assert_eq!(read(snapshot.to_json().as_bytes()).unwrap(), snapshot);
    let dump = read(snapshot.to_xml().as_bytes());
    if snapshot.origin == Origin::Xml && !input.contains(&b'{') {
        assert_eq!(dump.as_ref().unwrap().gpus.len(), snapshot.gpus.len());
    }
    if let Ok(dump) = dump {
        let _ = snapshot.clone().overlay(&dump);
    }
    true
}
