// slurmft.checkpoint._copy. Its contract is in _copy.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "copy/objects.h"
#include "copy/populate.h"
#include "copy/scans.h"
#include "copy/tensors.h"
#include "copy/trees.h"
#include "copy/witness.h"
#include "crc32c/crc32c.h"

namespace slurmft {
namespace {

uint32_t checksum(const py::buffer& data, uint32_t value) {
  const Bytes bytes(data, PyBUF_SIMPLE);
  // Taking the GIL back from a busy thread can take milliseconds: far longer than a short sum.
  if (bytes.size() < (1 << 20)) return crc32c(bytes.data(), bytes.size(), value);
  WithoutGil released;
  return crc32c(bytes.data(), bytes.size(), value);
}

py::bytes checksums(const py::buffer& data, size_t chunk_bytes) {
  if (chunk_bytes == 0) throw py::value_error("chunk_bytes must be positive");
  const Bytes bytes(data, PyBUF_SIMPLE);
  std::vector<uint32_t> crcs;
  {
    WithoutGil released;
    for (size_t at = 0; at < bytes.size(); at += chunk_bytes) {
      crcs.push_back(crc32c(bytes.data() + at, std::min(chunk_bytes, bytes.size() - at)));
    }
  }
  return py::bytes(reinterpret_cast<const char*>(crcs.data()), 4 * crcs.size());
}

void populate_buffer(const py::buffer& buffer) {
  const Bytes bytes(buffer, PyBUF_WRITABLE);
  WithoutGil released;
  populate(bytes.data(), bytes.size());
}

}  // namespace

PYBIND11_MODULE(_copy, module) {
  using namespace py::literals;
  module.attr("has_cuda") = cuda::kBuiltWithCuda;
  module.def("crc32c", checksum, "data"_a, "value"_a = 0);
  module.def("crc32c_combine", crc32c_combine, "first"_a, "second"_a, "second_size"_a);
  module.def("checksums", checksums, "data"_a, "chunk_bytes"_a);
  module.def("populate", populate_buffer, "buffer"_a);
  module.def("fingerprint", fingerprint, "tensors"_a, "kind"_a);
  module.def("small_bytes", small_bytes, "tensor"_a, "kind"_a, "most_bytes"_a);
  module.def("descendants", descendants, "root"_a, "attribute"_a, "once"_a = false);
  module.def("entries", entries, "owners"_a, "attribute"_a);
  module.def("unwrap", unwrap, "items"_a, "kind"_a, "attribute"_a, "keep_others"_a = true);

  py::class_<Witness>(module, "Witness")
      .def(py::init<>())
      .def("start", &Witness::start, "roots"_a)
      .def("attributes", &Witness::attributes, "owners"_a, "name"_a)
      .def("lookups", &Witness::lookups, "dicts"_a, "names"_a)
      .def("items", &Witness::items, "containers"_a, "loose"_a = py::tuple())
      .def("tensors", &Witness::tensors, "tensors"_a, "kind"_a)
      .def("prefetch_native", &Witness::prefetch_native, "tensor"_a, "address"_a)
      .def("numbers", &Witness::numbers, "objects"_a)
      .def("close", &Witness::close)
      .def("holds", &Witness::holds, "stage"_a, "roots"_a, "found"_a);
  py::class_<PyPlan>(module, "Plan")
      .def(py::init<const PyPlan::Rows&, uint64_t, uint64_t, int>(), "segments"_a, "size"_a,
           "chunk_bytes"_a, "device"_a = -1);
  py::class_<PyCopy>(module, "Copy")
      .def("fence", &PyCopy::fence, "stream"_a = 0)
      .def("wait", &PyCopy::wait)
      .def("done", &PyCopy::done);
  py::class_<PyEngine>(module, "Engine")
      .def(py::init<int>(), "threads"_a)
      .def("save", &PyEngine::save, "plan"_a, "region"_a, "crcs"_a, "lazy"_a = false,
           "stream"_a = 0)
      .def("load", &PyEngine::load, "plan"_a, "region"_a, "crcs"_a, "stream"_a = 0);
  module.def("maybe_not_finite", maybe_not_finite, "tensors"_a, "kind"_a, "engine"_a = nullptr,
             "meanwhile"_a = py::none());
  module.def("lane_sums", lane_sums, "tensors"_a, "kind"_a, "most_lanes"_a, "engine"_a = nullptr);
  py::class_<PyPinned>(module, "Pinned")
      .def(py::init<const py::buffer&>(), "buffer"_a)
      .def("close", &PyPinned::close);

  py::module_::import("atexit").attr("register")(py::cpp_function(PyCopy::settle_all));
}

}  // namespace slurmft
