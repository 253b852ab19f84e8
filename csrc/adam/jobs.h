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

// State in 8 bits: see Note [Codes of state]. There are whole groups of codes, each with a scale.
struct Codes {
  uint8_t* codes;  // null if the state is in floats
  uint16_t* scales;
  bool squares;
};

// For a segment of which anything is kept in fewer bits than fp32, and rounded stochastically.
struct CompactSegment {
  Segment floats;
  Codes codes[2];
  uint32_t seed;  // each later group of the segment has one that is kGroup higher
};

struct CompactStep {
  uint32_t items;
  Formula formula;
  float grad_scale;
  Table<CompactSegment> table;
};

struct Recode {
  uint32_t items;
  bool encodes;
  Span values;
  Codes codes;
};

// Item i sums the squares of its `groups_each` groups into partials[i].
struct SquaredNorm {
  uint32_t items;
  uint32_t groups_each;
  Span values;
  double* partials;
};

}  // namespace zeropp
