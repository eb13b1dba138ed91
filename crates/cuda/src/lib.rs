//! Internal to allhands: runs plans on NVIDIA GPUs.
