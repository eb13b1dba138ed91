//! Made-up machines and clusters, and planners for them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use allhands_core::settings::{Settings, Source};
use allhands_plan::{
    Algorithm, Cluster, Crossovers, Flaw, LINK_DEPTH, Machine, NetworkKind, NetworkSpec, Placement,
    Plan, PlanKey, Planner, Profile, Shape, Wiring, check,
};
use allhands_topo::PathClass::{self, *};
use allhands_topo::{Gpu, Nic, Snapshot};
use fastrand::Rng;

/// A machine whose GPUs and then NICs are joined as `class` says of two positions in the matrix.
pub(crate) fn snapshot(
    gpus: usize,
    nics: usize,
    class: impl Fn(usize, usize) -> PathClass,
) -> Snapshot {
    let cell = |a: usize, b: usize| if a == b { Same } else { class(a.min(b), a.max(b)) };
    let row = |a| (0..gpus + nics).map(|b| cell(a, b)).collect();
    Snapshot {
        gpus: vec![Gpu::default(); gpus],
        nics: (0..nics).map(|nic| Nic { label: format!("NIC{nic}"), ..Nic::default() }).collect(),
        stated_paths: (0..gpus + nics).map(row).collect(),
        ..Snapshot::default()
    }
}

/// A rank on each of `gpus`, with all NICs usable.
pub(crate) fn wiring_of(snapshot: &Snapshot, gpus: impl IntoIterator<Item = usize>) -> Wiring {
    let nics = Vec::from_iter(snapshot.nics.iter().map(|nic| &nic.label));
    Wiring::from_snapshot(snapshot, &Vec::from_iter(gpus.into_iter().map(Some)), &nics, None)
}

/// Four GPUs and four NICs on PCIe, half of each on either socket.
pub(crate) fn two_sockets() -> Snapshot {
    snapshot(4, 4, |a, b| if a % 4 / 2 == b % 4 / 2 { Node } else { Sys })
}

/// Eight GPUs on NVSwitches, each with a NIC on its PCIe switch. NICs 3 and 4 are near no GPU.
pub(crate) fn switched() -> Snapshot {
    snapshot(8, 10, |a, b| match b.checked_sub(8) {
        None => NvLink(18),
        Some(nic) if [0, 1, 2, 5, 6, 7, 8, 9].get(a) == Some(&nic) => Pix,
        Some(nic) => {
            if (a < 4 || (8..14).contains(&a)) == (nic < 6) {
                Node
            } else {
                Sys
            }
        }
    })
}

/// Eight GPUs at the corners of a cube with two faces crossed, each with six NVLinks.
pub(crate) fn cube_mesh() -> Snapshot {
    let doubled = [(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)];
    snapshot(8, 0, |a, b| match () {
        _ if doubled.contains(&(a, b)) => NvLink(2),
        _ if a / 4 == b / 4 || a + 4 == b => NvLink(1),
        _ => Sys,
    })
}

/// A PCIe tree with NVLinks strewn over it, ranks that may share GPUs, and gaps in what is known.
pub(crate) fn random_wiring(rng: &mut Rng, ranks: usize) -> Wiring {
    let (gpus, nics, nvlinks) = (rng.usize(1..=ranks + 1), rng.usize(..5), rng.u32(..4));
    let seats = Vec::from_iter((0..gpus + nics).map(|_| rng.u32(..16)));
    let dice = Vec::from_iter((0..(gpus + nics) * (gpus + nics)).map(|_| rng.u32(..12)));
    let machine = snapshot(gpus, nics, |a, b| match dice[a * (gpus + nics) + b] {
        roll if b < gpus && roll < nvlinks * 4 => NvLink(1 + roll % nvlinks),
        11 => Unknown,
        _ => {
            [Pix, Pxb, Phb, Node, Sys][(u32::BITS - (seats[a] ^ seats[b]).leading_zeros()) as usize]
        }
    });
    match rng.usize(..5) {
        0 => Wiring::uniform(ranks),
        _ => wiring_of(&machine, (0..ranks).map(|rank| rank % (gpus + 1))),
    }
}

pub(crate) fn rdma() -> NetworkSpec {
    NetworkSpec::new(NetworkKind::Rdma, Some(400_000))
}

/// Machines of equal or unequal sizes, whose ranks may be interleaved.
pub(crate) fn random_cluster(rng: &mut Rng, ranks: usize) -> Cluster {
    let mut left = Vec::from_iter(0..ranks);
    if rng.bool() {
        rng.shuffle(&mut left);
    }
    let (most, are_equal) = (rng.choice([1, 2, 3, 4, 8, 8, 20, 64]).unwrap(), rng.bool());
    let mut machines = Vec::new();
    while !left.is_empty() {
        let size = if are_equal { most } else { rng.usize(1..=most) }.min(left.len());
        let wiring = Arc::new(random_wiring(rng, size));
        machines.push(Machine { ranks: left.drain(..size).collect(), wiring });
    }
    let kind = if rng.bool() { NetworkKind::Rdma } else { NetworkKind::Socket };
    Cluster::new(machines, NetworkSpec::new(kind, None)).unwrap()
}

/// A GPU executor with odd limits.
pub(crate) fn random_profile(rng: &mut Rng) -> Profile {
    Profile {
        channels: rng.usize(1..4)..=rng.usize(1..12),
        network_depth: rng.usize(2..6),
        message_bytes: 128 << rng.usize(..8),
        most_operands: rng.choice([8, 384, usize::MAX]).unwrap(),
        ..Profile::gpu()
    }
}

/// The seeds of random topologies: one, or as many as `PLAN_SEEDS` says.
pub(crate) fn seeds() -> Range<u64> {
    0..std::env::var("PLAN_SEEDS").map_or(1, |count| count.parse().unwrap())
}

pub(crate) fn planner(cluster: &Cluster, profile: &Profile, settings: &[(&str, &str)]) -> Planner {
    let mut source = Source::default();
    settings.iter().for_each(|(name, text)| source.offer_default(name, text).unwrap());
    Planner::new(cluster, &Settings::read(&source).unwrap(), profile)
}

pub(crate) fn plans(
    planner: &Planner,
    algorithm: Algorithm,
    shape: Shape,
    channel: usize,
) -> Vec<Plan> {
    let plan =
        |rank| planner.build(PlanKey::new(algorithm, shape.collective, shape.root), channel, rank);
    (0..shape.ranks).map(plan).collect()
}

/// Checks `plans` over the links that `profile` promises on the planner's cluster.
pub(crate) fn check_on(
    planner: &Planner,
    profile: &Profile,
    plans: &[Plan],
    shape: Shape,
    placement: Placement,
) -> Result<BTreeSet<String>, Flaw> {
    let machine = |rank| planner.cluster().seat(rank).0;
    // A receiver over the network may keep quiet about one free slot.
    let afar = LINK_DEPTH.max(profile.network_depth - 1);
    let depth = |a, b| if machine(a) == machine(b) { LINK_DEPTH } else { afar };
    check(plans, shape, placement, machine, depth)
}

/// Crossovers with only that to two-shot. Zero-copy is tried at any size.
pub(crate) fn two_shot_from(two_shot: usize) -> Crossovers {
    Crossovers { two_shot, ll_two_shot: usize::MAX, chain: usize::MAX, direct: 0, rooted_direct: 0 }
}
