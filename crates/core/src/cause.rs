//! The catalogue of known causes of failure.

use serde::{Deserialize, Serialize};

macro_rules! causes {
    ($($variant:ident, $id:literal, $meaning:literal, $fix:literal;)*) => {
        /// A known reason for a failure or a slow-down.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Cause {
            $(#[doc = $meaning] $variant,)*
        }

        impl Cause {
            /// The stable name by which reports refer to this cause.
            pub const fn id(self) -> &'static str {
                match self { $(Self::$variant => $id,)* }
            }

            /// What went wrong, in a sentence.
            pub const fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }

            /// What usually mends it.
            pub const fn fix(self) -> &'static str {
                match self { $(Self::$variant => $fix,)* }
            }
        }
    };
}

causes! {
    ShmTooSmall, "shm-too-small",
        "There is not enough room in /dev/shm.",
        "Enlarge /dev/shm (Docker: --shm-size=1g), or put the ranks in one network namespace, where they need none.";
    ShmNotUsable, "shm-not-usable",
        "Ranks cannot share files in /dev/shm.",
        "Give all ranks the same writable /dev/shm, or put them in one network namespace, where they need none.";
    TooManyOpenFiles, "too-many-open-files",
        "The process has no file descriptors left.",
        "Raise `ulimit -n`, or destroy communicators that are no longer used.";
    WrongSocketInterface, "wrong-socket-interface",
        "A rank announced an address that its peers cannot reach.",
        "Check that the process that made the unique id is still running, and that NCCL_SOCKET_IFNAME names an interface that all ranks reach.";
    NoSocketInterface, "no-socket-interface",
        "No network interface fits.",
        "Correct or unset NCCL_SOCKET_IFNAME, and check that the interface is up.";
    DuplicateGpu, "duplicate-gpu",
        "Two ranks of a communicator use the same GPU.",
        "Give each rank its own GPU before creating the communicator, or set NCCL_MULTI_RANK_GPU_ENABLE=1 to share.";
    CudaDriverTooOld, "cuda-driver-too-old",
        "The NVIDIA driver is too old.",
        "Install driver 535 or later.";
    GpuOutOfMemory, "gpu-out-of-memory",
        "The GPU has no memory left.",
        "Leave some GPU memory free: use a smaller batch or memory fraction, or empty the framework's cache.";
    FabricManagerFault, "fabric-manager-fault",
        "The NVSwitch fabric is not ready.",
        "Start the Fabric Manager whose version matches the driver.";
    P2pBroken, "p2p-broken",
        "The GPUs cannot reach each other's memory.",
        "Let every rank see all of the machine's GPUs, and check PCIe ACS and the IOMMU; NCCL_P2P_DISABLE=1 skips the attempt.";
    GpuArchNotBuilt, "gpu-arch-not-built",
        "There are no kernels for this GPU.",
        "Use a GPU of compute capability 7.0 or later.";
    NcclVersionMismatch, "nccl-version-mismatch",
        "Ranks run different versions of the library.",
        "Load the same library in every rank.";
    CollectiveMismatch, "collective-mismatch",
        "Ranks disagree on a call or on a setting.",
        "Make every rank issue the same calls in the same order, under the same settings.";
    PeerDiedFirst, "peer-died-first",
        "Another rank ended while this one needed it.",
        "Read that rank's log, and check for a crash or an out-of-memory kill.";
}
