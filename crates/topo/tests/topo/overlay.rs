use allhands_topo::Device::{Gpu, Nic};
use allhands_topo::{Origin, Snapshot};

use crate::machine::Machine;
use crate::{MATRIX, XML, parsed, rows};

#[test]
fn a_file_gives_a_flat_machine_its_switches() {
    let machine = Machine::empty();
    machine.gpu("00:04.0", -1);
    machine.gpu("00:05.0", -1);
    machine.rdma("00:06.0", -1, "mlx5_0", "Ethernet");
    let mut found = machine.discover();
    let file = r#"<system>
        <cpu numaid="0" affinity="0f"><pci busid="ffff:ff:01.0">
            <pci busid="0000:00:04.0" link_width="4"/>
            <pci busid="0000:00:06.0"><nic><net name="mlx5_0" port="1" speed="100000"/></nic></pci>
            <pci busid="0000:00:09.0" class="0x030200"/>
        </pci></cpu>
        <cpu numaid="1" affinity="f0"><pci busid="0000:00:05.0"/></cpu>
    </system>"#;
    found.overlay(&parsed(file)).unwrap();
    assert_eq!(
        rows(&found),
        ["X SYS PIX", "SYS X SYS", "PIX SYS X"],
        "and no GPU that is not here"
    );
    assert_eq!((found.gpus[1].cpus.to_string(), found.nics[0].numa_node), ("4-7".into(), Some(0)));
    assert_eq!((found.bandwidth(Gpu(0), Nic(0)), found.nics[0].bandwidth()), (6.0, Some(12.5)));
    assert_eq!(found.missing, [""; 0]);
}

#[test]
fn devices_that_the_file_leaves_out_follow_their_switch() {
    let mut found = Machine::two_sockets().discover();
    let bridges = found.bridges(Gpu(0), Nic(0)).len();
    let file = r#"<system><cpu numaid="1">
        <pci busid="0000:11:00.0"><pci busid="0000:14:00.0"/></pci>
    </cpu></system>"#;
    found.overlay(&parsed(file)).unwrap();
    assert_eq!(rows(&found)[0], "X PXB SYS PIX NODE SYS");
    assert_eq!(found.gpus[0].cpus.to_string(), "4-7,12-15");
    assert_eq!(found.bridges(Gpu(0), Nic(0)).len(), bridges, "the ports hold the ACS state");
}

#[test]
fn a_dump_reads_back_and_changes_nothing_as_an_overlay() {
    let found = Machine::two_sockets().discover();
    let (dump, mut overlaid) = (parsed(&found.to_xml()), found.clone());
    assert_eq!((rows(&dump), &dump.numa_nodes), (rows(&found), &found.numa_nodes));
    overlaid.overlay(&dump).unwrap();
    assert_eq!(overlaid, Snapshot { origin: Origin::Overlay, ..found });
}

#[test]
fn another_machines_file_is_refused() {
    let found = Machine::two_sockets().discover();
    for file in [XML.replace("eth0", "eth9"), MATRIX.replace("mlx5_0", "mlx5_2")] {
        let mut overlaid = found.clone();
        assert!(overlaid.overlay(&parsed(&file)).is_err());
        assert_eq!(overlaid, found);
    }
}

#[test]
fn nvlinks_to_the_gpu_itself_replace_none() {
    let mut found = parsed(XML);
    found.overlay(&parsed(&XML.replace("target=\"0000:1b", "target=\"0000:1a"))).unwrap();
    assert_eq!(found.path(Gpu(0), Gpu(1)).to_string(), "NV4");
    found.overlay(&parsed(&XML.replace("count=\"4", "count=\"2"))).unwrap();
    assert_eq!(found.path(Gpu(0), Gpu(1)).to_string(), "NV2");
}
