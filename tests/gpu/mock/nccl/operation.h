// One call of NCCL, as the bytes that it sends to each rank and takes from each.
#pragma once

#include <string>
#include <vector>

#include "device/address.h"
#include "nccl/links.h"

namespace mock {

// The values of ncclDataType_t that the mock knows.
enum class NcclType { u8 = 1, f16 = 6, f32 = 7, f64 = 8, bf16 = 9 };

// Zero for any other type.
size_t element_bytes(NcclType type);

// What both ends of a message must agree on. A real NCCL would hang, or give wrong values.
struct Signature {
  char name[24];
  size_t count;
  NcclType type;
  int root;
};

struct Message {
  int peer;
  // It is empty where a collective has nothing for the peer, so that the signatures are still compared.
  Span span;
};

struct Operation {
  Signature signature;
  std::vector<Message> sent;
  std::vector<Message> received;
  // Whether the received messages are added up. They then all have the same span.
  bool sums;
};

// Runs the operations of one group together. Sums are in the order of the ranks, so every rank gets the same bits.
Links::Outcome run_operations(const std::vector<Operation>& operations, const Links& links, int num_ranks,
                              const std::atomic<bool>& is_cancelled);

}  // namespace mock
