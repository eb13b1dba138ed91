//! The settings that have an effect, each declared once.

use super::filter::{AlgorithmName, Filter, InterfaceFilter, Protocol};
use super::values::{DeviceChoice, Family, Level, Subsystem, WordSet};
use super::{Declaration, Source, Value, inert, parse};
use crate::Result;

macro_rules! settings {
    ($(#[doc = $help:literal] $field:ident: $type:ty = $name:literal or $default:literal;)*) => {
        /// The values of all settings. An empty default means "unset".
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $type,)*
        }

        pub(super) const HONOURED: &[(Declaration, fn() -> String)] = &[
            $((Declaration { name: $name, default: $default, help: $help }, <$type>::choices),)*
        ];

        impl Settings {
            /// Reads every setting, and fails on the first bad value.
            pub fn read(source: &Source) -> Result<Self> {
                inert::validate(source)?;
                Ok(Self { $($field: parse($name, source.get($name).unwrap_or($default))?,)* })
            }
        }
    };
}

settings! {
    /// Which device a communicator made through the C interface is for. `auto` is the current GPU, or host memory on a machine without one.
    device: DeviceChoice = "ALLHANDS_DEVICE" or "auto";
    /// Makes an element's result independent of the message's size and of its position in it, by ruling out the ring for reductions.
    deterministic: bool = "ALLHANDS_DETERMINISTIC" or "0";
    /// A file to read instead of `~/.nccl.conf`.
    conf_file: Option<String> = "NCCL_CONF_FILE" or "";
    /// How much to log. `ABORT` and `TRACE` log as `INFO` does.
    debug: Level = "NCCL_DEBUG" or "NONE";
    /// The subsystems whose `INFO` lines are logged.
    debug_subsystems: WordSet<Subsystem> = "NCCL_DEBUG_SUBSYS" or "INIT,BOOTSTRAP,ENV";
    /// Where to log instead of standard output, from `WARN` up. `%h` is the host, `%p` the process id.
    debug_file: Option<String> = "NCCL_DEBUG_FILE" or "";
    /// The levels whose lines start with the time.
    timestamp_levels: WordSet<Level> = "NCCL_DEBUG_TIMESTAMP_LEVELS" or "WARN";
    /// The time's `strftime` format. `%3f` is three digits of fraction, and `_` a space.
    timestamp_format: String = "NCCL_DEBUG_TIMESTAMP_FORMAT" or "[%F %T] ";
    /// The interface on which the rendezvous listens.
    socket_interfaces: Option<InterfaceFilter> = "NCCL_SOCKET_IFNAME" or "";
    /// The address family of that interface.
    socket_family: Option<Family> = "NCCL_SOCKET_FAMILY" or "";
    /// How often to try again to reach the rendezvous of `NCCL_COMM_ID`.
    socket_retries: usize = "NCCL_SOCKET_RETRY_CNT" or "34";
    /// Milliseconds before the first of those tries; the wait grows by as much each time.
    socket_retry_sleep: usize = "NCCL_SOCKET_RETRY_SLEEP_MSEC" or "100";
    /// `host:port` or `[v6]:port`. Every process then makes the same unique id, and rank 0 listens there.
    comm_id: Option<String> = "NCCL_COMM_ID" or "";
    /// Replaces the host name and boot id as the identity of this machine.
    host_id: Option<String> = "NCCL_HOSTID" or "";
    /// Makes GPUs exchange data through pinned host memory.
    p2p_disable: bool = "NCCL_P2P_DISABLE" or "0";
    /// Keeps ranks of one process out of each other's buffers.
    p2p_direct_disable: bool = "NCCL_P2P_DIRECT_DISABLE" or "0";
    /// Lets ranks of one communicator share a GPU.
    share_gpus: bool = "NCCL_MULTI_RANK_GPU_ENABLE" or "0";
    /// The algorithms that may run; see [algorithms](algorithms.md#choosing).
    algorithms: Filter<AlgorithmName> = "NCCL_ALGO" or "";
    /// Without `LL` and `LL128`, the GPU's kernel for small messages is not used. Large messages always use `Simple`.
    protocols: Filter<Protocol> = "NCCL_PROTO" or "";
    /// The most thread blocks that a collective's kernel uses, up to 64.
    max_ctas: Option<usize> = "NCCL_MAX_CTAS" or "";
    /// Like `NCCL_MAX_CTAS`; the lowest bound wins.
    max_channels: Option<usize> = "NCCL_MAX_NCHANNELS" or "";
    /// An old name of `NCCL_MAX_NCHANNELS`.
    max_rings: Option<usize> = "NCCL_MAX_NRINGS" or "";
    /// The fewest thread blocks that a collective's kernel for large messages uses, within the upper bound.
    min_ctas: Option<usize> = "NCCL_MIN_CTAS" or "";
    /// Like `NCCL_MIN_CTAS`; the highest bound wins.
    min_channels: Option<usize> = "NCCL_MIN_NCHANNELS" or "";
    /// An old name of `NCCL_MIN_NCHANNELS`.
    min_rings: Option<usize> = "NCCL_MIN_NRINGS" or "";
    /// Overrides the `blocking` field of `ncclConfig_t`.
    blocking: Option<bool> = "NCCL_COMM_BLOCKING" or "";
    /// With 0, registering a buffer succeeds and does nothing.
    local_register: bool = "NCCL_LOCAL_REGISTER" or "1";
    /// With 0, replays of CUDA graphs are not ordered against the communicator's work on other streams.
    graph_mixing: bool = "NCCL_GRAPH_MIXING_SUPPORT" or "1";
}

impl Settings {
    /// The lowest upper bound on thread blocks, if any is set.
    pub fn most_blocks(&self) -> Option<usize> {
        [self.max_ctas, self.max_channels, self.max_rings].into_iter().flatten().min()
    }

    /// The highest lower bound on thread blocks.
    pub fn fewest_blocks(&self) -> usize {
        [self.min_ctas, self.min_channels, self.min_rings].into_iter().flatten().fold(1, usize::max)
    }

    /// The settings on which all ranks must agree, each with a form of its value to compare.
    pub fn must_agree(&self) -> [(&'static str, String); 3] {
        [
            ("NCCL_ALGO", format!("{:?}", self.algorithms)),
            ("NCCL_PROTO", format!("{:?}", self.protocols)),
            ("ALLHANDS_DETERMINISTIC", self.deterministic.to_string()),
        ]
    }
}
