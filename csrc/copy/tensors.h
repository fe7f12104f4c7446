// Answers a question about thousands of tensors in one pass.
//
// Asking each from Python takes about as long as copying it, if it is small. DLPack's C exchange
// API gives the same facts through a stable ABI, with no link to libtorch.
#pragma once

#include <pybind11/pybind11.h>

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

// Describes the instances of one class. A description lasts until its tensor is next changed.
class Viewer {
 public:
  explicit Viewer(const py::type& kind) : kind_(reinterpret_cast<PyTypeObject*>(kind.ptr())) {
    const py::capsule capsule = kind.attr("__dlpack_c_exchange_api__");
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

inline py::object fingerprint(const py::list& tensors, const py::type& kind) {
  const Viewer viewer(kind);
  std::vector<int64_t> words;
  words.reserve(7 * tensors.size());
  for (const py::handle item : tensors) {
    DlTensor tensor{};
    if (!viewer.view(item, tensor)) return py::none();
    words.push_back(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset);
    words.push_back(int64_t{tensor.device_type} << 32 | static_cast<uint32_t>(tensor.device_id));
    words.push_back(int64_t{tensor.ndim} << 32 | int64_t{tensor.lanes} << 16 | tensor.bits << 8 |
                    tensor.code);
    for (int32_t dim = 0; dim < tensor.ndim; ++dim) {
      words.push_back(tensor.shape[dim]);
      words.push_back(tensor.strides[dim]);
    }
  }
  return py::bytes(reinterpret_cast<const char*>(words.data()), sizeof(int64_t) * words.size());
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
__attribute__((target_clones("avx2", "default")))
#endif
static bool all_finite(const char* data, size_t size, uint64_t exponents) {
  const uint64_t ones = exponents & ~(exponents << 1);
  uint64_t carries = 0, last = 0;
  for (size_t at = 0; at < size / 8; ++at) {
    uint64_t word;
    std::memcpy(&word, data + 8 * at, 8);
    carries |= (word & exponents) + ones;
  }
  std::memcpy(&last, data + size - size % 8, size % 8);
  carries |= (last & exponents) + ones;
  return !(carries & (exponents + ones));
}

inline py::list maybe_not_finite(const py::list& tensors, const py::type& kind) {
  constexpr int32_t kCpu = 1;
  const Viewer viewer(kind);
  const auto is_finite = [&](py::handle item) {
    DlTensor tensor{};
    if (!viewer.view(item, tensor) || tensor.device_type != kCpu || !tensor.data) return false;
    int64_t count = 1;
    for (int32_t dim = tensor.ndim; dim-- > 0; count *= tensor.shape[dim]) {
      if (tensor.shape[dim] != 1 && tensor.strides[dim] != count) return false;
    }
    const uint64_t exponents = exponent_bits(tensor);
    const size_t size = count * tensor.bits / 8;
    std::optional<WithoutGil> released;
    if (size >= (4 << 20)) released.emplace();
    return exponents &&
           all_finite(static_cast<char*>(tensor.data) + tensor.byte_offset, size, exponents);
  };
  py::list rest;
  for (const py::handle item : tensors) {
    if (!is_finite(item)) rest.append(item);
  }
  return rest;
}

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
__attribute__((target_clones("avx2", "default")))
#endif
static void add_rows(const uint32_t* words, size_t count, uint32_t* __restrict sums, size_t lanes) {
  for (const uint32_t* row = words; row < words + count; row += lanes) {
    for (size_t lane = 0; lane < lanes; ++lane) sums[lane] += row[lane];
  }
}

inline py::object lane_sums(const py::list& tensors, const py::type& kind, size_t most_lanes) {
  constexpr int32_t kCpu = 1;
  if (!most_lanes) throw py::value_error("most_lanes must be positive");
  const Viewer viewer(kind);
  std::vector<uint32_t> sums;
  for (const py::handle item : tensors) {
    DlTensor tensor{};
    if (!viewer.view(item, tensor) || tensor.device_type != kCpu || !tensor.data) return py::none();
    int64_t count = 1, span = 1;
    for (int32_t dim = 0; dim < tensor.ndim; ++dim) {
      count *= tensor.shape[dim];
      span += (tensor.shape[dim] - 1) * tensor.strides[dim];
    }
    const auto* data = static_cast<const uint8_t*>(tensor.data) + tensor.byte_offset;
    const size_t size = count * tensor.bits * tensor.lanes / 8;
    if (span != count || !size) return py::none();
    const bool is_whole = size % 4 == 0 && reinterpret_cast<uintptr_t>(data) % 4 == 0;
    const size_t words = is_whole ? size / 4 : size, lanes = std::gcd(words, most_lanes);
    sums.resize(sums.size() + lanes);
    uint32_t* const own = sums.data() + sums.size() - lanes;
    std::optional<WithoutGil> released;
    if (size >= (4 << 20)) released.emplace();
    if (is_whole) {
      add_rows(reinterpret_cast<const uint32_t*>(data), words, own, lanes);
    } else {
      for (size_t at = 0; at < words; ++at) own[at % lanes] += data[at];
    }
  }
  return py::bytearray(reinterpret_cast<const char*>(sums.data()), 4 * sums.size());
}

}  // namespace slurmft
