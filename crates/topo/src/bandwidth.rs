//! Estimates of what a path carries, in GB/s each way. They rank paths; none is a measurement.

use crate::{Device, Link, Nic, PathClass, Snapshot};

/// Payload of one PCIe lane at 1 GT/s, so that 16 lanes at 16 GT/s carry 24 GB/s.
const LANE: f64 = 24.0 / (16.0 * 16.0);
/// What remains of a link's bandwidth through a host bridge, and between NUMA nodes.
const THROUGH_HOST: f64 = 0.8;
const BETWEEN_NODES: f64 = 0.5;

impl Snapshot {
    /// An estimate of the GB/s from `a` to `b`, with nothing else on the path. A NIC's ports do not
    /// count here: see [`Nic::bandwidth`]. From a device to itself it is infinite.
    pub fn bandwidth(&self, a: Device, b: Device) -> f64 {
        let share = match self.path(a, b) {
            PathClass::Same => return f64::INFINITY,
            PathClass::NvLink(links) => return f64::from(links) * self.nvlink_bandwidth(),
            PathClass::Pix | PathClass::Pxb => 1.0,
            PathClass::Phb | PathClass::Node => THROUGH_HOST,
            PathClass::Sys | PathClass::Unknown => BETWEEN_NODES,
        };
        let hops =
            self.route(a, b).into_iter().flat_map(|route| route.up.into_iter().chain(route.down));
        let links = hops.map(|(_, hop)| hop.loaded_link()).filter(|link| link.is_known());
        let narrowest = links.map(|link| self.pcie_bandwidth(link)).reduce(f64::min);
        share * narrowest.unwrap_or_else(|| self.pcie_bandwidth(Link::default()))
    }

    /// The GPUs' compute capability. A paste lacks it, but only some generations have so many links.
    fn generation(&self) -> Option<u32> {
        let widest =
            || self.stated_paths.first()?.iter().filter(|&&class| class != PathClass::Same).min();
        self.gpus.first()?.sm.or_else(|| match widest()? {
            PathClass::NvLink(13..) => Some(90),
            PathClass::NvLink(7..) => Some(80),
            _ => None,
        })
    }

    fn nvlink_bandwidth(&self) -> f64 {
        match self.generation() {
            Some(..70) => 16.0,
            Some(86) => 12.0,
            Some(100..) => 40.0,
            _ => 20.0,
        }
    }

    fn pcie_bandwidth(&self, link: Link) -> f64 {
        let megatransfers = link.megatransfers.unwrap_or_else(|| match self.generation() {
            Some(90..) => 32_000,
            Some(80..) => 16_000,
            _ => 8_000,
        });
        LANE * f64::from(megatransfers) / 1e3 * f64::from(link.width.unwrap_or(16))
    }
}

impl Nic {
    /// The GB/s of all its ports that are not known to be down, if any states a speed.
    pub fn bandwidth(&self) -> Option<f64> {
        let ports = self.ports.iter().filter(|port| port.active != Some(false));
        ports.filter_map(|port| Some(f64::from(port.megabits?) / 8e3)).reduce(|a, b| a + b)
    }
}
