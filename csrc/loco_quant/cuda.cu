#include "cuda/run.h"

#include "loco_quant/kernels.h"
