//! One symbolic run of all ranks, over links that hold [`LINK_DEPTH`] messages.

use std::collections::{HashMap, HashSet, VecDeque};

use super::memory::{Access, Clock, ENTRY, Memory, Stage, Tile, Value};
use super::{Flaw, Placement};
use crate::{Action, LANES, LINK_DEPTH, Move, Place, Plan, Shape};

/// Sender, receiver and lane.
type LinkId = (usize, usize, usize);

struct Message {
    tile: Tile,
    value: Value,
    clock: Clock,
}

enum Event<'a> {
    Barrier,
    Step(Vec<(&'a Move, Tile)>),
}

struct Run {
    memory: Memory,
    links: HashMap<LinkId, VecDeque<Message>>,
    clocks: Vec<Clock>,
}

pub(super) fn run(
    plans: &[Plan],
    shape: Shape,
    placement: Placement,
    rounds: usize,
) -> Result<(), Flaw> {
    let slices = plans[0].slices;
    let tiles = (0..slices).flat_map(|slice| (0..rounds).map(move |round| Tile { slice, round }));
    let tiles: Vec<_> = tiles.collect();
    let memory = Memory::new(shape, placement, &tiles);
    for (rank, plan) in plans.iter().enumerate() {
        validate(plan, rank, shape.ranks, slices, &memory)
            .map_err(|what| Flaw::Malformed(rank, what))?;
    }
    let entered =
        |rank| (0..shape.ranks).map(|other| if other == rank { ENTRY } else { 0 }).collect();
    let mut run =
        Run { memory, links: HashMap::new(), clocks: (0..shape.ranks).map(entered).collect() };

    run.finish(plans.iter().map(|plan| unroll(plan, rounds)).collect())?;
    if let Some((&(_, receiver, _), _)) = run.links.iter().find(|(_, queue)| !queue.is_empty()) {
        return Err(Flaw::Misrouted(receiver));
    }
    run.memory.check_release(&run.clocks)?;
    tiles.into_iter().try_for_each(|tile| run.memory.check_results(tile))
}

fn validate(
    plan: &Plan,
    rank: usize,
    ranks: usize,
    slices: usize,
    memory: &Memory,
) -> Result<(), String> {
    for step in &plan.steps {
        let mut links = HashSet::new();
        for each in &step.moves {
            let sources_fit = each.sources.len() == 1
                || (each.action != Action::Copy && !each.sources.is_empty());
            if plan.slices != slices || each.slice >= slices || !sources_fit {
                return Err(format!("cannot run {each:?}"));
            }
            let sources = each.sources.iter().map(|place| (*place, false));
            for (place, writes) in sources.chain(each.targets.iter().map(|place| (*place, true))) {
                let usable = match place {
                    // Twice in a step, a link's slot would be shared by two moves.
                    Place::Link { peer, lane } => {
                        peer != rank
                            && peer < ranks
                            && lane < LANES
                            && links.insert((place, writes))
                    }
                    Place::Input { .. } => !writes && memory.holds(place),
                    Place::Output { .. } => memory.holds(place),
                };
                if !usable {
                    return Err(format!("may not use {place:?}"));
                }
            }
        }
    }
    Ok(())
}

fn unroll(plan: &Plan, rounds: usize) -> VecDeque<Event<'_>> {
    let steps = (0..rounds + plan.most_lag()).flat_map(|iteration| {
        plan.steps.iter().map(move |step| {
            let active = step.moves.iter().filter_map(|each| {
                Some((each, Tile { slice: each.slice, round: each.round(iteration, rounds)? }))
            });
            Event::Step(active.collect())
        })
    });
    let barrier = |present: bool| present.then_some(Event::Barrier);
    barrier(plan.entry_barrier).into_iter().chain(steps).chain(barrier(plan.exit_barrier)).collect()
}

fn join(clock: &mut Clock, other: &Clock) {
    clock.iter_mut().zip(other).for_each(|(own, other)| *own = (*own).max(*other));
}

impl Run {
    fn finish(&mut self, mut programs: Vec<VecDeque<Event<'_>>>) -> Result<(), Flaw> {
        loop {
            let mut advanced = false;
            for (rank, program) in programs.iter_mut().enumerate() {
                while let Some(Event::Step(moves)) = program.front()
                    && self.is_ready(rank, moves)
                {
                    self.step(rank, moves)?;
                    program.pop_front();
                    advanced = true;
                }
            }
            if programs.iter().all(|program| matches!(program.front(), Some(Event::Barrier))) {
                let mut all = self.clocks[0].clone();
                self.clocks.iter().for_each(|clock| join(&mut all, clock));
                self.clocks.fill(all);
                programs.iter_mut().for_each(|program| drop(program.pop_front()));
            } else if !advanced {
                let stuck: Vec<_> =
                    (0..programs.len()).filter(|&rank| !programs[rank].is_empty()).collect();
                return if stuck.is_empty() { Ok(()) } else { Err(Flaw::Deadlock(stuck)) };
            }
        }
    }

    fn is_ready(&self, rank: usize, moves: &[(&Move, Tile)]) -> bool {
        let queued = |link: LinkId| self.links.get(&link).map_or(0, VecDeque::len);
        let has_message = |place: &Place| match *place {
            Place::Link { peer, lane } => queued((peer, rank, lane)) > 0,
            _ => true,
        };
        let has_room = |place: &Place| match *place {
            Place::Link { peer, lane } => queued((rank, peer, lane)) < LINK_DEPTH,
            _ => true,
        };
        moves.iter().all(|(each, _)| {
            each.sources.iter().all(has_message) && each.targets.iter().all(has_room)
        })
    }

    /// Only messages order accesses here. Waiting for room does not, as real links may be deeper.
    fn step(&mut self, rank: usize, moves: &[(&Move, Tile)]) -> Result<(), Flaw> {
        self.clocks[rank][rank] += 1;
        for place in moves.iter().flat_map(|(each, _)| &each.sources) {
            if let Place::Link { peer, lane } = *place {
                join(&mut self.clocks[rank], &self.links[&(peer, rank, lane)][0].clock);
            }
        }
        for (index, &(each, tile)) in moves.iter().enumerate() {
            let by = Access { rank, time: self.clocks[rank][rank], index };
            let value = self.evaluate(each, tile, by)?;
            for &place in &each.targets {
                let (value, clock) = (value.clone(), &self.clocks[rank]);
                match place {
                    Place::Link { peer, lane } => {
                        let message = Message { tile, value, clock: clock.clone() };
                        self.links.entry((rank, peer, lane)).or_default().push_back(message);
                    }
                    _ => self.memory.write(place, tile, value, by, clock)?,
                }
            }
        }
        Ok(())
    }

    fn evaluate(&mut self, each: &Move, tile: Tile, by: Access) -> Result<Value, Flaw> {
        let misrouted = Flaw::Misrouted(by.rank);
        let mut terms = Vec::new();
        for (position, &place) in each.sources.iter().enumerate() {
            let (origin, value) = match place {
                Place::Link { peer, lane } => {
                    let message =
                        self.links.get_mut(&(peer, by.rank, lane)).and_then(VecDeque::pop_front);
                    (
                        peer,
                        message
                            .filter(|message| message.tile == tile)
                            .ok_or(misrouted.clone())?
                            .value,
                    )
                }
                Place::Input { rank, .. } | Place::Output { rank, .. } => {
                    (rank, self.memory.read(place, tile, by, &self.clocks[by.rank])?)
                }
            };
            let fits = match each.action {
                Action::Copy => return Ok(value),
                Action::Reduce { continues: true, .. } if position == 0 => {
                    value.stage == Stage::Partial
                }
                // Executors scale a raw source by the factor of the rank that it came from.
                Action::Reduce { .. } => value.stage == Stage::Raw && value.terms[0].0 == origin,
            };
            if !fits {
                return Err(misrouted);
            }
            terms.extend(value.terms);
        }
        let finishes = matches!(each.action, Action::Reduce { finishes: true, .. });
        Ok(Value { terms, stage: if finishes { Stage::Finished } else { Stage::Partial } })
    }
}
