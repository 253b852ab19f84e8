#include "cuda/run.h"

#include "cross_entropy/kernels.h"
