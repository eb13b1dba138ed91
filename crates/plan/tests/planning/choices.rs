//! A choice says all about how a call runs, and executors get no plan that they would run wrongly.

use allhands_core::Collective::{self, *};
use allhands_core::DataType;
use allhands_core::settings::Protocol::{LowLatency, Simple};
use allhands_plan::Algorithm::*;
use allhands_plan::{Choice, Cluster, Crossovers, Plan, PlanKey, Profile, Wiring};

use crate::machines::*;

const KIB: usize = 1 << 10;

fn gpu() -> Profile {
    let crossovers = two_shot_from(512 * KIB);
    Profile { crossovers: Some(crossovers), ll_one_shot_up_to: 40_000, ..Profile::gpu() }
}

fn choose(profile: &Profile, protocols: &str, collective: Collective, bytes: usize) -> Choice {
    let planner = planner(&Cluster::single(4), profile, &[("NCCL_PROTO", protocols)]);
    planner.choose(collective, DataType::U8, bytes).unwrap()
}

#[test]
fn ll_runs_exactly_up_to_its_limit_and_never_with_zero_copy() {
    let path = |profile: &Profile, protocols, bytes| {
        let choice = choose(profile, protocols, AllReduce, bytes);
        (choice.protocol_name(), choice.zero_copy)
    };
    let (ll, simple) = (("LL", None), ("Simple", Some(Direct)));
    assert_eq!([0, 1, 40_000, 40_001].map(|it| path(&gpu(), "ALL", it)), [simple, ll, ll, simple]);
    assert_eq!(path(&gpu(), "Simple", 8), simple);
    let time_sliced = Profile { is_time_sliced: true, has_zero_copy: false, ..gpu() };
    assert_eq!(path(&time_sliced, "ALL", 8), ("Simple", None));
}

#[test]
fn a_short_one_shot_with_a_root_stays_staged_unless_zero_copy_is_asked_for() {
    let crossovers = gpu().crossovers.map(|it| Crossovers { rooted_direct: 700 * KIB, ..it });
    let profile = Profile { crossovers, ..gpu() };
    let tries = |algorithms, collective, bytes| {
        let planner = planner(&Cluster::single(4), &profile, &[("NCCL_ALGO", algorithms)]);
        planner.choose(collective, DataType::U8, bytes).unwrap().zero_copy.is_some()
    };
    for collective in [Broadcast, Gather, Scatter] {
        assert!(!tries("", collective, 700 * KIB - 1) && tries("", collective, 700 * KIB));
        assert!(tries("Direct", collective, 100 * KIB), "{collective}");
    }
    // From here a reduce would be two-shot.
    assert!(!tries("", Reduce, 512 * KIB - 1) && tries("", Reduce, 512 * KIB));
    assert!(tries("", AllReduce, 100 * KIB) && tries("", AllGather, 100 * KIB));
}

#[test]
fn plans_run_in_ll_while_their_hops_are_short_and_keep_the_tiles_of_simple() {
    let profile = Profile { ll_hop_up_to: 10 * KIB, ..gpu() };
    let choose = |cluster: &Cluster, algorithm, protocols, collective, bytes| {
        let settings = [("NCCL_ALGO", algorithm), ("NCCL_PROTO", protocols)];
        planner(cluster, &profile, &settings).choose(collective, DataType::U8, bytes).unwrap()
    };
    let one_machine = Cluster::single(4);
    for (algorithm, protocols, collective, limit) in [
        ("Ring", "ALL", AllReduce, 40 * KIB),
        ("Ring", "ALL", AllGather, 10 * KIB),
        ("Ring", "ALL", Broadcast, 10 * KIB),
        ("Tree", "ALL", AllReduce, 10 * KIB),
        ("Ring", "LL", AllReduce, 160 * KIB),
    ] {
        for (bytes, protocol) in [(1, LowLatency), (limit, LowLatency), (limit + 1, Simple)] {
            let simple = choose(&one_machine, algorithm, "Simple", collective, bytes);
            assert_eq!((simple.protocol, simple.tuned), (Simple, None));
            let choice = choose(&one_machine, algorithm, protocols, collective, bytes);
            assert_eq!(choice, Choice { protocol, ..simple }, "{collective} of {bytes}");
        }
    }
    let two_machines = Cluster::alike(2, Wiring::uniform(2), rdma()).unwrap();
    assert_eq!(choose(&two_machines, "Ring", "ALL", AllReduce, 8).protocol, Simple);
}

#[test]
fn over_pcie_a_ring_wins_small_calls_by_ll_and_loses_ll_where_the_flags_cost_more() {
    let profile =
        Profile { is_over_pcie: true, ll_hop_up_to: 1 << 20, ll_one_shot_up_to: 8 * KIB, ..gpu() };
    let cluster = Cluster::alike(1, wiring_of(&two_sockets(), 0..4), rdma()).unwrap();
    let planner = planner(&cluster, &profile, &[]);
    let choices = [8, 16 * KIB, 1 << 20].map(|bytes| {
        let choice = planner.choose(AllReduce, DataType::F32, bytes).unwrap();
        (choice.algorithm, choice.protocol)
    });
    assert_eq!(choices, [(OneShot, LowLatency), (Ring, LowLatency), (Ring, Simple)]);
}

#[test]
fn over_nvlink_a_ring_by_ll_does_not_displace_zero_copy() {
    let profile = Profile { ll_hop_up_to: 512 * KIB, ll_one_shot_up_to: 256 * KIB, ..gpu() };
    let cluster = Cluster::alike(1, wiring_of(&switched(), 0..2), rdma()).unwrap();
    let planner = planner(&cluster, &profile, &[]);
    for collective in [AllReduce, AllGather, ReduceScatter, Broadcast] {
        for bytes in [256 * KIB + 1, 512 * KIB, 1024 * KIB] {
            let choice = planner.choose(collective, DataType::F32, bytes).unwrap();
            assert_eq!(choice.zero_copy, Some(Direct), "{collective} of {bytes}");
        }
    }
}

#[test]
fn blocks_and_tile_follow_the_larger_buffer() {
    let profile = Profile { fewest_blocks: 2, cached_bytes: Some(41 * KIB), ..gpu() };
    for (protocols, collective, bytes, expected) in [
        ("ALL", AllReduce, 8, (1, 8)),
        ("ALL", AllReduce, 4 * KIB, (8, 512)),
        ("Simple", AllReduce, 8, (2, 128 * KIB)),
        ("Simple", AllReduce, 32 * KIB, (4, 128 * KIB)),
        ("Simple", AllGather, 32 * KIB, (16, 128 * KIB)),
        ("Simple", AllGather, 4 << 20, (32, 41 * KIB)),
        ("Simple", AllReduce, 16 << 20, (32, 20 * KIB)),
    ] {
        let Choice { blocks, tile_bytes, .. } = choose(&profile, protocols, collective, bytes);
        assert_eq!((blocks as usize, tile_bytes as usize), expected, "{collective} {bytes}");
    }
}

#[test]
fn through_host_memory_tiles_grow_with_the_root_of_the_size() {
    let profile = Profile { blocks: 4, is_through_host: true, ..gpu() };
    let tile = |bytes| choose(&profile, "Simple", AllGather, bytes).tile_bytes as usize / KIB;
    assert_eq!([64 * KIB, 4 << 20, 32 << 20].map(tile), [32, 64, 128]);
}

#[test]
fn a_plan_whose_barriers_would_not_be_run_is_refused() {
    let planner = planner(&Cluster::single(4), &gpu(), &[]);
    let [staged, zero_copy] =
        [OneShot, Direct].map(|it| planner.build(PlanKey::new(it, AllReduce, 0), 0, 0));
    let fits = |plan: &Plan, is_zero_copy| plan.fits_executors(0, is_zero_copy, |_| true).is_ok();
    assert!(fits(&staged, false) && fits(&zero_copy, true));
    assert!(zero_copy.fits_executors(0, true, |peer| peer < 2).is_err());
    let with_barriers = |plan: &Plan, entry_barrier, exit_barrier| Plan {
        entry_barrier,
        exit_barrier,
        ..plan.clone()
    };
    assert!(!fits(&with_barriers(&staged, false, true), false));
    assert!(!fits(&with_barriers(&staged, true, true), true));
    assert!(!fits(&with_barriers(&zero_copy, false, false), false));
    assert!(!fits(&with_barriers(&zero_copy, true, false), true));
}
