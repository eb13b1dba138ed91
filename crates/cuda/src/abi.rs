//! The mirror of `kernels/abi.cuh`, which says what the fields mean.

use std::sync::atomic::{AtomicU32, AtomicU64};

pub(crate) const THREADS: usize = 512;
pub(crate) const MAX_RANKS: usize = 64;
pub(crate) const MAX_BLOCKS: usize = 64;
pub(crate) const MAX_STRIPES: usize = 32;
pub(crate) const MAX_OPERANDS: usize = 6 * MAX_RANKS;
pub(crate) const DIRECT_RANKS: usize = 16;
pub(crate) const LINES_PER_THREAD: usize = 2;
pub(crate) const INLINE_TRANSFERS: usize = 16;
pub(crate) const STAGED_TRANSFERS: usize = 112;

pub(crate) const LINE_BYTES: usize = 16;
pub(crate) const LINE_PAYLOAD: usize = 8;
pub(crate) const PORT_BYTES: usize = 256;
pub(crate) const STRIPE_PORT_BYTES: usize = 32;
pub(crate) const COUNTERS_BYTES: usize = 164872;

pub(crate) const MISMATCH: u32 = 1;
pub(crate) const DEPARTURE: u32 = 2;

pub(crate) const INPUT: u8 = 1;
pub(crate) const OUTPUT: u8 = 2;
pub(crate) const LINK: u8 = 3;

pub(crate) const REDUCES: u8 = 1;
pub(crate) const CONTINUES: u8 = 2;
pub(crate) const FINISHES: u8 = 4;
pub(crate) const IS_TARGET: u8 = 8;

#[repr(C)]
pub(crate) struct Status {
    pub(crate) abort: AtomicU32,
    pub(crate) trouble: AtomicU32,
    pub(crate) peer: AtomicU64,
    pub(crate) number: AtomicU64,
    pub(crate) own_signature: AtomicU64,
    pub(crate) peer_signature: AtomicU64,
    pub(crate) gone: [AtomicU32; MAX_RANKS],
}

macro_rules! plain_structs {
    ($($name:ident[$bytes:literal] { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub(crate) struct $name {
            $(pub(crate) $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: all fields are integers or booleans.
                unsafe { std::mem::zeroed() }
            }
        }

        const _: () = assert!(size_of::<$name>() == $bytes);
    )*};
}

plain_structs! {
    Comm[64] {
        arenas: usize, counters: usize, status: usize,
        rank: u32, ranks: u32,
        lines_at: u32, tiles_at: u32, stripe_ports_at: u32, stripe_tiles_at: u32,
        tile_bytes: u32, stripe_tile_bytes: u32, stripes: u32, padding: u32,
    }
    Call[56] {
        input: usize, output: usize, bytes: usize, signature: u64, factor: u64, factor_at: usize,
        data_type: u8, fold: u8, element_bytes: u8, root: u8,
        all_send: bool, all_receive: bool, split: bool, reduces: bool,
    }
    Operand[8] { place: u8, rank: u8, index: u8, slice: u8, lag: u8, action: u8, sources: u8, targets: u8 }
    Program[32] {
        operands: usize, slice_bytes: usize,
        tile_bytes: u32, rounds: u32, iterations: u32, steps: u16, width: u16,
    }
    Buffers[16] { input: usize, output: usize }
    PlanArguments[448] {
        comm: Comm, call: Call, staged: Program, direct: Program,
        offers: u32, hears_first: u32, offered: [Buffers; DIRECT_RANKS],
    }
    Transfer[32] { buffer: usize, bytes: usize, signature: u64, tile_bytes: u32, queue: u16, peer: u8, sends: bool }
    TransferArguments[592] {
        comm: Comm, list: usize, count: u32, blocks_per_queue: u32, first: [Transfer; INLINE_TRANSFERS],
    }
    StageArguments[3600] { list: usize, count: usize, transfers: [Transfer; STAGED_TRANSFERS] }
}

const _: () = assert!(size_of::<Status>() == 296);
const _: () = assert!(allhands_plan::LANES == 2 && allhands_plan::LINK_DEPTH == 2);
