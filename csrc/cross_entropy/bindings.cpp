// The native half of zeropp/ops/loss.py.
#include "common/launch.h"
#include "cross_entropy/jobs.h"

namespace zeropp {
namespace {

float* fp32_values(const Call& call, py::handle capsule, const char* name, int64_t size) {
  const Span span = call.tensor(capsule, name).floats();
  require(span.dtype == DType::fp32 && span.size == size, "{} must be {} float32 values.", name,
          size);
  return static_cast<float*>(span.data);
}

Tile tile_of(const Call& call, py::handle logits, py::handle labels, int64_t ignore_index) {
  const Tensor matrix = call.tensor(logits, "logits"), targets = call.tensor(labels, "labels");
  const int64_t classes = matrix.size(1);
  const Rows<Span> rows = matrix.float_rows(classes);
  require(classes > 0 && classes <= 1 << 30, "logits has {} classes, and may have 1 to 2^30.",
          classes);
  require(rows.count < 2 || rows.stride >= classes * element_bytes(rows.first.dtype),
          "The rows of logits must not overlap.");
  require(targets.size() == rows.count, "There are {} labels for {} rows of logits.",
          targets.size(), rows.count);
  const auto* values =
      static_cast<const int64_t*>(targets.integers(DLTensor::kInt, 64, sizeof(int64_t)));
  // On a GPU the host would have to wait to see the labels, so the kernel checks them.
  for (int row = 0; call.on_cpu() && row < rows.count; ++row) {
    require(values[row] == ignore_index || (values[row] >= 0 && values[row] < classes),
            "A label is {}, but the logits have {} classes, and only {} is ignored. Check that "
            "the model's vocabulary covers the tokenizer's.",
            values[row], classes, ignore_index);
  }
  const uint32_t parts = (groups_covering(classes) + kPartGroups - 1) / kPartGroups;
  return {rows, values, ignore_index, parts, nullptr};
}

// With `weights`, the logits are overwritten by their gradient.
void cross_entropy(const Call::Where& where, py::handle logits, py::handle labels,
                   int64_t ignore_index, py::handle weights, py::handle losses,
                   py::handle scratch) {
  const Call call(where);
  Tile tile = tile_of(call, logits, labels, ignore_index);
  const int64_t rows = tile.logits.count;
  const uint32_t parts = checked_items(rows * tile.parts);
  tile.sums =
      reinterpret_cast<Exponentials*>(fp32_values(call, scratch, "scratch", 2 * (parts + rows)));
  float* out = fp32_values(call, losses, "losses", rows);
  const float* factors = weights.is_none() ? nullptr : fp32_values(call, weights, "weights", rows);

  call.launch(SumParts{parts, tile});
  call.launch(FindLosses{checked_items(rows), tile, out});
  if (factors != nullptr) call.launch(WriteGradient{parts, tile, factors});
}

}  // namespace
}  // namespace zeropp

PYBIND11_MODULE(ZPP_MODULE, module) { module.def("cross_entropy", zeropp::cross_entropy); }
