//! Internal to allhands: runs plans on host memory.
