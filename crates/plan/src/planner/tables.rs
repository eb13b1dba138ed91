//! Fills a communicator's tables of choices: by a tuning file's rules, by the executor's crossovers, or by
//! the model's predictions.

use std::ops::Range;

use allhands_core::settings::Protocol;
use allhands_core::{Collective, Pattern};

use super::Planner;
use crate::policy::Verdicts;
use crate::tuning::Rules;
use crate::{Algorithm, Choice, Crossovers, Rule};

/// The model is asked at each power of two up to this one, and its last answer stands from there.
const LARGEST_POWER: u32 = 36;

impl Planner {
    /// The choices for all sizes, each with the largest chunk that it is for.
    pub(super) fn tabulate(
        &self,
        collective: Collective,
        verdicts: &Verdicts,
        rules: &Rules,
    ) -> Vec<(usize, Choice)> {
        let mut table: Vec<(usize, Choice)> = Vec::new();
        let mut add = |from: usize, choice: Choice| {
            match table.last_mut() {
                Some((_, earlier)) if *earlier == choice => return,
                Some((largest, _)) => *largest = from - 1,
                None => {}
            }
            table.push((usize::MAX, choice));
        };
        let starts = self.range_starts(collective, verdicts, rules);
        let ends = starts.iter().skip(1).copied().chain([usize::MAX]);
        for (&start, end) in starts.iter().zip(ends) {
            let rule = rules.at(start);
            let by_rule = rule.map(|rule| self.follow(rule, verdicts));
            let Some(simple) = by_rule.or_else(|| self.choose_simple(collective, verdicts, start))
            else {
                continue;
            };
            // An LL kernel takes chunks from 1 byte up to its limit, which may lie within the range.
            let ll_up_to = match rule.map(|rule| rule.protocol) {
                Some(Protocol::Simple) => 0,
                Some(_) => self.ll_up_to(simple.algorithm, collective),
                None => self.usual_ll_up_to(simple.algorithm, collective),
            };
            let ll_sizes = 1..ll_up_to + 1;
            let ll = simple.by_ll();
            for from in [start, ll_sizes.start, ll_sizes.end] {
                if from == start || (start < from && from < end) {
                    add(from, if ll_sizes.contains(&from) { ll } else { simple });
                }
            }
        }
        table
    }

    /// The chunk sizes at which the algorithms are compared, in rising order. The winner at each
    /// keeps the range up to the next.
    fn range_starts(
        &self,
        collective: Collective,
        verdicts: &Verdicts,
        rules: &Rules,
    ) -> Vec<usize> {
        let mut starts = Vec::from_iter((3..=LARGEST_POWER).map(|power| 1 << power));
        starts.extend([0, self.zero_copy_from(verdicts)]);
        starts.extend(rules.starts());
        // A plan that wins by LL need not go on winning without it.
        let with_ll = verdicts.staged().filter(|&it| self.has_ll_plan(it, collective));
        starts.extend(with_ll.map(|it| self.usual_ll_up_to(it, collective) + 1));
        if let Some(crossovers) = self.measurements() {
            let ll_two_shot = self.ll_two_shot_sizes(collective, crossovers);
            starts.extend([
                crossovers.two_shot,
                crossovers.chain,
                crossovers.rooted_direct,
                ll_two_shot.start,
                ll_two_shot.end,
            ]);
        }
        starts.retain(|&start| start < usize::MAX);
        starts.sort_unstable();
        starts.dedup();
        starts
    }

    /// The best choice for chunks of `bytes` in the Simple protocol, with the longest tile.
    fn choose_simple(
        &self,
        collective: Collective,
        verdicts: &Verdicts,
        bytes: usize,
    ) -> Option<Choice> {
        let time = |algorithm| {
            self.predict(algorithm, collective, bytes).total() * verdicts.handicap(algorithm)
        };
        let by_time = |a: &Algorithm, b: &Algorithm| time(*a).total_cmp(&time(*b));
        let measured = self.measurements().and_then(|crossovers| {
            let ll_two_shot = self.ll_two_shot_sizes(collective, crossovers);
            let ranking = preference(collective, crossovers, bytes, ll_two_shot);
            ranking.into_iter().find(|&it| verdicts.of(it).is_ok())
        });
        let algorithm = measured.or_else(|| verdicts.staged().min_by(by_time))?;
        let is_asked_for = verdicts.are_stand_ins || verdicts.names_direct;
        // Zero-copy saves a flat algorithm a copy on the same links, so it needs no prediction there.
        let zero_copy = verdicts.zero_copy().min_by(by_time).filter(|&zero_copy| {
            self.profile.has_zero_copy
                && (verdicts.are_stand_ins || !self.would_read_over_pcie(collective))
                && bytes >= self.zero_copy_from(verdicts)
                && (is_asked_for || !self.wins_staged(algorithm, collective, bytes))
                && (measured.is_some() || algorithm.is_flat() || time(zero_copy) <= time(algorithm))
        });
        Some(self.simple(algorithm, zero_copy, collective))
    }

    /// The choice in the Simple protocol that `rule` asks for.
    fn follow(&self, rule: Rule, verdicts: &Verdicts) -> Choice {
        let may_try = rule.tries_zero_copy && self.profile.has_zero_copy;
        let zero_copy = verdicts.zero_copy().next().filter(|_| may_try);
        let choice = self.simple(rule.algorithm, zero_copy, rule.collective);
        let blocks = rule.most_blocks.map_or(choice.blocks, |most| most.min(choice.blocks));
        Choice { blocks, ..choice }
    }

    /// A user who asks for a zero-copy algorithm and nothing else gets it wherever LL does not run.
    fn zero_copy_from(&self, verdicts: &Verdicts) -> usize {
        let applies = self.is_one_machine() && !verdicts.are_stand_ins;
        self.profile.crossovers.filter(|_| applies).map_or(0, |it| it.direct)
    }

    /// Whether `algorithm` was measured to beat zero-copy with chunks of `bytes`.
    fn wins_staged(&self, algorithm: Algorithm, collective: Collective, bytes: usize) -> bool {
        algorithm == Algorithm::OneShot
            && Pattern::of(collective).is_rooted()
            && self.measurements().is_some_and(|crossovers| bytes < crossovers.rooted_direct)
    }

    /// The chunk sizes at which two-shot wins an all-reduce only because it has LL.
    fn ll_two_shot_sizes(&self, collective: Collective, crossovers: Crossovers) -> Range<usize> {
        let allows_ll = self.allows_ll[collective as usize];
        crossovers.ll_two_shot..if allows_ll { self.profile.ll_two_shot_up_to + 1 } else { 0 }
    }
}

/// The order of merit that an executor has measured.
fn preference(
    collective: Collective,
    crossovers: Crossovers,
    bytes: usize,
    ll_two_shot: Range<usize>,
) -> [Algorithm; 3] {
    use Algorithm::*;
    match collective {
        Collective::Broadcast if bytes >= crossovers.chain => [Ring, OneShot, TwoShot],
        Collective::AllReduce if ll_two_shot.contains(&bytes) => [TwoShot, OneShot, Ring],
        _ if bytes >= crossovers.two_shot => [TwoShot, OneShot, Ring],
        _ => [OneShot, TwoShot, Ring],
    }
}
