//! What `allhands tune` has measured on a cluster, which takes the place of the defaults there.

use allhands_core::settings::{PathLevel, Protocol};
use allhands_core::{Collective, Pattern};

use crate::Algorithm;
use crate::policy::{self, CallClass, Verdicts};

/// The choices that were measured to be best. What it leaves out keeps its default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tuning {
    /// The longest path between GPUs for peer access.
    pub peer_access: Option<PathLevel>,
    /// The thread blocks that fill the links.
    pub blocks: Option<usize>,
    /// The largest buffer that the rules are for, unless they reach to any size.
    pub up_to_bytes: Option<usize>,
    /// In any order.
    pub rules: Vec<Rule>,
}

/// How one collective runs, from a chunk size up to that of its next rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    /// The collective.
    pub collective: Collective,
    /// Whether it is for reductions of narrow floats, and not for all other calls.
    pub is_narrow: bool,
    /// The smallest chunk that it is for.
    pub from_bytes: usize,
    /// The staged algorithm.
    pub algorithm: Algorithm,
    /// LL holds only for the chunks that fit its packets.
    pub protocol: Protocol,
    /// Whether Direct runs instead on buffers that all ranks can reach.
    pub tries_zero_copy: bool,
    /// Fewer thread blocks than the communicator has, for the Simple protocol.
    pub most_blocks: Option<u16>,
}

/// The rules for one class of calls, by rising size. One that the settings rule out is `None`, so
/// that its sizes get the default and not the rule before it.
#[derive(Clone, Debug)]
pub(crate) struct Rules(Vec<(usize, Option<Rule>)>);

impl Rules {
    /// `verdicts` gains the algorithms that run only because a rule names them.
    pub(crate) fn new(class: &CallClass<'_>, if_named: &Verdicts, verdicts: &mut Verdicts) -> Self {
        let (pattern, cluster) = (Pattern::of(class.collective), &class.arrangement.cluster);
        let is_narrow = class.is_narrow && pattern.reduces();
        let chunks = pattern.most_chunks(cluster.ranks());
        let end = cluster.tuning().up_to_bytes.map(|bytes| (bytes / chunks).saturating_add(1));
        let is_own = |rule: &&Rule| {
            (rule.collective, rule.is_narrow) == (class.collective, is_narrow)
                && end.is_none_or(|end| rule.from_bytes < end)
        };
        let mut own = Vec::from_iter(cluster.tuning().rules.iter().filter(is_own));
        // Stand-ins run because the user asked for something else, which no measurement overrides.
        if own.is_empty() || verdicts.are_stand_ins {
            return Self(Vec::new());
        }
        own.sort_by_key(|rule| rule.from_bytes);
        let allows_simple = policy::allows_simple(class.settings, class.collective);
        let mut follow = |rule: &Rule| {
            if_named.staged().find(|&algorithm| algorithm == rule.algorithm)?;
            verdicts.allow(rule.algorithm);
            let protocol = if allows_simple { rule.protocol } else { Protocol::LowLatency };
            Some(Rule { protocol, ..*rule })
        };
        let followed = own.into_iter().map(|rule| (rule.from_bytes, follow(rule)));
        Self(followed.chain(end.map(|end| (end, None))).collect())
    }

    /// The rule for chunks of `bytes`.
    pub(crate) fn at(&self, bytes: usize) -> Option<Rule> {
        self.0.iter().rfind(|(from, _)| *from <= bytes)?.1
    }

    /// The sizes at which the rule changes.
    pub(crate) fn starts(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|(from, _)| *from)
    }
}
