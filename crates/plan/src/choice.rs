//! The planner's answer, and how a call's size sets its thread blocks and its tile.

use std::fmt;

use allhands_core::Pattern;
use allhands_core::settings::Protocol;

use crate::{Algorithm, Profile, TunedForm};

/// The bytes of data in one packet of the LL protocol.
pub const LL_PACKET_PAYLOAD: usize = 8;

/// The LL packets from all ranks that a thread block takes before the call gets another block.
const PACKETS_PER_BLOCK: usize = 256;

/// The bytes of a call's larger buffer that earn it another thread block in the Simple protocol.
const BYTES_PER_BLOCK: usize = 8 << 10;

/// Messages that are short enough to stay cached take more steps, which pays from this buffer size.
const CACHED_FROM: usize = 16 << 20;
const SHORTEST_CACHED_MESSAGE: usize = 8 << 10;

/// Through host memory a call's first messages only go up and its last only come down, which wastes
/// the time of one, while each step wastes that of this many bytes. The sum is least at a geometric mean.
const HOST_STEP_BYTES: usize = 4 << 10;
const SHORTEST_HOST_MESSAGE: usize = 32 << 10;

/// How one call runs. It depends only on what all ranks share, so every rank has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The staged algorithm, which works on any buffers.
    pub algorithm: Algorithm,
    /// LL or Simple. LL is never zero-copy. Without a tuned form it runs the plan, with the blocks
    /// and the tile that Simple would have, and so gives the same bits.
    pub protocol: Protocol,
    /// The hand-written code that runs in place of the algorithm's plan, if any.
    pub tuned: Option<TunedForm>,
    /// The algorithm that runs instead, between two barriers, if all ranks can reach all buffers.
    /// Ranks find that out from each other when the call starts.
    pub zero_copy: Option<Algorithm>,
    /// Across machines: whether a machine whose ranks can reach each other's buffers runs the zero-copy
    /// form of `algorithm`. Each machine finds that out alone, and no other can tell.
    pub has_zero_copy_form: bool,
    /// The thread blocks of the launch; 1 in host memory.
    pub blocks: u16,
    /// The most data that a block stages in one message. A plan cuts its tiles evenly within that.
    pub tile_bytes: u32,
}

impl Choice {
    /// The same algorithm in the LL protocol.
    pub(crate) fn by_ll(self) -> Self {
        let tuned = self.algorithm.tuned_form();
        Self { protocol: Protocol::LowLatency, tuned, zero_copy: None, ..self }
    }

    /// The algorithm whose [zero-copy plan](crate::PlanKey::zero_copy) may run, if any.
    #[inline]
    pub fn zero_copy_plan(&self) -> Option<Algorithm> {
        self.zero_copy.or(self.has_zero_copy_form.then_some(self.algorithm))
    }

    /// Whether the size alone sets its blocks, as it does for the tuned forms in LL.
    pub(crate) fn has_fixed_blocks(&self) -> bool {
        self.protocol != Protocol::Simple && self.tuned.is_some()
    }

    /// The protocol as `NCCL_PROTO` names it.
    pub fn protocol_name(&self) -> &'static str {
        if self.protocol == Protocol::Simple { "Simple" } else { "LL" }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { algorithm, blocks, tile_bytes, .. } = self;
        let protocol = self.protocol_name();
        write!(
            f,
            "algorithm {algorithm}, protocol {protocol}, blocks {blocks}, tile {tile_bytes} B"
        )?;
        if self.has_zero_copy_form {
            f.write_str(", zero-copy within each machine where that is possible")?;
        }
        self.zero_copy.map_or(Ok(()), |other| write!(f, ", or {other} if zero-copy is possible"))
    }
}

impl TunedForm {
    /// The LL packets that a rank sends to each peer in one exchange, for chunks of `bytes`.
    #[inline]
    pub fn ll_packets(self, bytes: usize, ranks: usize) -> usize {
        match self {
            Self::OneShot => bytes.div_ceil(LL_PACKET_PAYLOAD),
            Self::TwoShot => bytes.div_ceil(LL_PACKET_PAYLOAD * ranks),
        }
    }
}

/// Sets the parts of a [`Choice`] that change with every size, and so are not in the planner's table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizing {
    ranks: usize,
    fewest_blocks: usize,
    most_blocks: usize,
    cached_bytes: Option<usize>,
    is_through_host: bool,
}

impl Sizing {
    /// `None` if the table has the whole answer, as it has in host memory.
    pub(crate) fn new(profile: &Profile, ranks: usize) -> Option<Self> {
        let &Profile { blocks: most_blocks, fewest_blocks, cached_bytes, .. } = profile;
        let has_ll = profile.ll_one_shot_up_to.max(profile.ll_two_shot_up_to) > 0;
        (most_blocks > 1 || has_ll || cached_bytes.is_some()).then_some(Self {
            ranks,
            fewest_blocks,
            most_blocks,
            cached_bytes,
            is_through_host: profile.is_through_host,
        })
    }

    /// Completes `choice` for chunks of `bytes`. Its blocks are the most that the Simple protocol may take.
    pub(crate) fn apply(&self, choice: Choice, pattern: Pattern, bytes: usize) -> Choice {
        let (blocks, tile_bytes) = match choice.tuned {
            Some(form) if choice.protocol != Protocol::Simple => self.for_ll(form, bytes),
            _ => {
                let chunks = pattern.most_chunks(self.ranks);
                self.for_simple(choice, bytes.saturating_mul(chunks))
            }
        };
        Choice { blocks: blocks as u16, tile_bytes: tile_bytes as u32, ..choice }
    }

    /// Every block takes the same power of two of packets, so that the kernels index them by shifts.
    fn for_ll(&self, form: TunedForm, bytes: usize) -> (usize, usize) {
        let packets = form.ll_packets(bytes, self.ranks);
        let usual =
            packets.next_power_of_two().min(PACKETS_PER_BLOCK / self.ranks.next_power_of_two());
        let each = packets.div_ceil(self.most_blocks).next_power_of_two().max(usual);
        (packets.div_ceil(each), each * LL_PACKET_PAYLOAD)
    }

    fn for_simple(&self, choice: Choice, buffer_bytes: usize) -> (usize, usize) {
        let wanted = buffer_bytes.div_ceil(BYTES_PER_BLOCK).min(choice.blocks.into());
        let blocks = wanted.clamp(self.fewest_blocks, self.most_blocks);
        let longest = choice.tile_bytes as usize;
        let tile_bytes = match (self.cached_bytes, choice.algorithm.links_to_every_peer()) {
            (Some(cached), Some(links)) if buffer_bytes >= CACHED_FROM => {
                let whole_kib = (cached / links) & !1023;
                whole_kib.max(SHORTEST_CACHED_MESSAGE).min(longest)
            }
            (None, Some(_)) if self.is_through_host => {
                let share = buffer_bytes / (self.ranks * blocks);
                let whole_kib = share.saturating_mul(HOST_STEP_BYTES).isqrt() & !1023;
                whole_kib.max(SHORTEST_HOST_MESSAGE).min(longest)
            }
            _ => longest,
        };
        (blocks, tile_bytes)
    }
}
