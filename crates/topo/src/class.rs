//! The classes of path between two devices, and the settings that bound them.

use std::cmp::Ordering;
use std::fmt;

use allhands_core::{Error, Result};

/// A cell of `nvidia-smi topo -m`. Nearer paths compare as less, and so do more NVLinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PathClass {
    /// `X`: the device itself.
    Same,
    /// `NV#`: this many NVLinks, direct or through NVSwitches.
    NvLink(u32),
    /// `PIX`: at most one PCIe switch.
    Pix,
    /// `PXB`: several PCIe switches, and no host bridge.
    Pxb,
    /// `PHB`: one host bridge.
    Phb,
    /// `NODE`: two host bridges of one NUMA node.
    Node,
    /// `SYS`: the link between NUMA nodes.
    Sys,
    /// `?`: the snapshot does not say.
    Unknown,
}

impl PathClass {
    /// Reads a cell. `SOC` is what old drivers call `SYS`.
    pub fn parse(cell: &str) -> Option<Self> {
        Some(match cell {
            "X" => Self::Same,
            "PIX" => Self::Pix,
            "PXB" => Self::Pxb,
            "PHB" => Self::Phb,
            "NODE" => Self::Node,
            "SYS" | "SOC" => Self::Sys,
            "?" => Self::Unknown,
            _ => Self::NvLink(cell.strip_prefix("NV")?.parse().ok().filter(|&links| links > 0)?),
        })
    }

    fn key(self) -> (u8, u32) {
        match self {
            Self::Same => (0, 0),
            Self::NvLink(links) => (1, !links),
            Self::Pix => (2, 0),
            Self::Pxb => (3, 0),
            Self::Phb => (4, 0),
            Self::Node => (5, 0),
            Self::Sys => (6, 0),
            Self::Unknown => (7, 0),
        }
    }
}

impl Ord for PathClass {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl PartialOrd for PathClass {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for PathClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Same => "X",
            Self::NvLink(links) => return f.pad(&format!("NV{links}")),
            Self::Pix => "PIX",
            Self::Pxb => "PXB",
            Self::Phb => "PHB",
            Self::Node => "NODE",
            Self::Sys => "SYS",
            Self::Unknown => "?",
        })
    }
}

serde_as_text!(PathClass, "a class of path");

/// The longest path that `NCCL_P2P_LEVEL` or `NCCL_NET_GDR_LEVEL` allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    /// No path between two devices.
    Loc,
    /// NVLink only.
    Nvl,
    /// Up to one PCIe switch.
    Pix,
    /// Any number of PCIe switches.
    Pxb,
    /// Anything within a NUMA node: as in NCCL, `NODE` counts as `PHB`.
    Phb,
    /// Every path, also an unknown one.
    Sys,
}

impl Level {
    /// Reads `text`, the value of the setting called `setting`.
    pub fn parse(setting: &str, text: &str) -> Result<Self> {
        // NCCL's rarer levels lie between ours, and allow no more of our classes than the one below.
        Ok(match text.trim().to_ascii_uppercase().as_str() {
            "LOC" | "0" => Self::Loc,
            "NVL" | "NVB" | "C2C" => Self::Nvl,
            "PIX" | "1" => Self::Pix,
            "PXB" | "P2C" | "PXN" | "2" => Self::Pxb,
            "PHB" | "NODE" | "3" => Self::Phb,
            "SYS" => Self::Sys,
            number if number.parse().is_ok_and(|number: u64| number >= 4) => Self::Sys,
            _ => {
                return Err(Error::invalid_argument(format!(
                    "{setting}={text:?} is not valid: expected LOC, NVL, PIX, PXB, PHB, SYS, or 0 to 4"
                )));
            }
        })
    }

    /// Whether a path of this class is within the level.
    pub fn allows(self, class: PathClass) -> bool {
        self >= match class {
            PathClass::Same => Self::Loc,
            PathClass::NvLink(_) => Self::Nvl,
            PathClass::Pix => Self::Pix,
            PathClass::Pxb => Self::Pxb,
            PathClass::Phb | PathClass::Node => Self::Phb,
            PathClass::Sys | PathClass::Unknown => Self::Sys,
        }
    }
}
