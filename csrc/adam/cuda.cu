#include "cuda/run.h"

#include "adam/jobs.h"

// It spills with 64 registers. Fewer threads are enough, since each waits for four arrays at once.
template <>
constexpr int zeropp::kLeastBlocks<zeropp::CompactStep> = 3;

#include "adam/kernels.h"
