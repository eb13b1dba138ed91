//! The hierarchy that the tree and the picture both show.

use std::collections::BTreeSet;

use allhands_topo::{BusId, Device, LinkLayer, Nic, PathClass, PciKind, Snapshot};

/// What a [`Branch`] starts at.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Numa,
    Bridge,
    Device(Device),
    Other,
}

pub(super) struct Branch {
    pub(super) part: Part,
    pub(super) title: String,
    pub(super) details: Vec<String>,
    /// The link to its parent, if that is known.
    pub(super) link: Option<String>,
    /// What is amiss with that link.
    pub(super) warnings: Vec<String>,
    pub(super) children: Vec<Branch>,
}

impl Branch {
    fn new<const N: usize>(
        part: Part,
        title: impl Into<String>,
        details: [Option<String>; N],
        children: Vec<Self>,
    ) -> Self {
        let details = details.into_iter().flatten().collect();
        Self { part, title: title.into(), details, link: None, warnings: Vec::new(), children }
    }
}

/// A branch for each NUMA node, and then one for whatever is on none.
pub(super) fn roots(snapshot: &Snapshot) -> Vec<Branch> {
    let is_in_tree =
        |&device: &Device| snapshot.bus_id(device).is_some_and(|id| snapshot.pci.contains_key(&id));
    let loose: Vec<_> = snapshot.devices().filter(|device| !is_in_tree(device)).collect();
    let tops = pci_below(snapshot, None);
    let mut nodes: BTreeSet<_> = snapshot.numa_nodes.iter().map(|node| node.id).collect();
    nodes.extend(tops.iter().filter_map(|id| snapshot.pci[id].numa_node));
    nodes.extend(loose.iter().filter_map(|&device| snapshot.numa_node(device)));
    let roots = nodes.into_iter().map(Some).chain([None]).filter_map(|node| {
        let tops: Vec<_> =
            tops.iter().copied().filter(|id| snapshot.pci[id].numa_node == node).collect();
        let loose = loose.iter().copied().filter(|&device| snapshot.numa_node(device) == node);
        let mut children = host_bridges(snapshot, &tops);
        // Where the node is unknown, the classes still say which devices share one.
        children.extend(inferred(
            snapshot,
            loose.collect(),
            &GROUPS[usize::from(node.is_some())..],
        ));
        let title = node.map_or("Node unknown".to_owned(), |id| format!("NUMA node {id}"));
        let cpus = snapshot.cpus_of(node).map(|cpus| format!("CPUs {cpus}"));
        (node.is_some() || !children.is_empty())
            .then(|| Branch::new(Part::Numa, title, [cpus], children))
    });
    roots.collect()
}

fn pci_below(snapshot: &Snapshot, switch: Option<BusId>) -> Vec<BusId> {
    let devices = snapshot.pci.iter().filter(|(_, device)| !device.kind.is_port());
    devices.map(|(&id, _)| id).filter(|&id| snapshot.switch_above(id) == switch).collect()
}

fn host_bridges(snapshot: &Snapshot, tops: &[BusId]) -> Vec<Branch> {
    let bridge_of = |id: &BusId| snapshot.pci[id].host_bridge.as_ref();
    let bridges: BTreeSet<_> = tops.iter().map(bridge_of).collect();
    let branches = bridges.into_iter().flat_map(|bridge| {
        let below = tops.iter().filter(|id| bridge_of(id) == bridge);
        let below = below.flat_map(|&id| pci_branches(snapshot, id)).collect();
        match bridge {
            Some(_) => vec![Branch::new(Part::Bridge, "Host bridge", [bridge.cloned()], below)],
            None => below,
        }
    });
    branches.collect()
}

/// One branch, unless the PCI function holds several NICs.
fn pci_branches(snapshot: &Snapshot, id: BusId) -> Vec<Branch> {
    let devices = snapshot.devices().filter(|&device| snapshot.bus_id(device) == Some(id));
    let mut branches: Vec<_> = devices.map(|device| leaf(snapshot, device)).collect();
    let pci = &snapshot.pci[&id];
    if branches.is_empty() {
        let (part, title) = match pci.kind {
            PciKind::Switch => (Part::Bridge, "PCIe switch"),
            PciKind::Nvswitch => (Part::Other, "NVSwitch"),
            _ => (Part::Other, "PCI device"),
        };
        let below = pci_below(snapshot, Some(id)).into_iter();
        let below = below.flat_map(|id| pci_branches(snapshot, id)).collect();
        branches.push(Branch::new(part, title, [Some(id.to_string())], below));
    }
    let link = snapshot.uplink(id);
    let ports = || snapshot.upstream(id).skip(1).take_while(|(_, port)| port.kind.is_port());
    let redirecting = ports().filter(|(_, port)| port.acs.redirects() == Some(true));
    let mut warnings: Vec<_> = redirecting.map(|(id, _)| format!("ACS on {id}")).collect();
    let widths = link.width.zip(pci.max_link.width).filter(|(now, most)| now < most);
    warnings.extend(widths.map(|(now, most)| format!("x{now} of x{most}")));
    for branch in &mut branches {
        branch.link = link.is_known().then(|| link.to_string());
        branch.warnings.clone_from(&warnings);
    }
    branches
}

/// What devices share if they are joined by paths of this class or nearer, widest first.
const GROUPS: [(PathClass, &str); 4] = [
    (PathClass::Node, "One NUMA node"),
    (PathClass::Phb, "Host bridge"),
    (PathClass::Pxb, "PCIe switches"),
    (PathClass::Pix, "PCIe switch"),
];

/// The hierarchy that the classes imply, for devices that have no place in a PCI tree.
fn inferred(
    snapshot: &Snapshot,
    mut devices: Vec<Device>,
    levels: &[(PathClass, &str)],
) -> Vec<Branch> {
    let Some((&(class, title), nearer)) = levels.split_first() else {
        return devices.into_iter().map(|device| leaf(snapshot, device)).collect();
    };
    let mut branches = Vec::new();
    while !devices.is_empty() {
        let (mut group, mut visited) = (vec![devices.remove(0)], 0);
        while let Some(&member) = group.get(visited) {
            let is_joined = |other: &mut Device| {
                (PathClass::Pix..=class).contains(&snapshot.path(member, *other))
            };
            group.extend(devices.extract_if(.., is_joined));
            visited += 1;
        }
        group.sort();
        // The ports of one card are `PIX` too.
        let may_be_card = class == PathClass::Pix && matches!(group[0], Device::Nic(_));
        let title = if may_be_card { "Switch or card" } else { title };
        match inferred(snapshot, group, nearer) {
            only if only.len() == 1 => branches.extend(only),
            below => {
                branches.push(Branch::new(Part::Bridge, title, [Some(class.to_string())], below))
            }
        }
    }
    branches
}

fn leaf(snapshot: &Snapshot, device: Device) -> Branch {
    let (label, bus_id) =
        (snapshot.label(device), snapshot.bus_id(device).map(|id| id.to_string()));
    let (name, details) = match device {
        Device::Gpu(gpu) => {
            let gpu = &snapshot.gpus[gpu];
            let has_own_cpus =
                !gpu.cpus.is_empty() && snapshot.cpus_of(gpu.numa_node) != Some(&gpu.cpus);
            let cpus = has_own_cpus.then(|| format!("CPUs {}", gpu.cpus));
            (gpu.model.as_deref(), [bus_id, gpu.sm.map(|sm| format!("sm_{sm}")), cpus])
        }
        Device::Nic(nic) => {
            let nic = &snapshot.nics[nic];
            let interface = nic.net_device.clone().filter(|_| nic.rdma_name.is_some());
            (nic.name().filter(|&name| name != label), [bus_id, interface, ports(nic)])
        }
    };
    let title = name.map_or(label.to_owned(), |name| format!("{label} {name}"));
    Branch::new(Part::Device(device), title, details, Vec::new())
}

fn ports(nic: &Nic) -> Option<String> {
    let ports = nic.ports.iter().map(|port| {
        let layer = port.link_layer.map(|layer| match layer {
            LinkLayer::InfiniBand => "InfiniBand".to_owned(),
            LinkLayer::Ethernet if nic.rdma_name.is_some() => "RoCE".to_owned(),
            LinkLayer::Ethernet => "Ethernet".to_owned(),
        });
        let state = match port.active {
            Some(false) => Some("down".to_owned()),
            _ => port.megabits.map(|speed| format!("{} Gb/s", f64::from(speed) / 1e3)),
        };
        [layer, state].into_iter().flatten().collect::<Vec<_>>().join(" ")
    });
    let ports: Vec<_> = ports.filter(|port| !port.is_empty()).collect();
    (!ports.is_empty()).then(|| ports.join(" + "))
}

/// How the GPUs are joined by NVLink.
pub(super) enum Fabric {
    /// The same number of links between all of more than two GPUs, as far as is known.
    Uniform(PathClass),
    Pairs(Vec<(Device, Device, PathClass)>),
}

impl Fabric {
    pub(super) fn of(snapshot: &Snapshot) -> Self {
        let gpus = |first| (first..snapshot.gpus.len()).map(Device::Gpu);
        let pairs = gpus(0)
            .enumerate()
            .flat_map(|(at, a)| gpus(at + 1).map(move |b| (a, b, snapshot.path(a, b))));
        let mut pairs: Vec<_> = pairs.filter(|pair| pair.2 != PathClass::Unknown).collect();
        match pairs[..] {
            [(_, _, class @ PathClass::NvLink(_)), _, ..]
                if pairs.iter().all(|pair| pair.2 == class) =>
            {
                Self::Uniform(class)
            }
            _ => {
                pairs.retain(|pair| matches!(pair.2, PathClass::NvLink(_)));
                Self::Pairs(pairs)
            }
        }
    }

    /// A uniform fabric in words.
    pub(super) fn caption(snapshot: &Snapshot, class: PathClass) -> String {
        let is_unknown = |a, b| snapshot.path(Device::Gpu(a), Device::Gpu(b)) == PathClass::Unknown;
        let is_partial = (0..snapshot.gpus.len()).any(|a| (0..a).any(|b| is_unknown(a, b)));
        format!("{class} between every {}pair", if is_partial { "known " } else { "" })
    }
}
