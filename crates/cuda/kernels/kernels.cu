// The module that `tools/build-kernels` compiles to `kernels.ptx`.
#include "one_shot.cuh"
#include "probe.cuh"
#include "run_plan.cuh"
#include "stage.cuh"
#include "transfers.cuh"
#include "two_shot.cuh"
