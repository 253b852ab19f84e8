// Runs every job with the AVX-512 and the AVX2 kernels, with no operating system, and prints how
// many wrote the same bytes. Not the portable ones: the emulator's instruction for rounding to fp16
// disagrees with them, where the hardware's does not.
#include <cstddef>

#include "adam/jobs.h"
#include "cross_entropy/jobs.h"
#include "loco_quant/jobs.h"
#include "partition_gather/jobs.h"

extern "C" {
void* memcpy(void* to, const void* from, size_t size) {
  void* cursor = to;
  asm volatile("rep movsb" : "+D"(cursor), "+S"(from), "+c"(size) : : "memory");
  return to;
}
void* memset(void* to, int byte, size_t size) {
  void* cursor = to;
  asm volatile("rep stosb" : "+D"(cursor), "+c"(size) : "a"(byte) : "memory");
  return to;
}
void GOMP_parallel(void (*body)(void*), void* data, unsigned, unsigned) { body(data); }
int omp_get_thread_num() { return 0; }
int omp_get_num_threads() { return 1; }
}

namespace zeropp {
namespace {

constexpr int kGroups = 10;
constexpr int kSize = kGroups * kGroup;
constexpr Place kPlace{1, -1, 0};

struct alignas(64) Memory {
  float arrays[5][kSize];
  uint8_t messages[3][2 * kSize];
  uint8_t codes[2][kSize];
  uint16_t scales[2][kGroups];
  int32_t hashes[kGroups];
  Exponentials exponentials[2];
  float loss;
  double sum;
} memory, before, expected;
int same, different;

void print(const char* text) {
  for (; *text != 0; ++text) asm volatile("outb %0, $0xe9" : : "a"(*text));
}

void print(int number) {
  if (number > 9) print(number / 10);
  const char digit[2] = {static_cast<char>('0' + number % 10), 0};
  print(digit);
}

template <class Job>
void compare(const Job& job) {
  before = memory;
  run<Target::avx2>(job, kPlace);
  expected = memory;
  memory = before;
  run<Target::avx512>(job, kPlace);
  const double gap = memory.sum - expected.sum;  // the norm adds in an order of its own
  bool equal = gap * gap <= 1e-26 * expected.sum * expected.sum;
  bool changed = memory.sum != before.sum;
  const auto byte = [](const Memory& of, size_t at) {
    return reinterpret_cast<const char*>(&of)[at];
  };
  for (size_t at = 0; at < offsetof(Memory, sum); ++at) {
    equal &= byte(memory, at) == byte(expected, at);
    changed |= byte(memory, at) != byte(before, at);
  }
  if (!equal || !changed) {
    print(same + different);
    print(equal ? " wrote nothing: " : " differs: ");
    print(__PRETTY_FUNCTION__);
    print("\n");
  }
  ++(equal && changed ? same : different);
}

Span random_span(int array, DType dtype) {
  static uint32_t state = 1;
  static float values[kSize];
  for (int index = 0; index < kSize; ++index) {
    state = state * 1664525 + 1013904223;
    const float uniform = static_cast<float>(static_cast<int32_t>(state)) * 0x1p-30F;
    values[index] = index / kGroup == 3 ? 0 : uniform * (array == 4 ? uniform : uniform * uniform);
  }
  const Span span{memory.arrays[array], kSize, dtype};
  compare(Copy{kGroups, 1, false, {1, {kGroups}, {{{values, kSize - 5, DType::fp32}, span}}}});
  return span;
}

void compare_all(DType dtype, int bits) {
  static const int32_t order = 0;
  const Span a = random_span(0, dtype), b = random_span(1, dtype);
  const Rows<Message> peer{{memory.messages[0], kGroups, bits}, 0, 1};
  const Rows<Message> out{{memory.messages[1], kGroups, bits}, 0, 1};
  const Rows<Message> error{{memory.messages[2], kGroups, 8}, 0, 1};
  const Quantize quantize{kGroups, {a, {b, 0, 1}, peer}, &order, 1, out};
  compare(Encode{kGroups, a, {}, peer.first});
  compare(Encode{kGroups, a, b, peer.first});
  compare(quantize);
  compare(Quantize{kGroups, {a, {}, {}}, &order, 1, out});
  compare(Compensate{quantize, error, 0.8F, 0.2F, 0.5F});
  compare(Accumulate{kGroups, quantize.sum, 0, b, 0.3F, true});
  compare(Decode{kGroups, out, b, true});
  compare(Fingerprint{kGroups, a, memory.hashes});
  compare(SquaredNorm{1, kGroups, a, &memory.sum});
  for (int formula = 0; formula < 3; ++formula) {
    const Span positive = random_span(4, DType::fp32), signed_state = random_span(3, DType::fp32);
    const Segment segment{random_span(2, DType::fp32),
                          a,
                          {formula == 2 ? positive : signed_state, positive},
                          b,
                          {0.1F, 0.01F, 0.99F, 1e-5F, 0.1F, 0.05F, 0.95F, 2}};
    compare(Step{kGroups, static_cast<Formula>(formula), 0.5F, {1, {kGroups}, {segment}}});
    CompactSegment compact{segment, {}, 7};
    for (int index = 0; index < 2; ++index) {
      compact.codes[index] = {memory.codes[index], memory.scales[index],
                              index == 1 || formula == 2};
      compare(Recode{kGroups, true, segment.state[index], compact.codes[index]});
    }
    compare(CompactStep{kGroups, static_cast<Formula>(formula), 0.5F, {1, {kGroups}, {compact}}});
    compact = {segment, {}, 7};
    compact.floats.weights = b;
    compact.floats.copy = {};
    compare(CompactStep{kGroups, static_cast<Formula>(formula), 0.5F, {1, {kGroups}, {compact}}});
  }
}

void compare_loss(DType dtype) {
  static const int64_t label = 200;
  static const float weight = 3;
  Span logits = random_span(0, dtype);
  logits.size -= 7;
  const Tile tile{{logits, 0, 1}, &label, -100, 1, memory.exponentials};
  compare(SumParts{1, tile});
  compare(FindLosses{1, tile, &memory.loss});
  compare(WriteGradient{1, tile, &weight});
}

}  // namespace

extern "C" __attribute__((section(".entry"))) void _start() {
  for (int dtype = 0; dtype < 3; ++dtype) {
    compare_loss(static_cast<DType>(dtype));
    for (int bits = 2; bits <= 5; ++bits)
      compare_all(static_cast<DType>(dtype), bits == 5 ? 8 : bits);
  }
  print("same: ");
  print(same);
  print(", different: ");
  print(different);
  print("\n");
}

}  // namespace zeropp
