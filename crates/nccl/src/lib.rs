//! libnccl.so.2: allhands behind NCCL's C interface.
