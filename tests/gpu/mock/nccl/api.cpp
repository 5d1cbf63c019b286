// NCCL's functions, for ranks that are processes on one machine. The only reduction is the sum.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <utility>

#include "device/memory.h"
#include "driver/calls.h"
#include "nccl/communicator.h"

using namespace mock;

namespace {

// NCCL 2.28.9, which the wheel ships.
constexpr int NCCL_VERSION_NUMBER = 22809;
constexpr int NO_ROOT = -1;

enum class Reduction { sum = 0 };

struct UniqueId {
  char name[128];
};

struct Misuse : std::runtime_error {
  Misuse(NcclStatus status, const std::string& cause) : std::runtime_error("NCCL: " + cause), status(status) {}

  NcclStatus status;
};

// What the calling thread has asked for since its outermost ncclGroupStart.
struct OpenGroup {
  int depth = 0;
  Communicator* communicator = nullptr;
  Stream* stream = nullptr;
  std::vector<Operation> operations;
};

thread_local OpenGroup open_group;

template <typename Body>
NcclStatus nccl_call(Body body) {
  try {
    return driver_call(body) == Status::success ? NcclStatus::success : NcclStatus::cuda_error;
  } catch (const Misuse& error) {
    warn(error.what());
    return error.status;
  }
}

void launch_group() {
  OpenGroup group = std::exchange(open_group, {});
  if (!group.operations.empty()) group.communicator->queue(*group.stream, std::move(group.operations));
}

// Puts one operation together, and checks its arguments.
class OperationBuilder {
 public:
  OperationBuilder(const char* name, size_t count, NcclType type, int root, Communicator& communicator)
      : communicator_(communicator),
        bytes_(count * element_bytes(type)),
        operation_{{{}, count, type, root}, {}, {}, false} {
    std::snprintf(operation_.signature.name, sizeof operation_.signature.name, "%s", name);
    if (communicator.is_aborted()) fail(text(name, " was called on a communicator that has been aborted"));
    if (element_bytes(type) == 0) throw Misuse(NcclStatus::invalid_argument, "the mock takes bytes and floats");
    if (root != NO_ROOT) check_rank(root);
  }

  // The `index`th run of `count` elements at `buffer`.
  Span share(const void* buffer, int index = 0) const {
    if (bytes_ == 0) return {};
    const char* start = static_cast<const char*>(buffer) + index * bytes_;
    return require_allocated(start, bytes_, communicator_.device, operation_.signature.name);
  }

  void send(int peer, Span span) { operation_.sent.push_back({check_rank(peer), span}); }

  void receive(int peer, Span span) { operation_.received.push_back({check_rank(peer), span}); }

  void reduce_with(Reduction reduction) {
    if (reduction != Reduction::sum) throw Misuse(NcclStatus::invalid_argument, "the mock only sums");
    operation_.sums = true;
  }

  void queue(Stream* handle) {
    Stream& stream = stream_of_handle(handle);
    if (stream.device != communicator_.device) throw CudaError(Status::invalid_handle, "the stream is of another GPU");
    if (open_group.communicator && (open_group.communicator != &communicator_ || open_group.stream != &stream)) {
      throw Misuse(NcclStatus::invalid_usage, "the mock's groups have one communicator and one stream");
    }
    open_group.communicator = &communicator_;
    open_group.stream = &stream;
    open_group.operations.push_back(std::move(operation_));
    if (open_group.depth == 0) launch_group();
  }

 private:
  int check_rank(int rank) const {
    if (rank < 0 || rank >= communicator_.size) throw Misuse(NcclStatus::invalid_argument, text("no rank ", rank));
    return rank;
  }

  Communicator& communicator_;
  const size_t bytes_;
  Operation operation_;
};

// NCCL allows buffers to overlap only where the smaller is exactly the rank's own share of the larger.
void check_in_place(Span smaller, Span own_share, Span share) {
  if (smaller.overlaps(share) && smaller.start != own_share.start) {
    fail("a collective's buffers overlap, but not in place");
  }
}

}  // namespace

extern "C" {

NcclStatus ncclGetVersion(int* version) {
  return nccl_call([&] { *version = NCCL_VERSION_NUMBER; });
}

const char* ncclGetErrorString(NcclStatus status) {
  switch (status) {
    case NcclStatus::success:
      return "no error";
    case NcclStatus::cuda_error:
      return "unhandled cuda error";
    case NcclStatus::invalid_argument:
      return "invalid argument";
    case NcclStatus::invalid_usage:
      return "invalid usage";
    case NcclStatus::remote_error:
      return "remote process exited or there was a network error";
  }
  return "unknown result code";
}

NcclStatus ncclGetUniqueId(UniqueId* id) {
  return nccl_call(
      [&] { std::snprintf(id->name, sizeof id->name, "mock-nccl-%d-%x", getpid(), std::random_device()()); });
}

NcclStatus ncclCommInitRank(Communicator** communicator, int size, UniqueId id, int rank) {
  return nccl_call([&] {
    if (rank < 0 || rank >= size) throw Misuse(NcclStatus::invalid_argument, text("no rank ", rank));
    *communicator = new Communicator(id.name, rank, size, require_context());
  });
}

NcclStatus ncclCommAbort(Communicator* communicator) {
  return nccl_call([&] { communicator->abort(); });
}

NcclStatus ncclCommGetAsyncError(Communicator* communicator, NcclStatus* error) {
  return nccl_call([&] { *error = communicator->asynchronous_error(); });
}

NcclStatus ncclGroupStart() {
  return nccl_call([] { open_group.depth++; });
}

NcclStatus ncclGroupEnd() {
  return nccl_call([] {
    if (open_group.depth == 0) throw Misuse(NcclStatus::invalid_usage, "no group has been started");
    if (--open_group.depth == 0) launch_group();
  });
}

NcclStatus ncclAllReduce(const void* input, void* output, size_t count, NcclType type, Reduction reduction,
                         Communicator* communicator, Stream* stream) {
  return nccl_call([&] {
    OperationBuilder operation("ncclAllReduce", count, type, NO_ROOT, *communicator);
    operation.reduce_with(reduction);
    for (int peer = 0; peer < communicator->size; peer++) {
      operation.send(peer, operation.share(input));
      operation.receive(peer, operation.share(output));
    }
    operation.queue(stream);
  });
}

NcclStatus ncclReduce(const void* input, void* output, size_t count, NcclType type, Reduction reduction, int root,
                      Communicator* communicator, Stream* stream) {
  return nccl_call([&] {
    OperationBuilder operation("ncclReduce", count, type, root, *communicator);
    operation.reduce_with(reduction);
    for (int peer = 0; peer < communicator->size; peer++) {
      operation.send(peer, peer == root ? operation.share(input) : Span{});
      operation.receive(peer, communicator->rank == root ? operation.share(output) : Span{});
    }
    operation.queue(stream);
  });
}

NcclStatus ncclBroadcast(const void* input, void* output, size_t count, NcclType type, int root,
                         Communicator* communicator, Stream* stream) {
  return nccl_call([&] {
    OperationBuilder operation("ncclBroadcast", count, type, root, *communicator);
    const bool is_root = communicator->rank == root;
    // In place, the root only reads.
    const bool keeps_own = is_root && input == output;
    for (int peer = 0; peer < communicator->size; peer++) {
      operation.send(peer, is_root && !(keeps_own && peer == root) ? operation.share(input) : Span{});
      operation.receive(peer, peer == root && !keeps_own ? operation.share(output) : Span{});
    }
    operation.queue(stream);
  });
}

NcclStatus ncclReduceScatter(const void* input, void* output, size_t count, NcclType type, Reduction reduction,
                             Communicator* communicator, Stream* stream) {
  return nccl_call([&] {
    OperationBuilder operation("ncclReduceScatter", count, type, NO_ROOT, *communicator);
    operation.reduce_with(reduction);
    for (int peer = 0; peer < communicator->size; peer++) {
      check_in_place(operation.share(output), operation.share(input, communicator->rank), operation.share(input, peer));
      operation.send(peer, operation.share(input, peer));
      operation.receive(peer, operation.share(output));
    }
    operation.queue(stream);
  });
}

NcclStatus ncclAllGather(const void* input, void* output, size_t count, NcclType type, Communicator* communicator,
                         Stream* stream) {
  return nccl_call([&] {
    OperationBuilder operation("ncclAllGather", count, type, NO_ROOT, *communicator);
    const Span own = operation.share(input);
    const Span own_place = operation.share(output, communicator->rank);
    for (int peer = 0; peer < communicator->size; peer++) {
      check_in_place(own, own_place, operation.share(output, peer));
      // In place, a rank only reads its own share.
      if (peer == communicator->rank && own.start == own_place.start) continue;
      operation.send(peer, own);
      operation.receive(peer, operation.share(output, peer));
    }
    operation.queue(stream);
  });
}

NcclStatus ncclSend(const void* input, size_t count, NcclType type, int peer, Communicator* communicator,
                    Stream* stream) {
  return nccl_call([&] {
    OperationBuilder operation("ncclSend or ncclRecv", count, type, NO_ROOT, *communicator);
    operation.send(peer, operation.share(input));
    operation.queue(stream);
  });
}

NcclStatus ncclRecv(void* output, size_t count, NcclType type, int peer, Communicator* communicator, Stream* stream) {
  return nccl_call([&] {
    OperationBuilder operation("ncclSend or ncclRecv", count, type, NO_ROOT, *communicator);
    operation.receive(peer, operation.share(output));
    operation.queue(stream);
  });
}
}
