//! What planning needs to know of an executor.

use std::ops::RangeInclusive;

use crate::LINK_DEPTH;

const KIB: usize = 1 << 10;

/// The block sizes, in bytes, from which an executor's algorithms beat one-shot.
#[derive(Clone, Copy, Debug)]
pub struct Crossovers {
    /// For all-reduce and reduce.
    pub two_shot: usize,
    /// For an all-reduce that two-shot's low-latency protocol can take.
    pub low_latency_two_shot: usize,
    /// For broadcast.
    pub chain: usize,
    /// For any collective whose buffers all ranks can reach.
    pub direct: usize,
}

/// An executor's limits and costs. They must be the same on every rank of every machine.
#[derive(Clone, Debug)]
pub struct Profile {
    /// How many channels it must and can run. The upper bound wins.
    pub channels: RangeInclusive<usize>,
    /// The thread blocks that share a large call.
    pub blocks: usize,
    /// The bytes that every link can take in one message.
    pub message_bytes: usize,
    /// The messages that a network link holds; at least [`LINK_DEPTH`].
    pub network_depth: usize,
    /// The most sources and targets in one step.
    pub most_operands: usize,
    /// Measured crossovers, which decide on one machine without topology. Across machines they
    /// are ignored, so they may differ.
    pub crossovers: Option<Crossovers>,
    /// The largest block for which one-shot has a low-latency protocol on one machine.
    pub low_latency_up_to: usize,
    /// The like for a two-shot all-reduce.
    pub low_latency_two_shot_up_to: usize,
    /// Nanoseconds for a call that moves nothing.
    pub call_nanos: u32,
    /// Nanoseconds from a step of one rank to the step of a neighbour that waits for it.
    pub hop_nanos: u32,
    /// What a hop over the network takes beyond that and the network's latency.
    pub proxy_nanos: u32,
    /// MB/s at which a rank sends to others where there is no topology.
    pub megabytes: u32,
}

impl Profile {
    /// For host memory.
    pub fn host() -> Self {
        Self {
            channels: 1..=1,
            blocks: 1,
            message_bytes: 128 * KIB,
            network_depth: 2 * LINK_DEPTH,
            most_operands: usize::MAX,
            crossovers: None,
            low_latency_up_to: 0,
            low_latency_two_shot_up_to: 0,
            call_nanos: 150,
            hop_nanos: 220,
            proxy_nanos: 0,
            megabytes: 6_600,
        }
    }

    /// For GPUs.
    pub fn gpu() -> Self {
        Self {
            channels: 1..=32,
            blocks: 32,
            most_operands: 384,
            low_latency_up_to: 64 * KIB,
            call_nanos: 5_700,
            hop_nanos: 2_000,
            proxy_nanos: 3_000,
            megabytes: 470_000,
            ..Self::host()
        }
    }
}
