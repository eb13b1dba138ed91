//! NCCL's settings that are accepted and have no effect.

use super::{Source, parse};
use crate::Result;

pub(super) struct Group {
    pub(super) reason: &'static str,
    /// Settings whose values must be integers.
    pub(super) integers: &'static str,
    /// Settings that take any text.
    pub(super) texts: &'static str,
}

pub(super) const GROUPS: &[Group] = &[
    Group {
        reason: "There is no transport between machines",
        integers: "NCCL_SOCKET_NTHREADS NCCL_NSOCKS_PERTHREAD NCCL_IB_DISABLE NCCL_IB_GID_INDEX \
            NCCL_IB_ROCE_VERSION_NUM NCCL_IB_TIMEOUT NCCL_IB_RETRY_CNT NCCL_IB_SL NCCL_IB_TC \
            NCCL_IB_FIFO_TC NCCL_IB_PKEY NCCL_IB_QPS_PER_CONNECTION NCCL_IB_SPLIT_DATA_ON_QPS \
            NCCL_IB_ADAPTIVE_ROUTING NCCL_IB_AR_THRESHOLD NCCL_IB_PCI_RELAXED_ORDERING \
            NCCL_IB_MERGE_NICS NCCL_CROSS_NIC NCCL_NET_GDR_READ NCCL_DMABUF_ENABLE \
            NCCL_P2P_NET_CHUNKSIZE NCCL_PXN_DISABLE NCCL_SHM_DISABLE",
        texts: "NCCL_NET NCCL_NET_PLUGIN NCCL_IB_HCA NCCL_IB_ADDR_FAMILY NCCL_IB_ADDR_RANGE \
            NCCL_NET_GDR_LEVEL",
    },
    Group {
        reason: "The machine's topology is not read",
        integers: "NCCL_IGNORE_CPU_AFFINITY",
        texts: "NCCL_P2P_LEVEL NCCL_TOPO_FILE NCCL_TOPO_DUMP_FILE NCCL_GRAPH_FILE",
    },
    Group {
        reason: "Switches do not reduce, and NVLink is not used between machines",
        integers: "NCCL_NVLS_ENABLE NCCL_MNNVL_ENABLE NCCL_COLLNET_ENABLE",
        texts: "",
    },
    Group {
        reason: "They tune or select parts of NCCL that allhands does not have",
        integers: "NCCL_BUFFSIZE NCCL_NTHREADS NCCL_CUMEM_ENABLE NCCL_CUMEM_HOST_ENABLE \
            NCCL_LAUNCH_ORDER_IMPLICIT NCCL_GRAPH_REGISTER NCCL_RAS_ENABLE",
        texts: "NCCL_TUNER_PLUGIN NCCL_LAUNCH_MODE NCCL_RAS_ADDR",
    },
    Group {
        reason: "Settings are read afresh for every communicator",
        integers: "",
        texts: "NCCL_NO_CACHE",
    },
];

impl Group {
    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.integers.split_whitespace().chain(self.texts.split_whitespace())
    }
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    GROUPS.iter().flat_map(Group::names)
}

pub(super) fn validate(source: &Source) -> Result<()> {
    for name in GROUPS.iter().flat_map(|group| group.integers.split_whitespace()) {
        parse::<Option<i64>>(name, source.get(name).unwrap_or_default())?;
    }
    Ok(())
}
