//! Which algorithm a call gets. It depends only on what all ranks share, so they cannot disagree.

use allhands_core::settings::{AlgorithmName, Protocol, Settings};
use allhands_core::{Collective, DataType, Error, Pattern, Result};

use crate::Algorithm;

/// The block sizes, in bytes, from which an executor's algorithms beat one-shot.
#[derive(Clone, Copy, Debug)]
pub struct Crossovers {
    /// For all-reduce and reduce.
    pub two_shot: usize,
    /// For broadcast.
    pub chain: usize,
    /// For any collective whose buffers all ranks can reach.
    pub direct: usize,
}

/// How to run one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The algorithm that works on any buffers.
    pub staged: Algorithm,
    /// Whether to run [`Algorithm::Direct`] instead if every rank's buffers allow it.
    pub try_direct: bool,
}

#[derive(Clone, Copy, Debug)]
struct Rule {
    small: Algorithm,
    large: Algorithm,
    large_from: usize,
    direct_from: usize,
}

/// The choices of one communicator.
#[derive(Clone, Debug)]
pub struct Policy {
    /// By collective, then by whether the type is a narrow float. `None` if nothing is allowed.
    rules: Vec<[Option<Rule>; 2]>,
}

impl Policy {
    /// The policy for `ranks` ranks.
    pub fn new(settings: &Settings, crossovers: Crossovers, ranks: usize) -> Self {
        let rules = Collective::ALL.iter().map(|&collective| {
            [settings.deterministic, true]
                .map(|in_rank_order| rule(settings, crossovers, collective, ranks, in_rank_order))
        });
        Self { rules: rules.collect() }
    }

    /// The choice for a call with blocks of `bytes`.
    #[inline]
    pub fn choose(
        &self,
        collective: Collective,
        data_type: DataType,
        bytes: usize,
    ) -> Result<Choice> {
        let Some(rule) = &self.rules[collective as usize][usize::from(data_type.is_narrow_float())]
        else {
            return Err(nothing_allowed(collective));
        };
        let staged = if bytes < rule.large_from { rule.small } else { rule.large };
        Ok(Choice { staged, try_direct: bytes >= rule.direct_from })
    }
}

#[cold]
fn nothing_allowed(collective: Collective) -> Error {
    Error::invalid_usage(format!(
        "NCCL_ALGO and NCCL_PROTO leave no way to run {collective}; \
         allow a protocol and one of OneShot, TwoShot, Ring and Tree"
    ))
}

/// With `in_rank_order`, a reduction must add in rank order and round once, as a ring cannot.
fn rule(
    settings: &Settings,
    crossovers: Crossovers,
    collective: Collective,
    ranks: usize,
    in_rank_order: bool,
) -> Option<Rule> {
    use Algorithm::*;
    let names = settings.algorithms.allowed(collective);
    let protocols = settings.protocols.allowed(collective);
    let ring_serves = Ring.serves(collective, ranks);
    let ring_is_unfit = in_rank_order && Pattern::of(collective).reduces();
    let allowed = |algorithm: Algorithm| {
        let name = match algorithm {
            OneShot => AlgorithmName::OneShot,
            TwoShot => AlgorithmName::TwoShot,
            Direct => AlgorithmName::Direct,
            Ring => return ring_serves && !ring_is_unfit && names.contains(AlgorithmName::Ring),
        };
        // The flat algorithms are trees of depth one. They also stand in for a ring that is
        // unfit, and NCCL_ALGO does not reach the collectives that NCCL runs as sends.
        let stands_in = names.names(AlgorithmName::Tree)
            || (names.names(AlgorithmName::Ring) && ring_is_unfit)
            || (!ring_serves && algorithm == OneShot);
        algorithm.serves(collective, ranks) && (names.contains(name) || stands_in)
    };
    // Direct needs something to fall back on, and TwoShot does not serve every collective.
    let fallback = (allowed(Direct) || names.names(AlgorithmName::TwoShot)).then_some(OneShot);
    let first = |order: [Algorithm; 3]| order.into_iter().find(|&each| allowed(each)).or(fallback);

    let (large, large_from) = match collective {
        Collective::Broadcast => (first([Ring, OneShot, TwoShot])?, crossovers.chain),
        _ => (first([TwoShot, OneShot, Ring])?, crossovers.two_shot),
    };
    let any_protocol = [Protocol::LowLatency, Protocol::LowLatency128, Protocol::Simple];
    any_protocol.into_iter().any(|protocol| protocols.contains(protocol)).then_some(Rule {
        small: first([OneShot, TwoShot, Ring])?,
        large,
        large_from,
        direct_from: match allowed(Direct) {
            false => usize::MAX,
            true if [OneShot, TwoShot, Ring].into_iter().any(allowed) => crossovers.direct,
            true => 0,
        },
    })
}
