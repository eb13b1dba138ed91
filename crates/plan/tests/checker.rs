//! The checker accepts every algorithm and rejects broken plans.

use allhands_core::{Collective, Pattern};
use allhands_plan::Placement::{InPlace, OutOfPlace};
use allhands_plan::{Action, Algorithm, Flaw, Move, Place, Plan, Shape, build, check};

const ALL_REDUCE: Shape = Shape { collective: Collective::AllReduce, root: 0, ranks: 3 };

fn plans(algorithm: Algorithm, shape: Shape) -> Vec<Plan> {
    (0..shape.ranks).map(|rank| build(algorithm, shape, rank)).collect()
}

fn flaw(algorithm: Algorithm, damage: impl FnOnce(&mut Vec<Plan>)) -> Flaw {
    let mut plans = plans(algorithm, ALL_REDUCE);
    damage(&mut plans);
    check(&plans, ALL_REDUCE, OutOfPlace).unwrap_err()
}

fn reduction(plan: &mut Plan) -> &mut Move {
    let mut moves = plan.steps.iter_mut().flat_map(|step| &mut step.moves);
    moves.find(|each| each.action != Action::Copy).unwrap()
}

#[test]
fn every_algorithm_is_right() {
    for ranks in (1..=9).chain([16]) {
        for &collective in Collective::ALL {
            let roots = if Pattern::of(collective).is_rooted() { ranks } else { 1 };
            for algorithm in
                Algorithm::ALL.into_iter().filter(|each| each.serves(collective, ranks))
            {
                for shape in (0..roots).map(|root| Shape { collective, root, ranks }) {
                    let plans = plans(algorithm, shape);
                    assert_eq!(check(&plans, shape, OutOfPlace), Ok(()), "{algorithm:?} {shape:?}");
                    // Which is why `Request::allows_direct_access` rules this one out.
                    let races =
                        (algorithm, collective) == (Algorithm::Direct, Collective::AllToAll);
                    assert_eq!(
                        check(&plans, shape, InPlace).is_err(),
                        races,
                        "{algorithm:?} {shape:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_missing_or_doubled_input_is_rejected() {
    let missing = flaw(Algorithm::Direct, |plans| reduction(&mut plans[1]).sources.truncate(2));
    assert!(matches!(missing, Flaw::WrongResult(_)), "{missing}");
    let doubled = flaw(Algorithm::OneShot, |plans| {
        reduction(&mut plans[1]).sources.push(Place::Input { rank: 1, block: 0 });
    });
    assert_eq!(doubled, Flaw::WrongResult(Place::Output { rank: 1, block: 0 }));
}

#[test]
fn ranks_that_add_in_different_orders_are_rejected() {
    let flaw = flaw(Algorithm::OneShot, |plans| reduction(&mut plans[2]).sources.reverse());
    assert_eq!(flaw, Flaw::Divergent(Place::Output { rank: 2, block: 0 }));
}

#[test]
fn receiving_before_sending_deadlocks() {
    let flaw =
        flaw(Algorithm::Ring, |plans| plans.iter_mut().for_each(|plan| plan.steps.swap(0, 1)));
    assert_eq!(flaw, Flaw::Deadlock(vec![0, 1, 2]));
}

#[test]
fn a_pipeline_deeper_than_its_links_deadlocks() {
    let flaw =
        flaw(Algorithm::OneShot, |plans| plans.iter_mut().for_each(|plan| reduction(plan).lag = 2));
    assert_eq!(flaw, Flaw::Deadlock(vec![0, 1, 2]));
}

#[test]
fn a_missing_barrier_is_a_race() {
    let early = flaw(Algorithm::Direct, |plans| {
        plans.iter_mut().for_each(|plan| plan.entry_barrier = false)
    });
    let late = flaw(Algorithm::Direct, |plans| {
        plans.iter_mut().for_each(|plan| plan.exit_barrier = false)
    });
    assert!(matches!((&early, &late), (Flaw::Race(_), Flaw::Race(_))), "{early}; {late}");
}

#[test]
fn two_moves_of_a_step_may_not_write_one_tile() {
    let flaw = flaw(Algorithm::Direct, |plans| {
        let twin = reduction(&mut plans[0]).clone();
        plans[0].steps[0].moves.push(twin);
    });
    assert!(matches!(flaw, Flaw::Race(_)), "{flaw}");
}

#[test]
fn a_message_taken_for_another_slice_is_rejected() {
    assert_eq!(
        flaw(Algorithm::TwoShot, |plans| reduction(&mut plans[1]).slice = 2),
        Flaw::Misrouted(1)
    );
}

#[test]
fn scaling_a_partial_sum_again_is_rejected() {
    let flaw = flaw(Algorithm::Ring, |plans| {
        plans[0].steps[2].moves[0].action = Action::Reduce { continues: false, finishes: true };
    });
    assert_eq!(flaw, Flaw::Misrouted(0));
}

#[test]
fn a_link_used_twice_in_a_step_is_rejected() {
    let flaw = flaw(Algorithm::OneShot, |plans| {
        reduction(&mut plans[0]).targets.push(Place::Link { peer: 1, lane: 0 });
    });
    assert!(matches!(flaw, Flaw::Malformed(0, _)), "{flaw}");
}

#[test]
fn no_move_can_be_left_out_unnoticed() {
    for algorithm in Algorithm::ALL {
        let whole = plans(algorithm, ALL_REDUCE);
        for (step, moves) in whole[1].steps.iter().map(|step| step.moves.len()).enumerate() {
            for index in 0..moves {
                let mut plans = whole.clone();
                plans[1].steps[step].moves.remove(index);
                assert!(
                    check(&plans, ALL_REDUCE, OutOfPlace).is_err(),
                    "{algorithm:?} {step} {index}"
                );
            }
        }
    }
}
