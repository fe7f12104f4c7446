// Answers a question about thousands of tensors in one pass.
//
// Asking each from Python takes about as long as copying it, if it is small. DLPack's C exchange
// API gives the same facts through a stable ABI, with no link to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <vector>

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
constexpr size_t kPrefetchBytes = 2048;

__attribute__((always_inline)) inline void prefetch(const void* data, size_t size) {
  for (size_t at = 0; at < std::min(size, kPrefetchBytes); at += 64) {
    __builtin_prefetch(static_cast<const char*>(data) + at);
  }
}

}  // namespace slurmft
