//! Which algorithm a call gets. It depends only on what all ranks share, so they cannot disagree.

use allhands_core::Collective::{AllGather, ReduceScatter};
use allhands_core::settings::Settings;
use allhands_core::{Collective, DataType, Error, Pattern, Result};

use crate::algorithms::{self, Variant};
use crate::layout::Layout;
use crate::model::{Case, Model};
use crate::policy::{self, Calls, Verdicts};
use crate::{Algorithm, Cluster, Crossovers, Exclusion, Plan, Prediction, Profile, Shape};

/// The model is asked at each power of two up to this one, and its last answer stands from there.
const LARGEST_POWER: u32 = 36;

/// How to run one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The algorithm that works on any buffers.
    pub staged: Algorithm,
    /// Whether to run [`Algorithm::Direct`] instead if every rank's buffers allow it.
    pub try_direct: bool,
}

/// An algorithm's chances for one call.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// What it should take, or why it is not considered.
    pub verdict: Result<Prediction, Exclusion>,
}

/// For one collective and kind of type.
#[derive(Clone, Debug)]
struct Rule {
    verdicts: Verdicts,
    /// Each with the largest block that it is for. Empty if nothing is allowed.
    choices: Vec<(usize, Choice)>,
}

/// The choices and plans of one communicator.
#[derive(Clone, Debug)]
pub struct Planner {
    pub(crate) layout: Layout,
    model: Model,
    /// Only on one machine.
    crossovers: Option<Crossovers>,
    /// The least size that is too large for two-shot's low-latency protocol.
    quick_two_shot_until: usize,
    one_order: bool,
    /// By collective.
    low_latency: Vec<bool>,
    /// By collective, then by whether the type is a narrow float.
    rules: Vec<[Rule; 2]>,
}

impl Planner {
    /// Lays out the rings and trees, and makes every choice.
    pub fn new(cluster: &Cluster, settings: &Settings, profile: &Profile) -> Self {
        let layout = Layout::new(cluster, profile);
        let low_latency =
            Collective::ALL.iter().map(|&it| policy::allows_low_latency(settings, it));
        let mut planner = Self {
            model: Model::new(&layout, profile),
            crossovers: profile.crossovers.filter(|_| layout.machines() == 1),
            quick_two_shot_until: profile.low_latency_two_shot_up_to + 1,
            layout,
            one_order: policy::wants_one_order(settings),
            low_latency: low_latency.collect(),
            rules: Vec::new(),
        };
        let rules = Collective::ALL.iter().map(|&collective| {
            [false, true].map(|is_narrow| {
                let verdicts =
                    Calls { layout: &planner.layout, settings, collective, is_narrow }.verdicts();
                Rule { choices: planner.tabulate(collective, &verdicts), verdicts }
            })
        });
        planner.rules = rules.collect();
        planner
    }

    /// The cluster that it plans for.
    pub fn cluster(&self) -> &Cluster {
        &self.layout.cluster
    }

    /// Fails if [`choose`](Self::choose) would, which does not depend on the size.
    #[inline(always)]
    pub fn admit(&self, collective: Collective, data_type: DataType) -> Result<()> {
        let is_served = !self.rule(collective, data_type).choices.is_empty();
        if is_served { Ok(()) } else { Err(nothing_allowed(collective)) }
    }

    /// The choice for a call with blocks of `bytes`.
    #[inline(always)]
    pub fn choose(
        &self,
        collective: Collective,
        data_type: DataType,
        bytes: usize,
    ) -> Result<Choice> {
        let mut choices = self.rule(collective, data_type).choices.iter();
        match choices.find(|(largest, _)| bytes <= *largest) {
            Some((_, choice)) => Ok(*choice),
            None => Err(nothing_allowed(collective)),
        }
    }

    /// Each choice, with the smallest block that it is for.
    pub fn ranges(
        &self,
        collective: Collective,
        data_type: DataType,
    ) -> impl Iterator<Item = (usize, Choice)> {
        let choices = &self.rule(collective, data_type).choices;
        let starts = choices.iter().map(|(largest, _)| largest.wrapping_add(1));
        [0].into_iter().chain(starts).zip(choices.iter().map(|(_, choice)| *choice))
    }

    /// Whether measured crossovers decide instead of predictions: on one machine without topology.
    pub fn follows_measurements(&self) -> bool {
        self.crossovers.is_some() && !self.cluster().wirings[0].has_topology()
    }

    /// Whether [`choose`](Self::choose) can lead to `algorithm`, for any type and size.
    pub fn may_run(&self, algorithm: Algorithm, collective: Collective) -> bool {
        let mut choices = self.rules[collective as usize].iter().flat_map(|rule| &rule.choices);
        choices.any(|(_, choice)| {
            choice.staged == algorithm || (choice.try_direct && algorithm == Algorithm::Direct)
        })
    }

    /// The number of different plans that should take equal shares of a call's rounds. Any one of
    /// them is right for any round, as long as all ranks use the same.
    pub fn channels(&self, algorithm: Algorithm, collective: Collective) -> usize {
        let Layout { channels, ref cluster, .. } = self.layout;
        let is_networked = self.layout.machines() > 1;
        match algorithm {
            Algorithm::Ring => channels,
            // Block by block, a tree wins only for its few hops, and each channel's plan is long.
            Algorithm::Tree if matches!(collective, AllGather | ReduceScatter) => 1,
            Algorithm::Tree if is_networked && !self.has_one_order(collective) => channels,
            Algorithm::Doubling if is_networked => channels.min(cluster.sizes().0),
            _ => 1,
        }
    }

    /// `rank`'s plan. `root` is 0 for a collective without one.
    ///
    /// # Panics
    /// If `algorithm` has no plan for the collective or no such channel.
    pub fn build(
        &self,
        algorithm: Algorithm,
        collective: Collective,
        root: usize,
        channel: usize,
        rank: usize,
    ) -> Plan {
        let shape = Shape { collective, root, ranks: self.cluster().ranks() };
        assert!(
            algorithm.suits(collective, shape.ranks, self.layout.machines())
                && channel < self.channels(algorithm, collective),
            "no {algorithm} on channel {channel} for {shape:?}"
        );
        let variant = Variant { channel, one_order: self.has_one_order(collective) };
        algorithms::build(&self.layout, algorithm, shape, variant, rank)
    }

    /// What every algorithm would take for blocks of `bytes`, or why it is not considered.
    pub fn candidates(
        &self,
        collective: Collective,
        data_type: DataType,
        bytes: usize,
    ) -> [Candidate; Algorithm::ALL.len()] {
        Algorithm::ALL.map(|algorithm| {
            let verdict = self.rule(collective, data_type).verdicts.of(algorithm);
            Candidate {
                algorithm,
                verdict: verdict.map(|()| self.predict(algorithm, collective, bytes)),
            }
        })
    }

    #[inline(always)]
    fn rule(&self, collective: Collective, data_type: DataType) -> &Rule {
        &self.rules[collective as usize][usize::from(data_type.is_narrow_float())]
    }

    fn has_one_order(&self, collective: Collective) -> bool {
        self.one_order && Pattern::of(collective).reduces()
    }

    fn predict(&self, algorithm: Algorithm, collective: Collective, bytes: usize) -> Prediction {
        let case = Case {
            collective,
            channels: self.channels(algorithm, collective),
            stages: algorithms::stages(&self.layout, algorithm, collective),
            one_order: self.has_one_order(collective),
            low_latency: self.low_latency[collective as usize],
        };
        self.model.predict(algorithm, case, bytes)
    }

    fn tabulate(&self, collective: Collective, verdicts: &Verdicts) -> Vec<(usize, Choice)> {
        use Algorithm::*;
        let is_open = |algorithm: &Algorithm| verdicts.of(*algorithm).is_ok();
        let measured = self.crossovers.filter(|_| self.follows_measurements());
        // A user who asks for Direct and nothing else gets it at every size.
        let direct_from =
            self.crossovers.filter(|_| !verdicts.are_stand_ins).map_or(0, |it| it.direct);
        let time = |algorithm, bytes| self.predict(algorithm, collective, bytes).total();

        let quick_until =
            self.quick_two_shot_until * usize::from(self.low_latency[collective as usize]);
        let choose = |bytes: usize| {
            let by_measurement = measured.and_then(|crossovers| {
                preference(collective, crossovers, bytes, quick_until).into_iter().find(is_open)
            });
            let staged = by_measurement.or_else(|| {
                let open = Algorithm::ALL.into_iter().filter(|it| *it != Direct && is_open(it));
                open.min_by(|&a, &b| time(a, bytes).total_cmp(&time(b, bytes)))
            })?;
            let try_direct = is_open(&Direct)
                && bytes >= direct_from
                && (by_measurement.is_some()
                    || staged.is_flat()
                    || time(Direct, bytes) <= time(staged, bytes));
            Some(Choice { staged, try_direct })
        };

        let mut starts = match measured {
            Some(crossovers) => vec![
                crossovers.two_shot,
                crossovers.low_latency_two_shot,
                quick_until,
                crossovers.chain,
            ],
            None => Vec::new(),
        };
        starts.extend((3..=LARGEST_POWER).map(|power| 1 << power).chain([0, direct_from]));
        starts.retain(|&start| start < usize::MAX);
        starts.sort_unstable();
        let mut choices: Vec<(usize, Choice)> = Vec::new();
        for (start, choice) in starts.into_iter().filter_map(|start| Some((start, choose(start)?)))
        {
            match choices.last_mut() {
                Some((_, earlier)) if *earlier == choice => continue,
                Some((largest, _)) => *largest = start - 1,
                None => {}
            }
            choices.push((usize::MAX, choice));
        }
        choices
    }
}

/// The order of merit that an executor has measured.
fn preference(
    collective: Collective,
    crossovers: Crossovers,
    bytes: usize,
    quick_until: usize,
) -> [Algorithm; 3] {
    use Algorithm::*;
    match collective {
        Collective::Broadcast if bytes >= crossovers.chain => [Ring, OneShot, TwoShot],
        Collective::AllReduce
            if (crossovers.low_latency_two_shot..quick_until).contains(&bytes) =>
        {
            [TwoShot, OneShot, Ring]
        }
        _ if bytes >= crossovers.two_shot => [TwoShot, OneShot, Ring],
        _ => [OneShot, TwoShot, Ring],
    }
}

#[cold]
fn nothing_allowed(collective: Collective) -> Error {
    Error::invalid_usage(format!(
        "NCCL_ALGO and NCCL_PROTO leave no way to run {collective}; \
         allow a protocol and one of OneShot, TwoShot, Ring and Tree"
    ))
}
