// The native half of zeropp/ops/step.py.
#include <vector>

#include "adam/jobs.h"
#include "common/launch.h"

namespace zeropp {
namespace {

// `tensors` is (weights, grad, state, copy), all of one size. The copy may be None.
Segment whole_segment(const Call& call, py::handle tensors, size_t states) {
  const auto [weights, grad, state, copy] =
      tensors.cast<std::tuple<py::handle, py::handle, py::list, py::handle>>();
  require(state.size() == states, "This rule keeps {} state tensors, not {}.", states,
          state.size());
  Segment whole{};
  whole.weights = call.tensor(weights, "The weights").floats();
  const auto alike = [&](py::handle capsule, const char* name) {
    const Span span = call.tensor(capsule, name).floats();
    require(span.size == whole.weights.size, "{} has {} elements, but the weights have {}.", name,
            span.size, whole.weights.size);
    return span;
  };
  whole.grad = alike(grad, "The gradient");
  for (size_t index = 0; index < states; ++index) {
    whole.state[index] = alike(state[index], "The optimizer's state");
  }
  if (!copy.is_none()) whole.copy = alike(copy, "copy");
  return whole;
}

Coefficients coefficients_of(const py::tuple& numbers) {
  const auto at = [&](size_t index) { return numbers[index].cast<float>(); };
  return {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
}

// Each of `ranges` is (index into buffers, offset, length, coefficients).
void step(const Call::Where& where, int formula, const py::list& buffers, const py::list& ranges,
          float grad_scale) {
  const Call call(where);
  require(formula >= 0 && formula <= static_cast<int>(Formula::adagrad), "There is no formula {}.",
          formula);
  Step job{0, static_cast<Formula>(formula), grad_scale, {}};
  std::vector<Segment> wholes;
  for (const py::handle tensors : buffers) {
    wholes.push_back(whole_segment(call, tensors, job.formula == Formula::adam ? 2 : 1));
  }

  std::vector<Segment> segments;  // all are checked before any is stepped
  for (const py::handle range : ranges) {
    const auto [buffer, offset, length, numbers] =
        range.cast<std::tuple<size_t, int64_t, int64_t, py::tuple>>();
    Segment part = wholes.at(buffer);
    part.weights = slice(part.weights, offset, length, "master");
    for (Span* span : {&part.grad, &part.state[0], &part.state[1], &part.copy}) {
      if (span->size > 0) *span = slice(*span, offset, length, "master");
    }
    part.coefficients = coefficients_of(numbers);
    segments.push_back(part);
  }
  for (const Segment& segment : segments) call.append(job, segment, segment.weights.size);
  call.launch(job);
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
  module.def("squared_norm", zeropp::squared_norm);
}
