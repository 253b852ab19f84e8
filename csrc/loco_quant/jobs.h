#pragma once

#include "common/job.h"

namespace zeropp {

// A rank's own values plus what its peers sent, added in that order.
struct Sum {
  Span own;
  Rows<Span> exact;
  Rows<Message> coded;
};

// Row i of `out` encodes chunk order[i] of the sum.
struct Quantize {
  uint32_t items;
  Sum sum;
  const int32_t* order;
  uint32_t chunks;
  Rows<Message> out;
};

// The same with LoCo's error feedback.
struct Compensate : Quantize {
  Rows<Message> error;
  float beta;
  float one_minus_beta;
  float gain;
};

struct Accumulate {
  uint32_t items;
  Sum sum;
  uint32_t first_group;
  Span out;
  float scale;
  bool add;
};

}  // namespace zeropp
