//! Settings narrow the choice of algorithm.

use allhands_core::Collective::{self, *};
use allhands_core::settings::{Settings, Source};
use allhands_core::{DataType, ErrorKind, Result};
use allhands_plan::Algorithm::{self, *};
use allhands_plan::{Crossovers, Policy};

/// The algorithms for a small and a large call, and whether the large one tries Direct.
fn choices(
    settings: &[(&str, &str)],
    collective: Collective,
    data_type: DataType,
) -> Result<(Algorithm, Algorithm, bool)> {
    let mut source = Source::default();
    settings.iter().for_each(|(name, text)| source.offer_default(name, text).unwrap());
    let crossovers = Crossovers { two_shot: 100, chain: 100, direct: 100 };
    let policy = Policy::new(&Settings::read(&source).unwrap(), crossovers, 4);
    let (small, large) =
        (policy.choose(collective, data_type, 99)?, policy.choose(collective, data_type, 100)?);
    Ok((small.staged, large.staged, large.try_direct))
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
