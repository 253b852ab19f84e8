#include "cuda/run.h"

#include "adam/kernels.h"
