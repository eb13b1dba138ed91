//! `allhands ports` and `allhands gids`, on a made-up sysfs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

/// A RoCE port in a container, one that is down, and an EFA device.
fn machine(test: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test);
    let write = |path: String, text: &str| {
        let path = root.join("sys/class/infiniband").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    };
    for (device, kind, state, physical, layer) in [
        ("mlx5_10", "1: CA", "1: DOWN", "2: Polling", "InfiniBand"),
        ("mlx5_2", "1: CA", "4: ACTIVE", "5: LinkUp", "Ethernet"),
        ("rdmap16s27", "7: unspecified", "4: ACTIVE", "5: LinkUp", "Unknown"),
    ] {
        write(format!("{device}/node_type"), kind);
        let rate = "200 Gb/sec (4X HDR)";
        for (file, text) in
            [("state", state), ("phys_state", physical), ("link_layer", layer), ("rate", rate)]
        {
            write(format!("{device}/ports/1/{file}"), text);
        }
    }
    write("mlx5_2/hca_type".into(), "MT4123");
    write("mlx5_10/ports/1/lid".into(), "0xffff");
    write("mlx5_10/ports/1/counters/link_downed".into(), "3");
    for (index, gid, kind) in [
        (0, "::", ""),
        (1, "::ffff:10.9.9.9", ""),
        (4, "fe80::1", "RoCE v2"),
        (5, "not a GID", "RoCE v2"),
        (6, "::ffff:10.1.2.3", "IB/RoCE v1"),
        (7, "::ffff:10.1.2.3", "RoCE v2"),
    ] {
        write(format!("mlx5_2/ports/1/gids/{index}"), gid);
        if !kind.is_empty() {
            write(format!("mlx5_2/ports/1/gid_attrs/types/{index}"), kind);
            write(format!("mlx5_2/ports/1/gid_attrs/ndevs/{index}"), "net1");
        }
    }
    root
}

/// The exit code, the output and the errors.
fn run(root: &Path, words: &str, settings: &[(&str, &str)]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands"));
    command.args(words.split(' ')).arg("--root").arg(root).envs(settings.iter().copied());
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn ports_says_which_are_used_and_why_not() {
    let root = machine("ports");
    let expected = "\
PORT          MODEL   FIRMWARE  STATE   PHYSICAL  LINK        Gb/s    LID  SM  NETDEV  GID  DROPS  USED
mlx5_2:1      MT4123  -         ACTIVE  LinkUp    Ethernet     200      -   -  net1      7      -  yes
mlx5_10:1     -       -         DOWN    Polling   InfiniBand   200  65535   0  -         -      3  no: is not active (DOWN, Polling)
rdmap16s27:1  -       -         ACTIVE  LinkUp    Unknown      200      -   -  -         -      -  no: is neither InfiniBand nor RoCE; EFA needs a network plugin
";
    assert_eq!(run(&root, "ports", &[]), (0, expected.into(), String::new()));

    let (code, text, _) = run(&root, "ports mlx5_2 --json", &[("NCCL_IB_HCA", "mlx4")]);
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((code, &report["findings"][0]["cause"]), (0, &json!("wrong-hca-selection")));
    let port = json!({
        "device": "mlx5_2", "port": 1, "model": "MT4123", "firmware": null, "guid": null,
        "bus_id": null, "state": "ACTIVE", "physical_state": "LinkUp", "link_layer": "Ethernet",
        "megabits": 200_000, "lid": null, "sm_lid": null, "link_downed": null, "interface": "net1",
        "gid_index": 7, "used": false, "reason": "is left out by NCCL_IB_HCA",
    });
    assert_eq!((&report["version"], &report["ports"]), (&json!(1), &json!([port])));
}

#[test]
fn gids_marks_the_choice_or_the_index_to_use() {
    let root = machine("gids");
    let expected = "\
DEV     PORT  INDEX  GID                                      IPv4      VER  NETDEV  CHOICE
mlx5_2     1      1  0000:0000:0000:0000:0000:ffff:0a09:0909  10.9.9.9  -    -       type unreadable
mlx5_2     1      4  fe80:0000:0000:0000:0000:0000:0000:0001  -         v2   net1    link-local
mlx5_2     1      6  0000:0000:0000:0000:0000:ffff:0a01:0203  10.1.2.3  v1   net1    not NCCL_IB_ROCE_VERSION_NUM
mlx5_2     1      7  0000:0000:0000:0000:0000:ffff:0a01:0203  10.1.2.3  v2   net1    * chosen
";
    assert_eq!(run(&root, "gids", &[]), (0, expected.into(), String::new()));

    let (code, text, errors) = run(&root, "gids", &[("NCCL_IB_GID_INDEX", "3")]);
    assert!(code == 1 && text.ends_with("net1    > set NCCL_IB_GID_INDEX=7\n"), "{text}");
    assert!(errors.contains("NCCL_IB_GID_INDEX=3 names an empty entry of mlx5_2:1"), "{errors}");

    let report: Value = serde_json::from_str(&run(&root, "gids --json", &[]).1).unwrap();
    let entry = json!({
        "device": "mlx5_2", "port": 1, "index": 7, "gid": "0000:0000:0000:0000:0000:ffff:0a01:0203",
        "ipv4": "10.1.2.3", "link_layer": "Ethernet", "roce_version": "v2", "interface": "net1",
        "chosen": true, "advised": false, "objection": null, "port_unused": null,
    });
    assert_eq!(report["gids"][3], entry);
}

#[test]
fn what_is_not_there_is_named() {
    let root = machine("absent");
    let (code, _, errors) = run(&root, "gids mlx5_9", &[]);
    assert!(code == 2 && errors.contains("there are: mlx5_2, mlx5_10, rdmap16s27"), "{errors}");
    assert_eq!(run(&root.join("nowhere"), "ports", &[]).0, 2);
    fs::create_dir_all(root.join("bare/sys")).unwrap();
    assert_eq!(run(&root.join("bare"), "ports", &[]).1, "No RDMA devices.\n");
}
