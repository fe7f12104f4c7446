// Reads all the bytes of many tensors on the CPU, for the guards, with the copy engine's threads.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "copy/objects.h"
#include "copy/python.h"
#include "copy/tensors.h"

namespace slurmft {

namespace py = pybind11;

constexpr size_t kRowBytes = 256;

// The bits of the exponents in a word of floats, or 0 for any other dtype.
inline uint64_t exponent_bits(const DlTensor& tensor) {
  constexpr uint8_t kFloat = 2, kBfloat = 4;
  if (tensor.lanes != 1) return 0;
  if (tensor.code == kBfloat && tensor.bits == 16) return 0x7F80'7F80'7F80'7F80;
  if (tensor.code == kFloat && tensor.bits == 16) return 0x7C00'7C00'7C00'7C00;
  if (tensor.code == kFloat && tensor.bits == 32) return 0x7F80'0000'7F80'0000;
  if (tensor.code == kFloat && tensor.bits == 64) return 0x7FF0'0000'0000'0000;
  return 0;
}

// Adding one to an exponent carries into the sign only if it is all ones, as in a NaN or infinity.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static bool all_finite(const char* data, size_t size, uint64_t exponents) {
  const uint64_t ones = exponents & ~(exponents << 1);
  uint64_t row[kRowBytes / 8] = {}, carries = 0, last = 0, word;
  size_t at = 0;
  for (; at + kRowBytes <= size; at += kRowBytes) {
    prefetch(data + at + kPrefetchBytes, kRowBytes);
#pragma GCC unroll 32
    for (size_t lane = 0; lane < kRowBytes / 8; ++lane) {
      std::memcpy(&word, data + at + 8 * lane, 8);
      row[lane] |= (word & exponents) + ones;
    }
  }
  for (const uint64_t lane : row) carries |= lane;
  for (; at + 8 <= size; at += 8) {
    std::memcpy(&word, data + at, 8);
    carries |= (word & exponents) + ones;
  }
  std::memcpy(&last, data + size - size % 8, size % 8);
  carries |= (last & exponents) + ones;
  return !(carries & (exponents + ones));
}

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static void add_rows(const uint32_t* words, size_t count, uint32_t* __restrict sums, size_t lanes) {
  constexpr size_t kUsual = kRowBytes / 4;  // With a known width, the sums stay in registers.
  if (lanes == kUsual) {
    uint32_t own[kUsual] = {};
    for (const uint32_t* row = words; row < words + count; row += kUsual) {
      prefetch(row + kPrefetchBytes / 4, kRowBytes);
#pragma GCC unroll 64
      for (size_t lane = 0; lane < kUsual; ++lane) own[lane] += row[lane];
    }
    std::memcpy(sums, own, sizeof own);
    return;
  }
  for (const uint32_t* row = words; row < words + count; row += lanes) {
    for (size_t lane = 0; lane < lanes; ++lane) sums[lane] += row[lane];
  }
}

// A tensor's memory, which its owner keeps alive.
struct Span {
  const char* data;
  size_t size;
};

// Calls `read` with the number of each span. The engine's threads begin during `meanwhile`.
template <class Read>
void scan(const std::vector<Span>& spans, PyEngine* engine, const py::object& meanwhile,
          const Read& read) {
  // Taking the GIL back from a busy thread can take longer than a short scan.
  constexpr size_t kShareBytes = 128 << 10, kLongBytes = 32 << 20;
  std::vector<size_t> starts;
  size_t total = 0;
  for (size_t at = 0, next = 0; at < spans.size(); total += spans[at++].size) {
    if (total < next) continue;
    starts.push_back(at);
    next = total + kShareBytes;
  }
  starts.push_back(spans.size());
  const auto job = std::make_shared<Job>(starts.size() - 1, [&](size_t share) {
    for (size_t at = starts[share]; at < starts[share + 1]; ++at) {
      if (at + 1 < starts[share + 1]) prefetch(spans[at + 1].data, spans[at + 1].size);
      read(at);
    }
  });
  struct Finish {
    ~Finish() {
      std::optional<WithoutGil> released;
      if (is_long) released.emplace();
      job.fence(0);
    }
    Job& job;
    bool is_long;
  } finish{*job, total >= kLongBytes};
  if (engine) engine->cpu()->help(job, total);
  if (!meanwhile.is_none()) meanwhile();
}

inline py::list maybe_not_finite(const py::list& tensors, const py::type& kind, PyEngine* engine,
                                 const py::object& meanwhile) {
  const Viewer viewer(kind);
  std::vector<Span> spans;
  std::vector<uint64_t> exponents;
  for (const py::handle item : tensors) {
    DlTensor tensor{};
    const size_t size = viewer.view(item, tensor) ? dense_bytes(tensor) : 0;
    exponents.push_back(size ? exponent_bits(tensor) : 0);
    spans.push_back({static_cast<const char*>(tensor.data) + tensor.byte_offset, size});
  }
  std::vector<uint8_t> is_finite(spans.size());
  scan(spans, engine, meanwhile, [&](size_t at) {
    is_finite[at] = exponents[at] && all_finite(spans[at].data, spans[at].size, exponents[at]);
  });
  py::list rest;
  for (size_t at = 0; at < spans.size(); ++at) {
    if (!is_finite[at]) rest.append(tensors[at]);
  }
  return rest;
}

inline py::object lane_sums(const py::list& tensors, const py::type& kind, size_t most_lanes,
                            PyEngine* engine) {
  if (!most_lanes) throw py::value_error("most_lanes must be positive");
  const Viewer viewer(kind);
  const auto is_whole = [](const Span& span) {
    return span.size % 4 == 0 && reinterpret_cast<uintptr_t>(span.data) % 4 == 0;
  };
  std::vector<Span> spans;
  std::vector<size_t> starts{0};  // of each tensor's sums
  for (const py::handle item : tensors) {
    DlTensor tensor{};
    if (!viewer.view(item, tensor) || tensor.device_type != kCpu || !tensor.data) return py::none();
    int64_t count = 1, reach = 1;
    for (int32_t dim = 0; dim < tensor.ndim; ++dim) {
      count *= tensor.shape[dim];
      reach += (tensor.shape[dim] - 1) * tensor.strides[dim];
    }
    const Span span{static_cast<const char*>(tensor.data) + tensor.byte_offset,
                    size_t(count * tensor.bits * tensor.lanes / 8)};
    if (reach != count || !span.size) return py::none();
    spans.push_back(span);
    const size_t words = is_whole(span) ? span.size / 4 : span.size;
    starts.push_back(starts.back() + std::gcd(words, most_lanes));
  }
  py::bytearray sums(nullptr, 4 * starts.back());
  auto* const all = reinterpret_cast<uint32_t*>(PyByteArray_AS_STRING(sums.ptr()));
  scan(spans, engine, py::none(), [&](size_t at) {
    const Span span = spans[at];
    const size_t lanes = starts[at + 1] - starts[at];
    uint32_t* const own = all + starts[at];
    std::fill_n(own, lanes, 0);
    if (is_whole(span)) {
      add_rows(reinterpret_cast<const uint32_t*>(span.data), span.size / 4, own, lanes);
    } else {
      for (size_t byte = 0; byte < span.size; ++byte) own[byte % lanes] += uint8_t(span.data[byte]);
    }
  });
  return sums;
}

}  // namespace slurmft
