#pragma once

#include "common/job.h"

namespace zeropp {

// A target longer than its source ends in zeros.
struct Piece {
  Span source;
  Span target;
};

struct Copy {
  uint32_t items;
  float scale;
  bool add;
  Table<Piece> table;
};

struct Encode {
  uint32_t items;
  Span values;
  Span base;  // empty, or the replica to take towards the values
  Message out;
};

struct Decode {
  uint32_t items;
  Rows<Message> messages;
  Span out;
  bool add;
};

// The same for a message of 1 bit a value.
struct EncodeSigns {
  uint32_t items;
  Span values;
  Span base;
  Message out;
};

// See Note [Local steps] in zeropp/optim/local_steps.py.
struct Land {
  uint32_t items;
  Rows<Message> messages;
  int own;
  Span weights;
  Span anchor;
  Span copy;  // may be empty
};

struct Fingerprint {
  uint32_t items;
  Span values;
  int32_t* out;
};

}  // namespace zeropp
