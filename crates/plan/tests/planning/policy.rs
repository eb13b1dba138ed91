//! Settings narrow the choice of algorithm.

use allhands_core::Collective::{self, *};
use allhands_core::{DataType, ErrorKind, Result};
use allhands_plan::Algorithm::{self, *};
use allhands_plan::{Cluster, Crossovers, Profile};

use crate::machines::*;

const CROSSOVERS: Crossovers =
    Crossovers { two_shot: 100, ll_two_shot: 50, chain: 100, direct: 100, rooted_direct: 0 };

/// The algorithms for a small and a large call, and whether the large one tries Direct.
fn choices(
    settings: &[(&str, &str)],
    collective: Collective,
    data_type: DataType,
) -> Result<(Algorithm, Algorithm, bool)> {
    let crossovers = Some(CROSSOVERS);
    let policy = planner(&Cluster::single(4), &Profile { crossovers, ..Profile::host() }, settings);
    let (small, large) =
        (policy.choose(collective, data_type, 99)?, policy.choose(collective, data_type, 100)?);
    Ok((small.algorithm, large.algorithm, large.zero_copy.is_some()))
}

#[test]
fn an_all_reduce_takes_two_shot_early_only_while_that_has_low_latency() {
    let crossovers = Some(CROSSOVERS);
    let profile = Profile { crossovers, ll_two_shot_up_to: 70, ..Profile::host() };
    let staged = |protocol, collective| {
        let policy = planner(&Cluster::single(4), &profile, &[("NCCL_PROTO", protocol)]);
        [49, 50, 70, 71]
            .map(|bytes| policy.choose(collective, DataType::U8, bytes).unwrap().algorithm)
    };
    assert_eq!(staged("ALL", AllReduce), [OneShot, TwoShot, TwoShot, OneShot]);
    assert_eq!(staged("ALL", Reduce), [OneShot; 4]);
    assert_eq!(staged("Simple", AllReduce), [OneShot; 4]);
}

#[test]
fn nccl_algo_is_followed_where_it_can_be() {
    for (algo, collective, data_type, expected) in [
        ("", AllReduce, DataType::F32, (OneShot, TwoShot, true)),
        ("", Broadcast, DataType::F16, (OneShot, Ring, true)),
        ("", AllGather, DataType::F32, (OneShot, OneShot, true)),
        ("Ring", AllReduce, DataType::F32, (Ring, Ring, false)),
        ("Ring", AllGather, DataType::F16, (Ring, Ring, false)),
        ("Ring", AllToAll, DataType::F32, (OneShot, OneShot, false)),
        ("Ring", AllReduce, DataType::BF16, (OneShot, TwoShot, true)),
        ("ring,tree;allreduce:tree", AllReduce, DataType::F32, (OneShot, TwoShot, true)),
        ("TwoShot", AllReduce, DataType::F32, (TwoShot, TwoShot, false)),
        ("TwoShot", AllGather, DataType::F32, (OneShot, OneShot, false)),
        ("^OneShot,Direct", AllReduce, DataType::F32, (TwoShot, TwoShot, false)),
        ("Direct", AllReduce, DataType::F32, (OneShot, OneShot, true)),
        ("Tree", AllReduce, DataType::F32, (Tree, Tree, false)),
        ("Tree", AllReduce, DataType::F16, (OneShot, TwoShot, true)),
        ("Tree", AllGather, DataType::F32, (OneShot, OneShot, true)),
        ("Ring,Tree", AllReduce, DataType::F32, (OneShot, TwoShot, true)),
        ("Doubling", AllReduce, DataType::F16, (Doubling, Doubling, false)),
        ("Halving", AllReduce, DataType::F32, (Halving, Halving, false)),
        ("Halving", Reduce, DataType::F32, (OneShot, OneShot, false)),
        ("Hierarchical", AllGather, DataType::F32, (Hierarchical, Hierarchical, false)),
        ("^Ring", Broadcast, DataType::F32, (OneShot, OneShot, true)),
    ] {
        assert_eq!(
            choices(&[("NCCL_ALGO", algo)], collective, data_type).unwrap(),
            expected,
            "{algo} {collective}"
        );
    }
}

#[test]
fn a_deterministic_reduction_never_takes_the_ring() {
    let settings = [("NCCL_ALGO", "Ring"), ("ALLHANDS_DETERMINISTIC", "1")];
    assert_eq!(choices(&settings, AllReduce, DataType::F32).unwrap(), (OneShot, TwoShot, true));
}

#[test]
fn a_call_left_with_nothing_fails() {
    for setting in [("NCCL_ALGO", "NVLS"), ("NCCL_PROTO", "^LL,LL128,Simple")] {
        assert_eq!(
            choices(&[setting], AllReduce, DataType::F32).unwrap_err().kind(),
            ErrorKind::InvalidUsage
        );
    }
}

#[test]
fn a_named_algorithm_runs_across_machines_and_others_stand_in_where_it_has_no_plan() {
    let cluster = Cluster::alike(3, wiring_of(&two_sockets(), 0..4), rdma()).unwrap();
    for algorithm in Algorithm::ALL {
        let planner = planner(&cluster, &Profile::gpu(), &[("NCCL_ALGO", &algorithm.to_string())]);
        for bytes in [0, 8, 1 << 20, usize::MAX] {
            let choose = |collective| planner.choose(collective, DataType::BF16, bytes).unwrap();
            assert!(
                Collective::ALL.iter().all(|&collective| choose(collective).zero_copy.is_none())
            );
            assert_eq!(choose(AllReduce).algorithm == algorithm, algorithm != Direct);
        }
    }
}

#[test]
fn the_model_follows_size_and_wiring() {
    let (pcie, switched) = (wiring_of(&two_sockets(), 0..4), wiring_of(&switched(), 0..8));
    let mesh = wiring_of(&cube_mesh(), 0..8);
    for (machines, wiring, collective, small, large) in [
        (1, &switched, AllReduce, OneShot, TwoShot),
        (1, &pcie, AllReduce, OneShot, Ring),
        (1, &mesh, AllReduce, OneShot, Ring),
        (1, &switched, Broadcast, OneShot, Ring),
        (16, &switched, AllReduce, Doubling, Halving),
        (5, &switched, AllReduce, Doubling, Hierarchical),
        (64, &switched, Broadcast, Tree, Tree),
        (5, &switched, AllToAll, OneShot, OneShot),
    ] {
        let cluster = Cluster::alike(machines, wiring.clone(), rdma()).unwrap();
        let planner = planner(&cluster, &Profile::gpu(), &[]);
        let staged = |bytes| planner.choose(collective, DataType::F32, bytes).unwrap().algorithm;
        assert_eq!((staged(8), staged(1 << 28)), (small, large), "{machines} {collective}");
    }
}
