//! The mirror of `kernels/abi.cuh`, which says what the fields mean. The macros also list every
//! value, size and offset, and a test has a C++ compiler check the header against those lists.

#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU32, AtomicU64};

/// Declares constants that the header has under the same names.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

/// Declares structs that the header has under the same names, and lists their layouts as `$list`.
macro_rules! structs {
    ($list:ident: $($(#[$attribute:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            $(#[$attribute])*
            pub struct $name {
                $(pub $field: $type,)*
            }
        )*

        #[cfg(test)]
        const $list: &[tests::Layout] = &[$(tests::Layout {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

/// Declares structs that are passed by value, and start as zeros.
macro_rules! plain_structs {
    ($($(#[$attribute:meta])* $name:ident $fields:tt)*) => {
        structs! { PLAIN_STRUCTS: $(#[derive(Clone, Copy)] $(#[$attribute])* $name $fields)* }

        $(impl Default for $name {
            fn default() -> Self {
                // SAFETY: all fields are integers or booleans.
                unsafe { std::mem::zeroed() }
            }
        })*
    };
}

constants! {
    THREADS: usize = 512;
    MAX_RANKS: usize = 64;
    MAX_BLOCKS: usize = 64;
    MAX_STRIPES: usize = 32;
    MAX_OPERANDS: usize = 6 * MAX_RANKS;
    DIRECT_RANKS: usize = 16;
    LINKS: usize = allhands_plan::LINKS;
    LINK_DEPTH: usize = allhands_plan::LINK_DEPTH;
    NET_DEPTH: usize = allhands_net::DEPTH;
    SET_PACKETS: usize = 1024;
    BLOCK_PACKETS: usize = 4096;
    PASS_WORDS: usize = 2048;
    MAX_LL_MOVES: usize = 2 * MAX_RANKS;
    INLINE_TRANSFERS: usize = 16;
    TILE_UNIT: usize = 128;
    UPLOAD_PACKS: usize = 240;

    MISMATCH: u32 = 1;
    DEPARTURE: u32 = 2;

    TYPES_DIFFER: usize = 0;
    UNRECEIVED: usize = 1;
    WARNING_KINDS: usize = 2;

    PRESENT: u32 = 0;
    LOST: u32 = 1;
    LEFT: u32 = 2;

    INPUT: u8 = 1;
    OUTPUT: u8 = 2;
    LINK: u8 = 3;
    NETWORK: u8 = 4;

    REDUCES: u8 = 1;
    FINISHES: u8 = 2;
    IS_TARGET: u8 = 4;
    STARTS_MOVE: u8 = 8;

    ENDS_PUT: u64 = 1 << 32;
    IN_STREAM: u64 = !0;
    SEAL_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
    STALLS: usize = 512;
    TIMINGS: usize = 512;
    TIMED_BYTES: usize = 8 << 20;
}

pub const PACKET_BYTES: usize = 16;
/// The other half of a packet is flags.
pub const PACKET_PAYLOAD: usize = PACKET_BYTES / 2;

// The sizes of structs that the host only allocates.
pub const PORT_BYTES: usize = 256;
pub const COUNTERS_BYTES: usize = 166960;
pub const STRIPE_PORT_BYTES: usize = 128;
pub const NO_OFFER: usize = 1;

structs! { SHARED_STRUCTS:
    Stall { peer: AtomicU64, signature: AtomicU64, mark: AtomicU64, seal: AtomicU64 }
    Timing {
        serial: AtomicU64, signature: AtomicU64, subject: AtomicU64,
        start: AtomicU64, end: AtomicU64, seal: AtomicU64,
    }
    Warning { peer: AtomicU64, own_signature: AtomicU64, peer_signature: AtomicU64 }
    Status {
        abort: AtomicU32, gone: [AtomicU32; MAX_RANKS], exited: [AtomicU32; MAX_RANKS],
        trouble: AtomicU32, peer: AtomicU64,
        number: AtomicU64, own_signature: AtomicU64, peer_number: AtomicU64, peer_signature: AtomicU64,
        awaits_claims: [AtomicU32; MAX_BLOCKS], ended_launch: AtomicU64, finished: AtomicU64,
        zero_copy_calls: AtomicU64, warnings: [Warning; WARNING_KINDS], stalls: [Stall; STALLS],
        timings: [Timing; TIMINGS],
    }
    Label { signature: AtomicU64, factor: AtomicU64, number: AtomicU64, bytes: AtomicU64 }
    #[repr(align(128))]
    ProxyCounts { arrived: AtomicU32, credited: AtomicU32, gone: AtomicU32 }
    #[repr(align(128))]
    KernelCounts { sent: AtomicU32, consumed: AtomicU32 }
    ProxyFifo {
        by_proxy: ProxyCounts, by_kernel: KernelCounts,
        incoming: [Label; NET_DEPTH], outgoing: [Label; NET_DEPTH],
    }
}

plain_structs! {
    Comm {
        arenas: usize, counters: usize, status: usize,
        rank: u32, ranks: u32,
        packets_at: u32, tiles_at: u32, stripe_ports_at: u32, stripe_tiles_at: u32,
        tile_bytes: u32, stripe_tile_bytes: u32, stripes: u32, all_ranks: u32,
    }
    Call {
        input: usize, output: usize, bytes: usize, signature: u64, factor: u64, factor_at: usize,
        root: u32, data_type: u8, fold: u8, element_bytes: u8,
        all_send: bool, all_receive: bool, split: bool, reduces: bool, only_gives: bool,
        is_timed: bool,
    }
    LlShape { packets_log: u32, threads_log: u32, slice_bytes: u32 }
    #[repr(align(16))]
    LlMove {
        receives: bool, reads: bool, writes: bool, sends: bool, slice: u8, input: u8, output: u8,
        from: u8, to: u8, received: u8, sent: u8, partials: u8, finishes: bool, padding: [u8; 3],
    }
    LlProgram {
        table: usize, channels: u32, moves: u32,
        rounds: u32, round_bytes: u32, tile_bytes: u32, pass_bytes: u32, packets_at: u32, set_packets: u32,
    }
    #[repr(align(16))]
    Remote { fifo: usize, slots: usize }
    Head { place: u8, action: u8, sources: u8, targets: u8, partials: u8, link: u8, rank: u16 }
    Operand { head: Head, chunk: u16, slice: u16, span: u16, lag: u16 }
    Entry { operand: Operand, remote: Remote }
    Program {
        entries: usize, tile_bytes: u32, rounds: u32, iterations: u32, steps: u32,
        width: u16, channels: u16, slices: u32,
    }
    Buffers { input: usize, output: usize }
    PlanArguments {
        comm: Comm, call: Call, staged: Program, direct: Program,
        offers: u32, awaits_handshake: u32, launch: u64, offered: [Buffers; DIRECT_RANKS],
    }
    TimeSlicedArguments {
        comm: Comm, call: Call, program: Program, tokens: usize, iteration: u32, awaits_handshake: u32,
    }
    Transfer {
        buffer: usize, bytes: usize, signature: u64,
        tile_units: u16, queue: u16, peer: u16, stripes: u8, sends: bool, remote: Remote,
    }
    TransferArguments {
        comm: Comm, list: usize, count: u32, blocks_per_queue: u32, launch: u64,
        first: [Transfer; INLINE_TRANSFERS],
    }
    SignalArguments { comm: Comm, signature: u64, gives: u64, counts: [u64; MAX_RANKS] }
    RemoteSignalArguments {
        comm: Comm, remote: Remote, source: usize, count: u64, signature: u64, window: u64, offset: u64,
        launch: u64, peer: u32, gives: u32,
    }
    UploadArguments { to: usize, count: usize, packs: [[u64; 2]; UPLOAD_PACKS] }
}
