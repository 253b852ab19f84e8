// The native half of zeropp/ops/step.py.
#include <vector>

#include "adam/jobs.h"
#include "common/launch.h"

namespace zeropp {
namespace {

// `pair` is (codes, scales).
Codes codes_of(const Call& call, py::handle pair, int64_t size, bool squares) {
  const auto [first, second] = pair.cast<std::tuple<py::handle, py::handle>>();
  const Tensor codes = call.tensor(first, "The codes");
  const Span scales = call.tensor(second, "The scales").floats();
  require(codes.size() == size && scales.size == whole_groups(size, "The size of coded state") &&
              scales.dtype == DType::bf16,
          "{} values take as many codes, and a bfloat16 scale for each group.", size);
  return {static_cast<uint8_t*>(codes.integers(DLTensor::kUnsigned, 8, kMessageAlignment)),
          static_cast<uint16_t*>(scales.data), squares};
}

// `tensors` is (weights, grad, state, copy), all of one size. The copy may be None.
CompactSegment whole_segment(const Call& call, py::handle tensors, Formula formula) {
  const auto [weights, grad, state, copy] =
      tensors.cast<std::tuple<py::handle, py::handle, py::list, py::handle>>();
  const size_t states = formula == Formula::adam ? 2 : 1;
  require(state.size() == states, "This rule keeps {} state tensors, not {}.", states,
          state.size());
  CompactSegment compact{};
  Segment& whole = compact.floats;
  whole.weights = call.tensor(weights, "The weights").floats();
  const auto alike = [&](py::handle capsule, const char* name) {
    const Span span = call.tensor(capsule, name).floats();
    require(span.size == whole.weights.size, "{} has {} elements, but the weights have {}.", name,
            span.size, whole.weights.size);
    return span;
  };
  whole.grad = alike(grad, "The gradient");
  for (size_t index = 0; index < states; ++index) {
    if (py::isinstance<py::tuple>(state[index])) {
      const bool squares = index == 1 || formula == Formula::adagrad;
      compact.codes[index] = codes_of(call, state[index], whole.weights.size, squares);
    } else {
      whole.state[index] = alike(state[index], "The optimizer's state");
    }
  }
  require((compact.codes[0].scales == nullptr) == (compact.codes[states - 1].scales == nullptr),
          "Either all of the optimizer's state is coded, or none of it.");
  if (!copy.is_none()) whole.copy = alike(copy, "copy");
  return compact;
}

Coefficients coefficients_of(const py::tuple& numbers) {
  const auto at = [&](size_t index) { return numbers[index].cast<float>(); };
  return {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
}

// Each of `ranges` is (index into buffers, offset, length, coefficients, seed). With a seed, what
// is narrower than fp32 is rounded stochastically.
void step(const Call::Where& where, int formula, const py::list& buffers, const py::list& ranges,
          float grad_scale) {
  const Call call(where);
  require(formula >= 0 && formula <= static_cast<int>(Formula::adagrad), "There is no formula {}.",
          formula);
  Step plain{0, static_cast<Formula>(formula), grad_scale, {}};
  CompactStep compact{0, plain.formula, grad_scale, {}};
  std::vector<CompactSegment> wholes;
  for (const py::handle tensors : buffers) {
    wholes.push_back(whole_segment(call, tensors, plain.formula));
  }

  std::vector<std::pair<CompactSegment, bool>> segments;  // all are checked before any is stepped
  for (const py::handle range : ranges) {
    const auto [buffer, offset, length, numbers, seed] =
        range.cast<std::tuple<size_t, int64_t, int64_t, py::tuple, py::handle>>();
    CompactSegment segment = wholes.at(buffer);
    Segment& part = segment.floats;
    part.weights = slice(part.weights, offset, length, "master");
    for (Span* span : {&part.grad, &part.state[0], &part.state[1], &part.copy}) {
      if (span->size > 0) *span = slice(*span, offset, length, "master");
    }
    for (Codes& codes : segment.codes) {
      if (codes.codes == nullptr) continue;
      require(!seed.is_none(), "A segment of coded state needs a seed.");
      codes.scales += whole_groups(offset, "The offset of coded state");
      codes.codes += offset;
    }
    part.coefficients = coefficients_of(numbers);
    if (!seed.is_none()) segment.seed = seed.cast<uint32_t>();
    segments.emplace_back(segment, !seed.is_none());
  }
  for (const auto& [segment, is_compact] : segments) {
    if (is_compact) {
      call.append(compact, segment, segment.floats.weights.size);
    } else {
      call.append(plain, segment.floats, segment.floats.weights.size);
    }
  }
  call.launch(plain);
  call.launch(compact);
}

void recode(const Call::Where& where, py::handle values, py::handle pair, bool squares,
            bool encodes) {
  const Call call(where);
  const Span span = call.tensor(values, "values").floats();
  const Codes codes = codes_of(call, pair, span.size, squares);
  call.launch(Recode{groups_covering(span.size), encodes, span, codes});
}

void squared_norm(const Call::Where& where, py::handle values, py::handle partials) {
  const Call call(where);
  const Span source = call.tensor(values, "values").floats();
  const Tensor out = call.tensor(partials, "partials");
  const uint32_t items = checked_items(out.size());
  require(items > 0, "partials is empty.");
  const uint32_t groups_each = (groups_covering(source.size) + items - 1) / items;
  call.launch(SquaredNorm{items, groups_each, source, out.doubles()});
}

}  // namespace
}  // namespace zeropp

PYBIND11_MODULE(ZPP_MODULE, module) {
  module.def("step", zeropp::step);
  module.def("recode", zeropp::recode);
  module.def("squared_norm", zeropp::squared_norm);
}
