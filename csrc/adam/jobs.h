#pragma once

#include "common/job.h"

namespace zeropp {

enum class Formula : uint8_t { adam, lion, adagrad };

// As zeropp/ops/step.py works them out, in double precision, for one group and step count.
struct Coefficients {
  float step_size;
  float l2;    // decay that joins the gradient
  float keep;  // what decoupled decay leaves of a weight
  float eps;
  float one_minus_beta1;
  float one_minus_beta2;
  float beta2;
  float inverse_root_correction;
};

struct Segment {
  Span weights;
  Span grad;
  Span state[2];
  Span copy;  // may be empty
  Coefficients coefficients;
};

struct Step {
  uint32_t items;
  Formula formula;
  float grad_scale;
  Table<Segment> table;
};

// Item i sums the squares of its `groups_each` groups into partials[i].
struct SquaredNorm {
  uint32_t items;
  uint32_t groups_each;
  Span values;
  double* partials;
};

}  // namespace zeropp
