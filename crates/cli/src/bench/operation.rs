//! What each operation moves, as nccl-tests counts it.

use allhands::Collective;
use allhands_core::Pattern;
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Operation {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    #[value(alias = "all_to_all")]
    Alltoall,
    Gather,
    Scatter,
    /// Every rank sends to the next and receives from the one before
    #[value(alias = "send_recv")]
    Sendrecv,
}

/// The name by which a flag's value is written.
pub(super) fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Operation {
    pub(crate) fn collective(self) -> Option<Collective> {
        Some(match self {
            Self::AllReduce => Collective::AllReduce,
            Self::Reduce => Collective::Reduce,
            Self::Broadcast => Collective::Broadcast,
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::Alltoall => Collective::AllToAll,
            Self::Gather => Collective::Gather,
            Self::Scatter => Collective::Scatter,
            Self::Sendrecv => return None,
        })
    }

    /// Sends and receives use their buffers as an all-reduce does.
    pub(super) fn pattern(self) -> Pattern {
        Pattern::of(self.collective().unwrap_or(Collective::AllReduce))
    }

    pub(super) fn reduces(self) -> bool {
        self != Self::Sendrecv && self.pattern().reduces()
    }

    pub(super) fn is_rooted(self) -> bool {
        self.pattern().is_rooted()
    }

    /// The blocks in the larger of a rank's buffers.
    pub(crate) fn blocks(self, ranks: usize) -> usize {
        self.pattern().most_chunks(ranks)
    }

    /// The bytes in a block when the larger buffer is to have about `size`.
    pub(super) fn block_bytes(self, size: usize, element: usize, ranks: usize) -> usize {
        let unit = if self.blocks(2) == 2 { 16 } else { element };
        size / self.blocks(ranks) / unit * unit
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub(crate) fn bus_factor(self, ranks: usize) -> f64 {
        let remote = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * remote,
            Self::Reduce | Self::Broadcast | Self::Sendrecv => 1.0,
            _ => remote,
        }
    }
}
