//! A sysfs made of folders.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use allhands_topo::{Snapshot, discover_under};

pub(crate) struct Machine {
    root: PathBuf,
}

impl Machine {
    pub(crate) fn empty() -> Self {
        Self { root: env::temp_dir().join(format!("allhands-topo-{:x}", fastrand::u64(..))) }
    }

    /// Node 0 has GPU0 and mlx5_2 in a switch, GPU1 in a switch below it, eth0 on the same host
    /// bridge and GPU2 on another. Node 1 has mlx5_10.
    pub(crate) fn two_sockets() -> Self {
        let machine = Self::empty();
        machine.write("devices/system/node/node0/cpulist", "0-3,8-11");
        machine.write("devices/system/node/node1/cpulist", "4-7,12-15");
        machine.gpu("10:01.0/11:00.0/12:00.0/13:00.0", 0);
        machine.gpu("10:01.0/11:00.0/12:02.0/15:00.0/16:00.0/17:00.0", 0);
        machine.gpu("30:01.0/31:00.0", 0);
        machine.rdma("10:01.0/11:00.0/12:01.0/14:00.0", 0, "mlx5_2", "InfiniBand");
        machine.rdma("80:01.0/81:00.0", 1, "mlx5_10", "Ethernet");
        machine.interface(&machine.pci("10:02.0/18:00.0", 0, 0x02_0000), "eth0");
        machine.write("class/net/docker0/type", "1");
        machine
    }

    pub(crate) fn discover(&self) -> Snapshot {
        discover_under(&self.root)
    }

    fn place(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.root.join("sys").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub(crate) fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        fs::write(self.place(path), [content.as_ref(), b"\n"].concat()).unwrap();
    }

    /// Sets an attribute of the PCI function at `bus_id`, which has no domain.
    pub(crate) fn set(&self, bus_id: &str, name: &str, content: impl AsRef<[u8]>) {
        self.write(format!("bus/pci/devices/0000:{bus_id}/{name}"), content);
    }

    /// Makes the functions on `path`, all bridges but the last, and returns the last one's folder.
    pub(crate) fn pci(&self, path: &str, node: i32, class: u32) -> PathBuf {
        let mut folder = self.place(format!("devices/pci0000:{}", &path[..2]));
        for hop in path.split('/') {
            folder.push(format!("0000:{hop}"));
            if !folder.exists() {
                fs::create_dir_all(&folder).unwrap();
                symlink(&folder, self.place(format!("bus/pci/devices/0000:{hop}"))).unwrap();
            }
            let class = if path.ends_with(hop) { class } else { 0x06_0400 };
            self.set(hop, "class", format!("{class:#08x}"));
            self.set(hop, "vendor", if class >> 16 == 3 { "0x10de" } else { "0x1234" });
            self.set(hop, "numa_node", node.to_string());
            for which in ["current", "max"] {
                self.set(hop, &format!("{which}_link_speed"), "16.0 GT/s PCIe");
                self.set(hop, &format!("{which}_link_width"), "16");
            }
        }
        folder
    }

    pub(crate) fn gpu(&self, path: &str, node: i32) {
        self.pci(path, node, 0x03_0200);
    }

    pub(crate) fn interface(&self, device: &Path, name: &str) {
        self.place(device.join("net").join(name).join("type"));
        symlink(device, self.place(format!("class/net/{name}/device"))).unwrap();
        for (attribute, value) in [("type", "1"), ("speed", "25000"), ("operstate", "up")] {
            self.write(format!("class/net/{name}/{attribute}"), value);
        }
    }

    pub(crate) fn rdma(&self, path: &str, node: i32, name: &str, layer: &str) {
        let device = self.pci(path, node, 0x02_0700);
        self.interface(&device, &name.replace("mlx5_", "rdma"));
        symlink(device, self.place(format!("class/infiniband/{name}/device"))).unwrap();
        let port = [("state", "4: ACTIVE"), ("rate", "200 Gb/sec (4X HDR)"), ("link_layer", layer)];
        for (attribute, value) in port {
            self.write(format!("class/infiniband/{name}/ports/1/{attribute}"), value);
        }
    }

    /// Gives a bridge these words of extended configuration space, by offset.
    pub(crate) fn configure(&self, bus_id: &str, words: &[(usize, u32)]) {
        let mut config = [0; 4096];
        for (offset, word) in words {
            config[*offset..][..4].copy_from_slice(&word.to_le_bytes());
        }
        self.set(bus_id, "config", config);
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.root);
    }
}
