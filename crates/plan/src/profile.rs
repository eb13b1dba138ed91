//! What planning needs to know of an executor.

use std::ops::RangeInclusive;

use allhands_core::Collective;

use crate::{Algorithm, LINK_DEPTH, TunedForm};

const KIB: usize = 1 << 10;

/// Where the user or a measurement asks for LL, plans get it up to this multiple of the usual size.
const LL_PLAN_HEADROOM: usize = 4;

/// The chunk sizes, in bytes, from which an executor's algorithms beat one-shot.
#[derive(Clone, Copy, Debug)]
pub struct Crossovers {
    /// For all-reduce and reduce.
    pub two_shot: usize,
    /// For an all-reduce that two-shot can run in the LL protocol.
    pub ll_two_shot: usize,
    /// For broadcast.
    pub chain: usize,
    /// For any collective whose buffers all ranks can reach.
    pub direct: usize,
    /// The same where one-shot would otherwise run a collective with a root. Only one end of each of
    /// its links waits, so it can beat a zero-copy call, whose ranks all wait for each other twice.
    pub rooted_direct: usize,
}

/// An executor's limits and costs. They must be the same on every rank of every machine.
#[derive(Clone, Debug)]
pub struct Profile {
    /// How many channels it must and can run. The upper bound wins.
    pub channels: RangeInclusive<usize>,
    /// The thread blocks that share a large call; 1 in host memory.
    pub blocks: usize,
    /// The fewest thread blocks that run a plan.
    pub fewest_blocks: usize,
    /// The bytes that every link can take in one message.
    pub message_bytes: usize,
    /// The bytes of messages that stay in a GPU's cache between their writing and their reading,
    /// for each thread block and peer. Only ranks that share a GPU have such a cache in common.
    pub cached_bytes: Option<usize>,
    /// Whether GPUs' messages go up to host memory and then down again.
    pub is_through_host: bool,
    /// The bytes in a message of the [tuned forms](crate::TunedForm), if it has them for the Simple
    /// protocol. They run only on one machine.
    pub tuned_message_bytes: Option<usize>,
    /// Whether ranks can ever reach each other's buffers.
    pub has_zero_copy: bool,
    /// Whether the ranks of a machine can do so too in a collective that spans machines.
    pub has_zero_copy_forms: bool,
    /// Whether peers map buffers in the background, so that timing decides which calls are zero-copy.
    pub maps_unasked: bool,
    /// Whether PCIe bounds the speed between GPUs. Reading a peer's memory is slow there, and LL's
    /// flags take as long as its data.
    pub is_over_pcie: bool,
    /// The messages that a network link holds; at least [`LINK_DEPTH`].
    pub network_depth: usize,
    /// The most sources and targets in one step.
    pub most_operands: usize,
    /// Measured crossovers, which decide on one machine without topology. Across machines they
    /// are ignored, so they may differ.
    pub crossovers: Option<Crossovers>,
    /// The largest chunk that one-shot can run in the LL protocol, on one machine.
    pub ll_one_shot_up_to: usize,
    /// The largest chunk of an all-reduce that two-shot can run in the LL protocol, on one machine.
    pub ll_two_shot_up_to: usize,
    /// The most that one hop of a ring or a tree carries in the LL protocol, on one machine, before Simple
    /// is as fast. It is 0 if plans cannot run in LL.
    pub ll_hop_up_to: usize,
    /// Whether ranks take turns on a GPU. That rules out LL, in which they spin for each other.
    pub is_time_sliced: bool,
    /// Nanoseconds for a call that moves nothing.
    pub call_nanos: u32,
    /// Nanoseconds from a step of one rank to the step of a neighbour that waits for it.
    pub hop_nanos: u32,
    /// What the fence of a hop in the Simple protocol adds to that, in a call on one machine.
    pub fence_nanos: u32,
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
            fewest_blocks: 1,
            cached_bytes: None,
            is_through_host: false,
            tuned_message_bytes: None,
            has_zero_copy: true,
            has_zero_copy_forms: false,
            maps_unasked: false,
            is_over_pcie: false,
            is_time_sliced: false,
            message_bytes: 128 * KIB,
            network_depth: 2 * LINK_DEPTH,
            most_operands: usize::MAX,
            crossovers: None,
            ll_one_shot_up_to: 0,
            ll_two_shot_up_to: 0,
            ll_hop_up_to: 0,
            call_nanos: 150,
            hop_nanos: 220,
            fence_nanos: 0,
            proxy_nanos: 0,
            megabytes: 6_600,
        }
    }

    /// For GPUs.
    pub fn gpu() -> Self {
        Self {
            channels: 1..=32,
            blocks: 32,
            has_zero_copy_forms: true,
            maps_unasked: true,
            most_operands: 384,
            ll_one_shot_up_to: 64 * KIB,
            call_nanos: 5_700,
            hop_nanos: 2_000,
            fence_nanos: 2_500,
            proxy_nanos: 3_000,
            megabytes: 470_000,
            ..Self::host()
        }
    }

    /// The same, with its latencies and crossovers multiplied by `factor`, or below 0 divided.
    pub(crate) fn with_error(&self, factor: i64) -> Self {
        let size = factor.unsigned_abs().max(1) as usize;
        let scale = |value: usize| match value {
            // As a crossover this means never.
            usize::MAX => value,
            _ if factor < 0 => value / size,
            _ => value.saturating_mul(size),
        };
        let [call_nanos, hop_nanos, fence_nanos, proxy_nanos] =
            [self.call_nanos, self.hop_nanos, self.fence_nanos, self.proxy_nanos]
                .map(|it| scale(it as usize) as u32);
        let crossovers = self.crossovers.map(|it| Crossovers {
            two_shot: scale(it.two_shot),
            ll_two_shot: scale(it.ll_two_shot),
            chain: scale(it.chain),
            direct: scale(it.direct),
            rooted_direct: scale(it.rooted_direct),
        });
        Self { call_nanos, hop_nanos, fence_nanos, proxy_nanos, crossovers, ..self.clone() }
    }

    /// The largest chunk that `algorithm` can run in the LL protocol on so many `ranks`; 0 if there is none.
    pub(crate) fn ll_up_to(
        &self,
        algorithm: Algorithm,
        collective: Collective,
        ranks: usize,
    ) -> usize {
        match algorithm.tuned_form() {
            Some(TunedForm::OneShot) => self.ll_one_shot_up_to,
            Some(TunedForm::TwoShot) if collective == Collective::AllReduce => {
                self.ll_two_shot_up_to
            }
            _ => LL_PLAN_HEADROOM * algorithm.ll_plan_chunk(collective, ranks, self.ll_hop_up_to),
        }
    }
}
