// The native half of zeropp/ops/partition.py.
#include <vector>

#include "common/launch.h"
#include "partition_gather/jobs.h"

namespace zeropp {
namespace {

// With `fill`, what no tensor covers becomes zero.
void copy(const Call::Where& where, const py::list& tensors, const py::list& offsets,
          py::handle out, float scale, bool add, bool fill) {
  const Call call(where);
  const Span flat = call.tensor(out, "out").floats();
  require(tensors.size() == offsets.size(), "There are {} tensors but {} offsets.", tensors.size(),
          offsets.size());

  // All are checked before any is copied. An empty first piece stands for the gap at the start.
  std::vector<Piece> pieces{{{nullptr, 0, flat.dtype}, slice(flat, 0, 0, "out")}};
  int64_t end = 0;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Span source = call.tensor(tensors[index], "Each tensor").floats();
    const auto offset = offsets[index].cast<int64_t>();
    const Span target = slice(flat, offset, source.size, "out");
    if (source.size == 0) continue;
    require(offset >= end, "A tensor starts at {}, before the last one ends at {}.", offset, end);
    if (fill) pieces.back().target.size += offset - end;
    pieces.push_back({source, target});
    end = offset + source.size;
  }
  if (fill) pieces.back().target.size += flat.size - end;

  Copy job{0, scale, add, {}};
  for (const Piece& piece : pieces) call.append(job, piece, piece.target.size);
  call.launch(job);
}

void encode(const Call::Where& where, py::handle values, py::handle out, int bits,
            py::handle base) {
  const Call call(where);
  const Span source = call.tensor(values, "values").floats();
  const Span replica = base.is_none() ? Span{} : call.tensor(base, "base").floats();
  require(base.is_none() || replica.size == source.size, "base has {} elements, but values has {}.",
          replica.size, source.size);
  const uint32_t groups = whole_groups(source.size, "The size of values");
  const Message message = call.tensor(out, "out").message(groups, bits, 1);
  if (bits == 1) return call.launch(EncodeSigns{groups, source, replica, message});
  call.launch(Encode{groups, source, replica, message});
}

void land(const Call::Where& where, py::handle messages, int own, int bits, py::handle weights,
          py::handle anchor, py::handle copy) {
  const Call call(where);
  const Span master = call.tensor(weights, "weights").floats();
  const Span shared = call.tensor(anchor, "anchor").floats();
  const Span narrow = copy.is_none() ? Span{} : call.tensor(copy, "copy").floats();
  require(shared.size == master.size && (copy.is_none() || narrow.size == master.size),
          "The anchor and the copy must have the {} elements of the weights.", master.size);
  const uint32_t groups = whole_groups(master.size, "The size of weights");
  const Rows<Message> rows = call.tensor(messages, "messages").message_rows(groups, bits, 1);
  require(own >= 0 && own < rows.count, "There are {} messages, and none is {}.", rows.count, own);
  call.launch(Land{groups, rows, own, master, shared, narrow});
}

void decode(const Call::Where& where, py::handle messages, py::handle out, int bits, bool add) {
  const Call call(where);
  const Tensor rows = call.tensor(messages, "messages");
  const Span target = call.tensor(out, "out").floats();
  const uint32_t items = whole_groups(target.size, "The size of out");
  const int count = rows.row_count();
  if (items == 0 && count == 0) return;
  require(count > 0 && items % count == 0, "out has {} groups, which {} messages do not share.",
          items, count);
  call.launch(Decode{items, rows.message_rows(items / count, bits), target, add});
}

void fingerprint(const Call::Where& where, py::handle values, py::handle out) {
  const Call call(where);
  const Span source = call.tensor(values, "values").floats();
  const Tensor hashes = call.tensor(out, "out");
  const uint32_t groups = groups_covering(source.size);
  require(hashes.size() == groups, "out has {} elements, but values has {} groups.", hashes.size(),
          groups);
  call.launch(Fingerprint{groups, source, hashes.ints()});
}

}  // namespace
}  // namespace zeropp

PYBIND11_MODULE(ZPP_MODULE, module) {
  module.def("copy", zeropp::copy);
  module.def("encode", zeropp::encode);
  module.def("decode", zeropp::decode);
  module.def("land", zeropp::land);
  module.def("fingerprint", zeropp::fingerprint);
  module.def("instruction_set", zeropp::instruction_set);
}
