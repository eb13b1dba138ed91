//! Collective communication for GPUs and CPUs.
