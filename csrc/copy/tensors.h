// Answers a question about thousands of tensors in one pass.
//
// Asking each from Python takes about as long as copying it, if it is small. DLPack's C exchange
// API gives the same facts through a stable ABI, with no link to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "copy/python.h"

namespace slurmft {

namespace py = pybind11;

// The layouts of DLTensor and DLPackExchangeAPI in major version 1.
struct DlTensor {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct DlExchange {
  uint32_t major, minor;
  const DlExchange* older;
  void* unused[3];
  int (*view)(void* object, DlTensor* out);  // may be null
};

constexpr int32_t kCpu = 1;

// Describes the instances of one class. A description lasts until its tensor is next changed.
class Viewer {
 public:
  explicit Viewer(const py::type& kind) : kind_(reinterpret_cast<PyTypeObject*>(kind.ptr())) {
    static const py::handle name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    const py::capsule capsule = kind.attr(name);
    exchange_ = capsule.get_pointer<DlExchange>();
    while (exchange_ && exchange_->major != 1) exchange_ = exchange_->older;
  }

  bool view(py::handle item, DlTensor& out) const {
    if (!PyObject_TypeCheck(item.ptr(), kind_)) {
      throw py::value_error("every item must be of the given kind");
    }
    if (!exchange_ || !exchange_->view) return false;
    if (exchange_->view(item.ptr(), &out) == 0) return true;
    PyErr_Clear();
    return false;
  }

 private:
  PyTypeObject* const kind_;
  const DlExchange* exchange_;
};

// Calls `visit` with the numbers that say where a tensor's elements are, and of what type.
template <class Visit>
void each_word(const DlTensor& tensor, const Visit& visit) {
  visit(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset);
  visit(int64_t{tensor.device_type} << 32 | static_cast<uint32_t>(tensor.device_id));
  visit(int64_t{tensor.ndim} << 32 | int64_t{tensor.lanes} << 16 | tensor.bits << 8 | tensor.code);
  for (int32_t dim = 0; dim < tensor.ndim; ++dim) {
    visit(tensor.shape[dim]);
    visit(tensor.strides[dim]);
  }
}

inline py::object fingerprint(const py::list& tensors, const py::type& kind) {
  const Viewer viewer(kind);
  std::vector<int64_t> words;
  words.reserve(7 * tensors.size());
  for (const py::handle item : tensors) {
    DlTensor tensor{};
    if (!viewer.view(item, tensor)) return py::none();
    each_word(tensor, [&](int64_t word) { words.push_back(word); });
  }
  return py::bytes(reinterpret_cast<const char*>(words.data()), sizeof(int64_t) * words.size());
}

// The size of a tensor on the CPU whose bytes are its elements in row-major order, or else 0.
inline size_t dense_bytes(const DlTensor& tensor) {
  if (tensor.device_type != kCpu || !tensor.data) return 0;
  int64_t count = 1;
  for (int32_t dim = tensor.ndim; dim-- > 0; count *= tensor.shape[dim]) {
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != count) return 0;
  }
  return count * tensor.bits * tensor.lanes / 8;
}

inline py::object small_bytes(py::handle item, const py::type& kind, size_t most_bytes) {
  DlTensor tensor{};
  const size_t size = Viewer(kind).view(item, tensor) ? dense_bytes(tensor) : 0;
  if (!size || size > most_bytes || tensor.bits % 8) return py::none();
  return py::bytes(static_cast<const char*>(tensor.data) + tensor.byte_offset, size);
}

// The hardware's own prefetcher stops at the end of each page, and of each tensor.
constexpr size_t kRowBytes = 256, kPrefetchBytes = 2048;

__attribute__((always_inline)) inline void prefetch(const void* data, size_t size) {
  for (size_t at = 0; at < std::min(size, kPrefetchBytes); at += 64) {
    __builtin_prefetch(static_cast<const char*>(data) + at);
  }
}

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

// Memory to be read later in the same call. The tensor's owner keeps it alive.
struct Span {
  const char* data;
  size_t size;
};

inline py::list maybe_not_finite(const py::list& tensors, const py::type& kind) {
  const Viewer viewer(kind);
  std::vector<std::pair<Span, uint64_t>> spans;
  spans.reserve(tensors.size());
  for (const py::handle item : tensors) {
    DlTensor tensor{};
    const size_t size = viewer.view(item, tensor) ? dense_bytes(tensor) : 0;
    const Span span{static_cast<const char*>(tensor.data) + tensor.byte_offset, size};
    spans.emplace_back(span, size ? exponent_bits(tensor) : 0);
  }
  py::list rest;
  for (size_t at = 0; at < spans.size(); ++at) {
    if (at + 1 < spans.size()) prefetch(spans[at + 1].first.data, spans[at + 1].first.size);
    const auto [span, exponents] = spans[at];
    std::optional<WithoutGil> released;
    if (span.size >= (4 << 20)) released.emplace();
    const bool is_finite = exponents && all_finite(span.data, span.size, exponents);
    released.reset();
    if (!is_finite) rest.append(tensors[at]);
  }
  return rest;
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

inline py::object lane_sums(const py::list& tensors, const py::type& kind, size_t most_lanes) {
  if (!most_lanes) throw py::value_error("most_lanes must be positive");
  const Viewer viewer(kind);
  const auto is_whole = [](const Span& span) {
    return span.size % 4 == 0 && reinterpret_cast<uintptr_t>(span.data) % 4 == 0;
  };
  std::vector<std::pair<Span, size_t>> spans;
  spans.reserve(tensors.size());
  size_t total = 0;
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
    spans.emplace_back(span, std::gcd(is_whole(span) ? span.size / 4 : span.size, most_lanes));
    total += spans.back().second;
  }
  py::bytearray sums(nullptr, 4 * total);
  auto* own = static_cast<uint32_t*>(std::memset(PyByteArray_AS_STRING(sums.ptr()), 0, 4 * total));
  for (size_t at = 0; at < spans.size(); own += spans[at++].second) {
    if (at + 1 < spans.size()) prefetch(spans[at + 1].first.data, spans[at + 1].first.size);
    const auto [span, lanes] = spans[at];
    std::optional<WithoutGil> released;
    if (span.size >= (4 << 20)) released.emplace();
    if (is_whole(span)) {
      add_rows(reinterpret_cast<const uint32_t*>(span.data), span.size / 4, own, lanes);
    } else {
      for (size_t byte = 0; byte < span.size; ++byte) own[byte % lanes] += uint8_t(span.data[byte]);
    }
  }
  return sums;
}

}  // namespace slurmft
