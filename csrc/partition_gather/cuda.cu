#include "cuda/run.h"

#include "partition_gather/kernels.h"
