//! Which algorithms a call may get, before their speed is considered.

use std::fmt;

use allhands_core::settings::{AlgorithmName, Protocol, Settings};
use allhands_core::{Collective, Pattern};

use crate::Algorithm::{self, *};
use crate::arrangement::Arrangement;

/// The most ranks on other machines that a flat algorithm connects to unless it is named.
const FEW_PEERS: usize = 7;
/// The same for the root of a gather or a scatter. Its links stay, and each has buffers for a collective.
const FEW_PEERS_OF_A_ROOT: usize = 31;

/// A narrow float is rounded once unless that takes longer, by more than this factor, than rounding at
/// every hop as NCCL does.
pub const WORTH_OF_ROUNDING_ONCE: f64 = 1.1;

/// The tests for families of algorithms that reduce every element in one and the same order, best
/// family first.
const FAMILIES: [fn(Algorithm) -> bool; 3] =
    [Algorithm::is_flat, |it| matches!(it, Doubling | Halving), |it| it == Tree];

/// Why an algorithm is not considered for a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclusion {
    /// It has no plan for this collective on these machines.
    NoPlan,
    /// It would need a network link to every other rank.
    TooManyPeers,
    /// On one machine it runs only when it is forced.
    Unforced,
    /// It would round a narrow float more than once on one machine.
    Rounding,
    /// Its results would depend on the size of the call or the position of an element.
    Order,
    /// `NCCL_ALGO` or `NCCL_PROTO` leaves it out.
    Settings,
}

impl fmt::Display for Exclusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NoPlan => "has no plan for this collective on these machines",
            Self::TooManyPeers => "would connect every rank to every other",
            Self::Unforced => "runs on one machine only if NCCL_ALGO forces it",
            Self::Rounding => "would round this type more than once",
            Self::Order => "would make results depend on size or position",
            Self::Settings => "is left out by NCCL_ALGO or NCCL_PROTO",
        })
    }
}

/// What may run for one collective and kind of type.
#[derive(Clone, Debug)]
pub(crate) struct Verdicts {
    by_algorithm: [Result<(), Exclusion>; Algorithm::ALL.len()],
    /// Whether others are allowed only because none of those asked for can run every call.
    pub(crate) are_stand_ins: bool,
    /// Whether `NCCL_ALGO` names Direct.
    pub(crate) names_direct: bool,
    /// Whether these are reductions of a narrow float on one machine, which flat algorithms round once.
    prefers_flat: bool,
}

impl Verdicts {
    pub(crate) fn of(&self, algorithm: Algorithm) -> Result<(), Exclusion> {
        self.by_algorithm[algorithm as usize]
    }

    pub(crate) fn allow(&mut self, algorithm: Algorithm) {
        self.by_algorithm[algorithm as usize] = Ok(());
    }

    /// What to multiply `algorithm`'s time by when algorithms are compared.
    pub(crate) fn handicap(&self, algorithm: Algorithm) -> f64 {
        if self.prefers_flat && !algorithm.is_flat() { WORTH_OF_ROUNDING_ONCE } else { 1.0 }
    }

    /// The algorithms that may run on any buffers.
    pub(crate) fn staged(&self) -> impl Iterator<Item = Algorithm> {
        Algorithm::ALL.into_iter().filter(|&it| !it.is_zero_copy() && self.of(it).is_ok())
    }

    /// The algorithms that may run on buffers that all ranks can reach.
    pub(crate) fn zero_copy(&self) -> impl Iterator<Item = Algorithm> {
        Algorithm::ALL.into_iter().filter(|&it| it.is_zero_copy() && self.of(it).is_ok())
    }
}

/// Whether results must depend on neither size nor position. Programs that need this of NCCL
/// single out its tree for all-reduce.
pub(crate) fn wants_one_order(settings: &Settings) -> bool {
    let [all_reduce, all_gather] =
        [Collective::AllReduce, Collective::AllGather].map(|it| settings.algorithms.allowed(it));
    settings.deterministic
        || (all_reduce.names(AlgorithmName::Tree)
            && !all_reduce.contains(AlgorithmName::Ring)
            && all_gather.contains(AlgorithmName::Ring))
}

/// Whether `NCCL_PROTO` allows LL. We have no LL128, so LL stands in for it.
pub(crate) fn allows_ll(settings: &Settings, collective: Collective) -> bool {
    let protocols = settings.protocols.allowed(collective);
    protocols.contains(Protocol::LowLatency) || protocols.contains(Protocol::LowLatency128)
}

/// Whether `NCCL_PROTO` allows Simple. A call that is too large for LL gets it regardless.
pub(crate) fn allows_simple(settings: &Settings, collective: Collective) -> bool {
    settings.protocols.allowed(collective).contains(Protocol::Simple)
}

/// Whether `Tree` is the only name that the user gave, for all collectives.
fn forces_tree(settings: &Settings) -> bool {
    Collective::ALL.iter().all(|&collective| {
        let names = settings.algorithms.allowed(collective);
        Algorithm::ALL.iter().all(|&it| names.contains(it.name()) == (it == Tree))
    })
}

/// The calls of one collective on one kind of type.
#[derive(Clone, Copy)]
pub(crate) struct CallClass<'a> {
    pub(crate) arrangement: &'a Arrangement,
    pub(crate) settings: &'a Settings,
    pub(crate) collective: Collective,
    pub(crate) is_narrow: bool,
    /// Whether a measurement picks the algorithm, which may then be one that the model would not.
    pub(crate) is_measured: bool,
}

impl CallClass<'_> {
    pub(crate) fn verdicts(&self) -> Verdicts {
        let has_protocol = allows_ll(self.settings, self.collective)
            || allows_simple(self.settings, self.collective);
        let judge = |are_stand_ins: bool| {
            let by_algorithm = Algorithm::ALL.map(|it| {
                let stands_in = are_stand_ins && (it == OneShot || self.arrangement.machines() > 1);
                let is_allowed = has_protocol && (self.is_allowed(it) || stands_in);
                self.fitness(it).and(is_allowed.then_some(()).ok_or(Exclusion::Settings))
            });
            Verdicts {
                by_algorithm,
                are_stand_ins,
                names_direct: self.is_named(Direct),
                prefers_flat: self.could_round_once(),
            }
        };
        let mut verdicts = judge(false);
        // Zero-copy needs a staged plan to fall back on, and a name need not serve every collective.
        if verdicts.staged().next().is_none()
            && (verdicts.zero_copy().next().is_some()
                || Algorithm::ALL.iter().any(|&it| self.is_named(it))
                || self.leaves_in_missing_algorithms())
        {
            verdicts = judge(true);
        }
        let family = FAMILIES.into_iter().find(|&includes| verdicts.staged().any(includes));
        if let Some(includes) = family.filter(|_| self.needs_one_order()) {
            for stranger in Algorithm::ALL.into_iter().filter(|&it| !includes(it)) {
                let verdict = &mut verdicts.by_algorithm[stranger as usize];
                *verdict = verdict.and(Err(Exclusion::Order));
            }
        }
        verdicts
    }

    fn reduces(&self) -> bool {
        Pattern::of(self.collective).reduces()
    }

    fn could_round_once(&self) -> bool {
        self.is_narrow && self.reduces() && self.arrangement.machines() == 1
    }

    fn needs_one_order(&self) -> bool {
        self.reduces() && wants_one_order(self.settings)
    }

    fn is_named(&self, algorithm: Algorithm) -> bool {
        self.settings.algorithms.allowed(self.collective).names(algorithm.name())
    }

    /// Whether a list such as `^Ring,Tree` leaves NCCL an algorithm that we lack.
    fn leaves_in_missing_algorithms(&self) -> bool {
        let allowed = self.settings.algorithms.allowed(self.collective);
        AlgorithmName::MISSING.iter().any(|&name| allowed.contains(name) && !allowed.names(name))
    }

    fn suits(&self, algorithm: Algorithm) -> bool {
        self.arrangement.suits(algorithm, self.collective)
    }

    /// Whether `algorithm` could run them if the settings allowed it.
    fn fitness(&self, algorithm: Algorithm) -> Result<(), Exclusion> {
        let (ranks, is_local) =
            (self.arrangement.cluster.ranks(), self.arrangement.machines() == 1);
        let has_topology = self.arrangement.cluster.wirings[0].has_topology();
        let must_be_forced = is_local && (!self.is_measured || self.could_round_once());
        let has_more_peers_than =
            |few| ranks - self.arrangement.cluster.sizes().0 > few && !self.is_named(algorithm);
        // Two-shot has a move that reads from all ranks and writes to all.
        let has_many_peers =
            2 * ranks > self.arrangement.most_operands || has_more_peers_than(FEW_PEERS);
        Err(match algorithm {
            _ if !self.suits(algorithm) => Exclusion::NoPlan,
            OneShot | TwoShot if !is_local && has_many_peers && self.suits(Ring) => {
                Exclusion::TooManyPeers
            }
            OneShot if self.suits(Tree) && has_more_peers_than(FEW_PEERS_OF_A_ROOT) => {
                Exclusion::TooManyPeers
            }
            // A ring can gain only where some links are slower than others.
            Ring if self.could_round_once() && !has_topology => Exclusion::Rounding,
            Tree if self.could_round_once() => Exclusion::Rounding,
            Tree if must_be_forced && !forces_tree(self.settings) => Exclusion::Unforced,
            Doubling | Halving | Hierarchical if must_be_forced && !self.is_named(algorithm) => {
                Exclusion::Unforced
            }
            Ring | Hierarchical if self.needs_one_order() => Exclusion::Order,
            _ => return Ok(()),
        })
    }

    fn is_allowed(&self, algorithm: Algorithm) -> bool {
        // The flat algorithms are trees of depth one, and a butterfly is a tree for each rank.
        let is_a_tree = algorithm.is_flat()
            || (self.needs_one_order() && matches!(algorithm, Doubling | Halving));
        let is_tree_meant = forces_tree(self.settings) && self.fitness(Tree).is_ok();
        let does_ring_yield = self.suits(Ring) && self.fitness(Ring).is_err();
        self.settings.algorithms.allowed(self.collective).contains(algorithm.name())
            || (self.is_named(Tree) && !is_tree_meant && is_a_tree)
            || (self.is_named(Ring)
                && does_ring_yield
                && (algorithm.is_flat() || self.arrangement.machines() > 1))
            // NCCL_ALGO does not reach the collectives that NCCL runs as sends.
            || (matches!(algorithm, OneShot | Tree) && !self.suits(Ring))
    }
}
