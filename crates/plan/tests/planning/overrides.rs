//! A call's own configuration narrows the choice, within what the settings allow.

use allhands_core::Collective::{AllReduce, AllToAll};
use allhands_core::DataType::{BF16, F32};
use allhands_core::settings::Selection;
use allhands_core::{CallLimits, CollectiveRequest};
use allhands_plan::{Cluster, Planner, Profile};

use crate::machines::{planner, two_shot_from};

fn four_gpus(settings: &[(&str, &str)]) -> Planner {
    let crossovers = two_shot_from(1 << 20);
    planner(
        &Cluster::single(4),
        &Profile { crossovers: Some(crossovers), ll_hop_up_to: 256 << 10, ..Profile::gpu() },
        settings,
    )
}

#[test]
fn limits_give_the_nearest_choice_and_no_override_where_that_is_the_usual_one() {
    let planner = four_gpus(&[]);
    let (small, medium, large) = (4 << 10, 128 << 10, 64 << 20);
    for (bytes, (fewest_blocks, most_blocks), algorithms, expected) in [
        (large, (None, Some(4)), None, Some("TwoShot or zero-copy on 4 blocks")),
        (large, (Some(2), Some(64)), None, None),
        (large, (None, None), Some("^Ring"), None),
        (large, (None, None), Some("TwoShot,Tree"), Some("TwoShot on 32 blocks")),
        (large, (None, Some(3)), Some("RING_LL"), Some("Ring on 3 blocks")),
        (large, (None, None), Some("Halving"), Some("Halving on 32 blocks")),
        (medium, (Some(64), None), None, Some("OneShot or zero-copy on 32 blocks")),
        (small, (None, None), Some("Ring"), Some("Ring by LL")),
        (medium, (None, Some(4)), Some("RING_LL"), Some("Ring by LL on 4 blocks")),
        (medium, (None, Some(3)), Some("RING_LL"), Some("Ring on 3 blocks")),
        (medium, (None, None), Some("RING_SIMPLE"), Some("Ring on 16 blocks")),
        (small, (Some(20), Some(8)), None, None),
        (small, (None, Some(7)), None, Some("OneShot")),
        (small, (None, None), Some("Simple"), Some("OneShot")),
        (small, (None, None), Some("Direct"), Some("OneShot or zero-copy")),
        (small, (None, None), Some("NVLS"), None),
    ] {
        let selection = algorithms.map(Selection::parse);
        let limits = CallLimits { fewest_blocks, most_blocks, selection, ..Default::default() };
        let request = CollectiveRequest::new(AllReduce, bytes / 4, F32);
        let overridden = planner.limit(&request, limits).unwrap();
        assert_eq!(overridden.map(|it| it.to_string()).as_deref(), expected, "{bytes} {limits:?}");
        let choice = planner.choose_for(&CollectiveRequest { overridden, ..request }).unwrap();
        assert!(overridden.is_none_or(|it| choice.blocks == u16::from(it.blocks)));
    }
}

#[test]
fn a_call_cannot_select_what_the_settings_or_its_kind_rule_out() {
    for (settings, collective, data_type, can_select) in [
        (&[][..], AllReduce, F32, true),
        (&[], AllReduce, BF16, false),
        (&[], AllToAll, F32, false),
        (&[("NCCL_ALGO", "TwoShot")], AllReduce, F32, false),
        (&[("ALLHANDS_DETERMINISTIC", "1")], AllReduce, F32, false),
    ] {
        let request = CollectiveRequest::new(collective, 1000, data_type);
        assert_eq!(four_gpus(settings).can_select(&request, Selection::parse("Ring")), can_select);
    }
}
