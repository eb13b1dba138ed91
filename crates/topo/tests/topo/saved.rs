use allhands_topo::Device::{Gpu, Nic};
use allhands_topo::{Acs, Iommu, LinkLayer};

use crate::machine::Machine;
use crate::{MATRIX, VERSION_1, parsed, refusal, rows};

#[test]
fn version_1_opens() {
    let read = parsed(VERSION_1);
    assert_eq!(rows(&read), ["X NV18 PIX", "NV18 X SYS", "PIX SYS X"]);
    assert_eq!(
        (read.iommu, read.nics[0].ports[0].link_layer),
        (Iommu::Passthrough, Some(LinkLayer::InfiniBand))
    );
    assert_eq!(read.bridges(Gpu(0), Nic(0))[0].1.acs, Acs::Control(29));
    assert_eq!((read.bandwidth(Gpu(0), Nic(0)), read.nics[0].bandwidth()), (24.0, Some(50.0)));
    // Readers skip fields that they do not know, so only this shows that none was renamed.
    let value = |json: &str| serde_json::from_str::<serde_json::Value>(json).unwrap();
    assert_eq!(value(&read.to_json()), value(VERSION_1));
}

#[test]
fn a_snapshot_reads_back_whole() {
    let found = Machine::two_sockets().discover();
    assert_eq!(parsed(&format!("$ allhands topo --json\n{}$ exit", found.to_json())), found);
}

#[test]
fn a_snapshot_that_cannot_be_trusted_is_refused() {
    let cases = [
        (VERSION_1.replace("\"version\": 1", "\"version\": 2"), "version 2"),
        (VERSION_1.replace("\"0-3\"", "\"all\""), "\"all\" is not a list of CPUs at line"),
        (VERSION_1.replacen("\"parent\": null", "\"parent\": \"0000:12:00.0\"", 1), "never end"),
        (VERSION_1.replace("\"width\": 8", "\"width\": 0"), "width of 0"),
        (VERSION_1.replace("\"GPU1\"", "\"\""), "no label"),
        (parsed(MATRIX).to_json().replacen("NV12", "NV6", 1), "not a symmetric matrix"),
        ("{\"version\": 1}".into(), "found no topology"),
    ];
    for (json, expected) in cases {
        assert!(refusal(&json).contains(expected), "{expected}: {}", refusal(&json));
    }
}
