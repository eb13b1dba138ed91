//! The parts of a PCI tree.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A PCI function's address, written as `0000:3b:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BusId {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl BusId {
    /// Reads the spellings of sysfs, lspci, CUDA and NVML: either case, and any domain or none.
    pub fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.trim().rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        let byte = |digits| u8::from_str_radix(digits, 16).ok();
        let domain = u32::from_str_radix(domain, 16).ok()?;
        Some(Self { domain, bus: byte(bus)?, device: byte(device)?, function: byte(function)? })
    }

    /// Whether it is the all-ones address that NVML gives for a device that it cannot see.
    pub(crate) fn is_placeholder(self) -> bool {
        self.device == u8::MAX
    }

    /// The number that NCCL's log prints in hexadecimal as `busId`.
    pub fn number(self) -> u64 {
        let [bus, device, function] = [self.bus, self.device, self.function].map(u64::from);
        u64::from(self.domain) << 20 | bus << 12 | device << 4 | function
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

serde_as_text!(BusId, "a PCI bus id");

/// What a PCI function is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PciKind {
    /// A bridge straight under a host bridge.
    RootPort,
    /// A switch's upstream port. In NCCL's XML it stands for the whole switch.
    Switch,
    /// A switch's downstream port.
    SwitchPort,
    /// A GPU.
    Gpu,
    /// A network adapter.
    Nic,
    /// An NVSwitch.
    Nvswitch,
    /// Anything else, or a device whose class is not given.
    #[default]
    Unknown,
}

impl PciKind {
    pub(crate) fn of_class(class: u32) -> Self {
        match class >> 8 {
            0x0300..=0x03ff => Self::Gpu,
            0x0200..=0x02ff | 0x0c06 => Self::Nic,
            0x0604 => Self::Switch,
            0x0680 => Self::Nvswitch,
            _ => Self::Unknown,
        }
    }

    /// Whether NCCL's XML leaves it out, as part of a switch or of the CPU.
    pub fn is_port(self) -> bool {
        matches!(self, Self::RootPort | Self::SwitchPort)
    }

    /// Whether other devices sit behind it.
    pub fn is_bridge(self) -> bool {
        self == Self::Switch || self.is_port()
    }
}

/// The speed and width of a PCIe link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// Millions of transfers a second on each lane: 16,000 for PCIe 4.
    pub megatransfers: Option<u32>,
    /// The number of lanes.
    pub width: Option<u32>,
}

impl Link {
    /// Reads a speed such as `16.0 GT/s PCIe` and a width. `Unknown`, 0 and 255 say nothing.
    pub(crate) fn parse(speed: Option<&str>, width: Option<&str>) -> Self {
        let width = width.and_then(|width| width.trim().trim_start_matches('x').parse().ok());
        Self {
            megatransfers: speed.and_then(thousandths),
            width: width.filter(|width| (1..=32).contains(width)),
        }
    }

    /// Whether speed or width is known.
    pub fn is_known(self) -> bool {
        self != Self::default()
    }

    /// This link, with what it lacks taken from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            megatransfers: self.megatransfers.or(other.megatransfers),
            width: self.width.or(other.width),
        }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let speed = self.megatransfers.map(|speed| format!("{} GT/s", f64::from(speed) / 1e3));
        match (speed, self.width) {
            (Some(speed), Some(width)) => write!(f, "{speed} x{width}"),
            (Some(speed), None) => f.write_str(&speed),
            (None, Some(width)) => write!(f, "x{width}"),
            (None, None) => f.write_str("unknown"),
        }
    }
}

/// A thousand times the positive number that starts a text such as `2.5 GT/s` or `400 Gb/sec`.
pub(crate) fn thousandths(text: &str) -> Option<u32> {
    let number = text.trim().split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    Some((number.parse::<f64>().ok()? * 1e3).round() as u32).filter(|&number| number > 0)
}

pub(crate) fn hexadecimal(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}

/// The state of a bridge's Access Control Services.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Acs {
    /// Not readable, as for any user but root.
    #[default]
    Unknown,
    /// The bridge has no such capability.
    Absent,
    /// The value of the control register, lspci's `ACSCtl`.
    Control(u16),
}

impl Acs {
    /// Whether the bridge sends traffic between peers up to the host bridge, if that is known.
    pub fn redirects(self) -> Option<bool> {
        const REQUEST_AND_COMPLETION_REDIRECT: u16 = 0b1100;
        match self {
            Self::Unknown => None,
            Self::Absent => Some(false),
            Self::Control(bits) => Some(bits & REQUEST_AND_COMPLETION_REDIRECT != 0),
        }
    }
}

/// A GPU, NIC or NVSwitch on the PCI bus, or a bridge above one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PciDevice {
    /// What it is.
    pub kind: PciKind,
    /// The bridge that it sits behind.
    pub parent: Option<BusId>,
    /// The root bus of its tree, such as `0000:3a`.
    pub host_bridge: Option<String>,
    /// The NUMA node of its tree.
    pub numa_node: Option<u32>,
    /// Class, subclass and interface, such as `0x030200`.
    pub class: Option<u32>,
    /// The vendor's id.
    pub vendor: Option<u32>,
    /// The product's id.
    pub device: Option<u32>,
    /// The link as it runs now. An idle GPU lowers its speed, but keeps its width.
    pub link: Link,
    /// The best link that this end can run.
    pub max_link: Link,
    /// For bridges, the state of ACS.
    pub acs: Acs,
}

impl PciDevice {
    /// The link under load, as far as this end decides it.
    pub fn loaded_link(&self) -> Link {
        Link { width: self.link.width, ..self.max_link }.or(self.link).or(self.max_link)
    }
}
