//! What was measured takes the place of the model, within what the settings allow.

use allhands_core::Collective::{AllGather, AllReduce};
use allhands_core::DataType::{BF16, F32};
use allhands_core::settings::PathLevel;
use allhands_core::settings::Protocol::{self, LowLatency, Simple};
use allhands_plan::Algorithm::{self, *};
use allhands_plan::{Basis, Cluster, Profile, Rule, Tuning};

use crate::machines::*;

fn rule(from_bytes: usize, algorithm: Algorithm, protocol: Protocol) -> Rule {
    let (is_narrow, tries_zero_copy, most_blocks) = (false, false, None);
    Rule {
        collective: AllReduce,
        is_narrow,
        from_bytes,
        algorithm,
        protocol,
        tries_zero_copy,
        most_blocks,
    }
}

fn tuned(rules: &[Rule]) -> Cluster {
    let cluster = Cluster::alike(1, wiring_of(&two_sockets(), 0..4), rdma()).unwrap();
    cluster.with_tuning(Tuning { rules: rules.into(), ..Tuning::default() })
}

#[test]
fn a_sum_that_may_be_zero_copy_by_chance_keeps_to_rank_order_when_it_is_staged() {
    let cluster = tuned(&[Rule { tries_zero_copy: true, ..rule(0, Ring, Simple) }]);
    for (maps_unasked, staged) in [(true, TwoShot), (false, Ring)] {
        let planner = planner(&cluster, &Profile { maps_unasked, ..Profile::gpu() }, &[]);
        let choice = planner.choose(AllReduce, F32, 1 << 20).unwrap();
        assert_eq!((choice.algorithm, choice.zero_copy), (staged, Some(Direct)));
    }
}

#[test]
fn rules_hold_from_their_sizes_even_if_the_model_is_ten_times_wrong() {
    let last =
        Rule { tries_zero_copy: true, most_blocks: Some(2), ..rule(1 << 20, TwoShot, Simple) };
    let cluster = tuned(&[
        last,
        rule(0, OneShot, LowLatency),
        rule(100, OneShot, Simple),
        rule(3000, Halving, Simple),
    ]);
    for error in ["1", "10", "-10"] {
        let planner = planner(&cluster, &Profile::gpu(), &[("ALLHANDS_MODEL_ERROR", error)]);
        let way = |bytes| {
            let choice = planner.choose(AllReduce, F32, bytes).unwrap();
            (choice.algorithm, choice.protocol, choice.zero_copy)
        };
        assert_eq!(
            [99, 100, 2999].map(way),
            [LowLatency, Simple, Simple].map(|it| (OneShot, it, None))
        );
        assert_eq!([3000, (1 << 20) - 1].map(way), [(Halving, Simple, None); 2]);
        assert_eq!([1 << 20, usize::MAX].map(way), [(TwoShot, Simple, Some(Direct)); 2]);
        let blocks = |bytes| planner.choose(AllReduce, F32, bytes).unwrap().blocks;
        assert_eq!([(1 << 20) - 1, 1 << 20].map(blocks), [32, 2]);
        assert!(planner.may_run(Halving, AllReduce));
        let bases = [(AllReduce, F32), (AllReduce, BF16), (AllGather, F32)]
            .map(|(a, b)| planner.basis(a, b, 8));
        assert_eq!(bases, [Basis::TuningFile, Basis::Model, Basis::Model]);
    }
}

#[test]
fn a_wrong_model_moves_the_crossovers() {
    let crossovers = two_shot_from(1000);
    let profile = Profile { crossovers: Some(crossovers), ..Profile::host() };
    for (error, crossover) in [("1", 1000), ("10", 10_000), ("-10", 100)] {
        let planner = planner(&Cluster::single(4), &profile, &[("ALLHANDS_MODEL_ERROR", error)]);
        let algorithm = |bytes| planner.choose(AllReduce, F32, bytes).unwrap().algorithm;
        assert_eq!([crossover - 1, crossover].map(algorithm), [OneShot, TwoShot]);
    }
}

#[test]
fn buffers_beyond_the_measured_sizes_keep_their_defaults() {
    let for_all_gather = Rule { collective: AllGather, ..rule(0, Ring, Simple) };
    let rules = vec![rule(0, Ring, Simple), rule(5000, Tree, Simple), for_all_gather];
    let tuning = Tuning { rules, up_to_bytes: Some(4096), ..Tuning::default() };
    let planner = planner(&tuned(&[]).with_tuning(tuning), &Profile::gpu(), &[]);
    for (collective, largest) in [(AllReduce, 4096), (AllGather, 1024)] {
        let bases = [largest, largest + 1, 5000].map(|bytes| planner.basis(collective, F32, bytes));
        assert_eq!(bases, [Basis::TuningFile, Basis::Model, Basis::Model]);
    }
}

#[test]
fn settings_win_over_rules() {
    let narrow = Rule { is_narrow: true, ..rule(0, Doubling, Simple) };
    let cluster = tuned(&[rule(0, OneShot, LowLatency), rule(100, Ring, Simple), narrow]);
    for (setting, data_type, bytes, expected) in [
        (("NCCL_ALGO", "TwoShot"), F32, 200, (TwoShot, Simple)),
        (("NCCL_PROTO", "Simple"), F32, 8, (OneShot, Simple)),
        (("ALLHANDS_DETERMINISTIC", "1"), F32, 200, (OneShot, LowLatency)),
        (("ALLHANDS_DETERMINISTIC", "0"), F32, 200, (Ring, Simple)),
        (("ALLHANDS_DETERMINISTIC", "0"), BF16, 200, (OneShot, LowLatency)),
    ] {
        let choice = planner(&cluster, &Profile::gpu(), &[setting])
            .choose(AllReduce, data_type, bytes)
            .unwrap();
        assert_eq!((choice.algorithm, choice.protocol), expected, "{setting:?}");
    }
}

#[test]
fn a_measured_level_replaces_the_default_for_peer_access() {
    let at = |level| {
        let cluster = tuned(&[]).with_tuning(Tuning { peer_access: level, ..Tuning::default() });
        [cluster.is_via_host(0, 1), cluster.is_via_host(0, 2)]
    };
    let levels = [None, Some(PathLevel::Phb), Some(PathLevel::Sys)];
    assert_eq!(levels.map(at), [[true, true], [false, true], [false, false]]);
}
