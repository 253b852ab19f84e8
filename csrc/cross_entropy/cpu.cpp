// Compiled once for each instruction set, which ZPP_ISA names.
#include "cpu/run.h"

#include "cross_entropy/kernels.h"
