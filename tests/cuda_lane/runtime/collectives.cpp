// NCCL's collectives, send and receive: what each sends to whom, and does with what it gets.
#include "arithmetic.h"
#include "communicator.h"
#include "runtime.h"

namespace stand_in {
namespace {

// One call of NCCL's, over buffers made of rows of `count` elements.
class Request {
 public:
  Request(const char* function, size_t count, ncclDataType_t type, ncclComm_t comm,
          cudaStream_t stream)
      : size(comm->peers.size()),
        rank(comm->peers.rank()),
        function_(function),
        arguments_(std::to_string(count) + " " + name_of(type)),
        row_bytes_(count * size_of(type)),
        comm_(comm),
        stream_(stream) {
    comm->peers.check();
  }

  const int size, rank;

  // Another argument that must be the same on every rank.
  void agree_on(const std::string& argument) { arguments_ += ", " + argument; }

  void reads(const void* buffer, int rows) { use(buffer, rows, Use::read); }
  void writes(const void* buffer, int rows) { use(buffer, rows, Use::write); }

  // These bytes are read only when the call's turn comes.
  [[nodiscard]] std::string_view row(const void* buffer, int index = 0) const {
    return {static_cast<const char*>(buffer) + index * row_bytes_, row_bytes_};
  }

  // `data_for(peer)` is what goes to each rank.
  void with_everyone(const std::function<std::string_view(int)>& data_for,
                     const std::function<void(const Received&)>& finish) const {
    if (cards_are_idle()) return submit({});
    std::map<int, std::string_view> data;
    for (int peer = 0; peer < size; ++peer) data[peer] = data_for(peer);
    send(Role::collective, function_ + "(" + arguments_ + ")", data, finish);
  }

  void with_one(int peer, Role role, std::string_view data,
                const std::function<void(const Received&)>& finish) const {
    if (peer < 0 || peer >= size) throw NcclError(ncclInvalidArgument, "there is no such rank");
    if (cards_are_idle()) return submit({});
    send(role, "(" + arguments_ + ")", {{peer, data}}, finish);
  }

 private:
  void send(Role role, const std::string& signature, const std::map<int, std::string_view>& data,
            const std::function<void(const Received&)>& finish) const {
    const auto messages = [=] {
      std::map<int, Message> made;
      for (const auto& [peer, bytes] : data) made[peer] = {role, signature, std::string(bytes)};
      return made;
    };
    submit({comm_, stream_, spans_, messages, finish});
  }

  void use(const void* buffer, int rows, Use use) {
    const Residence residence = residence_of(buffer);
    if (row_bytes_ > 0 &&
        (residence.type != cudaMemoryTypeDevice || residence.card != comm_->card)) {
      const std::string text = function_ + " was given memory that is not on its card";
      report_fault(text);
      throw NcclError(ncclInvalidArgument, text);
    }
    spans_.emplace_back(buffer, rows * row_bytes_, use);
    record_queued_access(spans_.back(), stream_, function_.c_str());
  }

  std::string function_, arguments_;
  size_t row_bytes_;
  ncclComm_t comm_;
  cudaStream_t stream_;
  std::vector<Span> spans_;
};

// Writes whatever was received to `out`, in the order of the ranks.
auto concatenate_into(void* out) {
  return [out](const Received& received) {
    char* next = static_cast<char*>(out);
    for (const std::string& data : received) next += data.copy(next, data.size());
  };
}

auto reduce_into(void* out, int last, ncclDataType_t type, ncclRedOp_t op) {
  return [=](const Received& terms) { reduce(terms, last, type, op, out); };
}

void keep_nothing(const Received&) {}

}  // namespace

extern "C" {

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return guarded([&] {
    Request request("ncclAllGather", count, type, comm, stream);
    request.reads(in, 1);
    request.writes(out, request.size);
    request.with_everyone([&](int) { return request.row(in); }, concatenate_into(out));
  });
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return guarded([&] {
    Request request("ncclAlltoAll", count, type, comm, stream);
    request.reads(in, request.size);
    request.writes(out, request.size);
    request.with_everyone([&](int peer) { return request.row(in, peer); }, concatenate_into(out));
  });
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return guarded([&] {
    Request request("ncclReduceScatter", count, type, comm, stream);
    request.agree_on(name_of(op));
    request.reads(in, request.size);
    request.writes(out, 1);
    request.with_everyone([&](int peer) { return request.row(in, peer); },
                          reduce_into(out, request.rank, type, op));
  });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return guarded([&] {
    Request request("ncclAllReduce", count, type, comm, stream);
    request.agree_on(name_of(op));
    request.reads(in, 1);
    request.writes(out, 1);
    // Every rank sums in one order, since NCCL gives them all the same bits.
    request.with_everyone([&](int) { return request.row(in); }, reduce_into(out, 0, type, op));
  });
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return guarded([&] {
    Request request("ncclReduce", count, type, comm, stream);
    request.agree_on(name_of(op) + ", to rank " + std::to_string(root));
    request.reads(in, 1);
    if (request.rank == root) request.writes(out, 1);
    // The other ranks receive empty terms, and so write nothing.
    request.with_everyone([&](int peer) { return peer == root ? request.row(in) : ""; },
                          reduce_into(out, root, type, op));
  });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return guarded([&] {
    Request request("ncclBroadcast", count, type, comm, stream);
    request.agree_on("from rank " + std::to_string(root));
    const bool sends = request.rank == root;
    if (sends) request.reads(in, 1);
    if (!sends || in != out) request.writes(out, 1);
    request.with_everyone([&](int) { return sends ? request.row(in) : ""; }, concatenate_into(out));
  });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return guarded([&] {
    Request request("ncclSend", count, type, comm, stream);
    request.reads(in, 1);
    request.with_one(peer, Role::send, request.row(in), keep_nothing);
  });
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return guarded([&] {
    Request request("ncclRecv", count, type, comm, stream);
    request.writes(out, 1);
    request.with_one(peer, Role::receive, "", concatenate_into(out));
  });
}

}  // extern "C"
}  // namespace stand_in
