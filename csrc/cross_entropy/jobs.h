#pragma once

#include "common/job.h"

namespace zeropp {

// A row of logits is worked on in parts, since a tile has too few rows to fill a GPU. A part is
// read twice, so those that a GPU has in hand must fit its cache together.
constexpr int kPartGroups = 16;

// Of some logits: the largest, and the sum of exp(logit - largest).
struct Exponentials {
  float largest;
  float sum;
};

struct Tile {
  Rows<Span> logits;
  const int64_t* labels;
  int64_t ignore_index;
  uint32_t parts;      // in a row
  Exponentials* sums;  // for each row: one for each part, then one for the whole row
};

// These three run in turn. An item is a part, a row, and a part again.

struct SumParts {
  uint32_t items;
  Tile tile;
};

struct FindLosses {
  uint32_t items;
  Tile tile;
  float* losses;
};

struct WriteGradient {
  uint32_t items;
  Tile tile;
  const float* weights;  // the gradient of each row's loss
};

}  // namespace zeropp
