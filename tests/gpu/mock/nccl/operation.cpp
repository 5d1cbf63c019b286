#include "nccl/operation.h"

#include <algorithm>
#include <deque>
#include <functional>

#include "device/report.h"

namespace mock {
namespace {

using SpansByPeer = std::vector<std::vector<Span>>;

float from_bf16(uint16_t bits) { return __builtin_bit_cast(float, uint32_t{bits} << 16); }

// Rounds to the nearest, and ties to even.
uint16_t to_bf16(float value) {
  if (value != value) return 0x7fc0;
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename T, typename Add>
void add_elements(Span total, const char* part, Add add) {
  T* totals = reinterpret_cast<T*>(total.start);
  const T* parts = reinterpret_cast<const T*>(part);
  for (size_t index = 0; index < total.bytes / sizeof(T); index++) totals[index] = add(totals[index], parts[index]);
}

// As in a ring, bf16 is rounded after each addition.
void add_to(Span total, const char* part, NcclType type) {
  const auto add_bf16 = [](uint16_t left, uint16_t right) { return to_bf16(from_bf16(left) + from_bf16(right)); };
  if (type == NcclType::u8) add_elements<uint8_t>(total, part, std::plus<>());
  if (type == NcclType::f16) add_elements<_Float16>(total, part, std::plus<>());
  if (type == NcclType::f32) add_elements<float>(total, part, std::plus<>());
  if (type == NcclType::f64) add_elements<double>(total, part, std::plus<>());
  if (type == NcclType::bf16) add_elements<uint16_t>(total, part, add_bf16);
}

std::string in_words(const Signature& signature) {
  const std::string root = signature.root < 0 ? "" : text(" with root ", signature.root);
  return text(signature.name, " of ", signature.count, " elements of type ", static_cast<int>(signature.type), root);
}

Span bytes_of(const Signature& signature) {
  return {reinterpret_cast<char*>(const_cast<Signature*>(&signature)), sizeof signature};
}

Links::Outcome compare_signatures(const std::vector<Operation>& operations, const Links& links, int num_ranks,
                                  const std::atomic<bool>& is_cancelled) {
  struct Comparison {
    int peer;
    Signature own;
    Signature theirs;
  };
  std::deque<Comparison> comparisons;
  SpansByPeer outgoing(num_ranks);
  SpansByPeer incoming(num_ranks);
  for (const Operation& operation : operations) {
    for (const Message& message : operation.sent) outgoing[message.peer].push_back(bytes_of(operation.signature));
    for (const Message& message : operation.received) {
      comparisons.push_back({message.peer, operation.signature, {}});
      incoming[message.peer].push_back(bytes_of(comparisons.back().theirs));
    }
  }
  const Links::Outcome outcome = links.exchange(outgoing, incoming, is_cancelled);
  if (outcome != Links::Outcome::done) return outcome;
  for (const auto& [peer, own, theirs] : comparisons) {
    if (in_words(own) == in_words(theirs)) continue;
    fail(text("ranks disagree: this one runs ", in_words(own), ", and rank ", peer, " runs ", in_words(theirs)));
  }
  return outcome;
}

}  // namespace

size_t element_bytes(NcclType type) {
  switch (type) {
    case NcclType::f32:
      return 4;
    case NcclType::f64:
      return 8;
    case NcclType::u8:
      return 1;
    case NcclType::f16:
    case NcclType::bf16:
      return 2;
  }
  return 0;
}

Links::Outcome run_operations(const std::vector<Operation>& operations, const Links& links, int num_ranks,
                              const std::atomic<bool>& is_cancelled) {
  Links::Outcome outcome = compare_signatures(operations, links, num_ranks, is_cancelled);
  if (outcome != Links::Outcome::done) return outcome;

  // An operation may be in place, so nothing is overwritten until all has been sent.
  std::deque<std::vector<char>> buffers;
  SpansByPeer outgoing(num_ranks);
  SpansByPeer incoming(num_ranks);
  for (const Operation& operation : operations) {
    for (const Message& message : operation.sent) outgoing[message.peer].push_back(message.span);
    for (const Message& message : operation.received) {
      incoming[message.peer].push_back({buffers.emplace_back(message.span.bytes).data(), message.span.bytes});
    }
  }
  outcome = links.exchange(outgoing, incoming, is_cancelled);
  if (outcome != Links::Outcome::done) return outcome;

  for (const Operation& operation : operations) {
    for (const Message& message : operation.received) {
      const std::vector<char>& buffer = buffers.front();
      if (operation.sums && message.peer > 0) {
        add_to(message.span, buffer.data(), operation.signature.type);
      } else {
        std::copy(buffer.begin(), buffer.end(), message.span.start);
      }
      buffers.pop_front();
    }
  }
  return outcome;
}

}  // namespace mock
