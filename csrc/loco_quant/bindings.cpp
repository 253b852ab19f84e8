// The native half of zeropp/ops/quant.py.
#include "common/launch.h"
#include "loco_quant/jobs.h"

namespace zeropp {
namespace {

// `received` is None or (rows, bits), with bits None for rows of floats.
Sum sum_of(const Call& call, py::handle values, py::handle received) {
  Sum sum{call.tensor(values, "values").floats(), {}, {}};
  const uint32_t groups = whole_groups(sum.own.size, "The size of values");
  if (received.is_none()) return sum;
  const auto [capsule, bits] = received.cast<std::pair<py::handle, py::handle>>();
  const Tensor rows = call.tensor(capsule, "received.rows");
  if (bits.is_none()) {
    sum.exact = rows.float_rows(sum.own.size);
  } else {
    sum.coded = rows.message_rows(groups, bits.cast<int>());
  }
  return sum;
}

// `feedback` is None or (error, beta, gain).
void quantize(const Call::Where& where, py::handle values, py::handle out, int bits, int64_t chunks,
              py::handle order, py::handle received, py::handle feedback) {
  const Call call(where);
  const Sum sum = sum_of(call, values, received);
  require(chunks > 0 && sum.own.size % chunks == 0, "{} values do not split into {} equal chunks.",
          sum.own.size, chunks);
  const uint32_t groups = whole_groups(sum.own.size / chunks, "The size of a chunk");
  const Tensor indices = call.tensor(order, "order");
  const auto rows_of = [&](py::handle capsule, const char* name, int row_bits) {
    const Rows<Message> rows = call.tensor(capsule, name).message_rows(groups, row_bits);
    require(rows.count == indices.size(), "{} has {} rows, but order has {} entries.", name,
            rows.count, indices.size());
    return rows;
  };
  const Rows<Message> messages = rows_of(out, "out", bits);
  const Quantize job{checked_items(int64_t{groups} * messages.count), sum, indices.ints(),
                     checked_items(chunks), messages};
  for (int row = 0; call.on_cpu() && row < messages.count; ++row) {
    require(job.order[row] >= 0 && job.order[row] < chunks,
            "order names chunk {}, but there are {} chunks.", job.order[row], chunks);
  }
  if (feedback.is_none()) return call.launch(job);

  const auto [error, beta, gain] = feedback.cast<std::tuple<py::handle, double, float>>();
  require(beta >= 0 && beta <= 1, "feedback.beta is {}, and must be from 0 to 1.", beta);
  require(gain >= 0 && gain <= std::numeric_limits<float>::max(),
          "feedback.gain is {}, and must be finite and not negative.", gain);
  call.launch(Compensate{job, rows_of(error, "feedback.error", 8), static_cast<float>(beta),
                         static_cast<float>(1 - beta), gain});
}

void accumulate(const Call::Where& where, py::handle values, py::handle out, py::handle received,
                int64_t start, float scale, bool add) {
  const Call call(where);
  const Sum sum = sum_of(call, values, received);
  const Span target = call.tensor(out, "out").floats();
  slice(sum.own, start, target.size, "values");
  call.launch(Accumulate{whole_groups(target.size, "The size of out"), sum,
                         whole_groups(start, "start"), target, scale, add});
}

}  // namespace
}  // namespace zeropp

PYBIND11_MODULE(ZPP_MODULE, module) {
  module.def("quantize", zeropp::quantize);
  module.def("accumulate", zeropp::accumulate);
}
