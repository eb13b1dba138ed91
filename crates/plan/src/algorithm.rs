//! The algorithms, and the facts about each from which the planner chooses.

use std::fmt;

use allhands_core::Collective;
use allhands_core::settings::AlgorithmName;

/// Declares [`Algorithm`]. Each variant needs an [`AlgorithmName`] that is spelled the same.
macro_rules! algorithms {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A way to run a collective.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Algorithm {
            $($(#[$doc])* $name,)*
        }

        impl Algorithm {
            /// Every algorithm, in the order of the discriminants.
            pub const ALL: [Self; [$(Self::$name),*].len()] = [$(Self::$name),*];

            pub(crate) fn name(self) -> AlgorithmName {
                match self {
                    $(Self::$name => AlgorithmName::$name,)*
                }
            }
        }
    };
}

algorithms! {
    /// Every sender sends to every receiver.
    OneShot,
    /// Each rank reduces a slice, then sends it to every receiver.
    TwoShot,
    /// Data passes from each rank to the next.
    Ring,
    /// Ranks read and write each other's buffers, between two barriers.
    Direct,
    /// Data goes up and down two binary trees of machines, half through each.
    Tree,
    /// Machines swap all that they have with one twice as far away each time.
    Doubling,
    /// Machines swap half of what is left each time and then go back, on all their NICs at once.
    Halving,
    /// Ranks exchange shares within their machine, and each share goes round a ring of machines.
    Hierarchical,
}

/// Hand-written code that an executor may run in place of a plan, and that gives the same bits:
/// the LL kernels on a GPU, and the exchange through shared slots in host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TunedForm {
    /// One exchange, of whole chunks.
    OneShot,
    /// Two exchanges: of each rank's slice of the inputs, and then of the reduced slices.
    TwoShot,
}

impl Algorithm {
    /// Whether any rank may talk to any other, so that it reduces in rank order and rounds once.
    pub fn is_flat(self) -> bool {
        matches!(self, Self::OneShot | Self::TwoShot | Self::Direct)
    }

    /// Whether its plans work in the peers' buffers, between an entry and an exit barrier. It then
    /// runs only in calls whose buffers all ranks can reach.
    pub fn is_zero_copy(self) -> bool {
        matches!(self, Self::Direct)
    }

    /// Whether, across machines, it also has plans in which the ranks of a machine work in each other's
    /// buffers. Those send the same messages over the network, so each machine may run either form.
    pub(crate) fn has_zero_copy_form(self) -> bool {
        matches!(self, Self::Halving | Self::Hierarchical)
    }

    pub(crate) fn tuned_form(self) -> Option<TunedForm> {
        match self {
            Self::OneShot => Some(TunedForm::OneShot),
            Self::TwoShot => Some(TunedForm::TwoShot),
            _ => None,
        }
    }

    /// Whether an executor with LL can run its plans in that, on one machine. Each of their moves takes at
    /// most one message and then one input, and writes at most one output and one message.
    pub(crate) fn has_ll_plans(self) -> bool {
        matches!(self, Self::Ring | Self::Tree)
    }

    /// The chunk size at which each hop of its LL plan carries `hop_bytes`; 0 if it has no such plan.
    pub(crate) fn ll_plan_chunk(
        self,
        collective: Collective,
        ranks: usize,
        hop_bytes: usize,
    ) -> usize {
        match self {
            _ if !self.has_ll_plans() || !self.suits(collective, ranks, 1) => 0,
            Self::Ring if collective == Collective::AllReduce => hop_bytes * ranks,
            _ => hop_bytes,
        }
    }

    /// The links to each peer that a flat algorithm fills in every step. `None` for the others, which
    /// have messages under way to only a few peers.
    pub(crate) fn links_to_every_peer(self) -> Option<usize> {
        self.is_flat().then_some(if self == Self::TwoShot { 2 } else { 1 })
    }

    /// The names in `NCCL_ALGO` of those that serve `collective`, on one machine or on several.
    pub fn names_for(collective: Collective) -> impl Iterator<Item = AlgorithmName> {
        let serves =
            move |it: &Self| [1, 2].iter().any(|&machines| it.suits(collective, 4, machines));
        Self::ALL.into_iter().filter(serves).map(Self::name)
    }

    /// Whether it has a plan for `collective` on so many ranks and machines.
    pub(crate) fn suits(self, collective: Collective, ranks: usize, machines: usize) -> bool {
        use Collective::*;
        let can_relay =
            matches!(collective, AllReduce | Reduce | Broadcast | AllGather | ReduceScatter);
        match self {
            Self::OneShot => true,
            _ if ranks == 1 => false,
            Self::TwoShot => matches!(collective, AllReduce | Reduce),
            Self::Ring => can_relay,
            Self::Direct => machines == 1,
            Self::Tree if machines == 1 => collective == AllReduce,
            Self::Tree => can_relay || matches!(collective, Gather | Scatter),
            Self::Doubling | Self::Halving => collective == AllReduce,
            Self::Hierarchical => matches!(collective, AllReduce | AllGather | ReduceScatter),
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}
