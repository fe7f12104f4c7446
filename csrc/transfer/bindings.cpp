// slurmft.checkpoint._transfer, which _transfer.pyi documents. Work is done without the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "copy/python.h"
#include "transfer/expected.h"
#include "transfer/http.h"
#include "transfer/planes.h"

namespace py = pybind11;
using namespace slurmft;

namespace {

uint8_t* start(const Bytes& bytes) { return reinterpret_cast<uint8_t*>(bytes.data()); }

// Members go in reverse order, so the transfers end before their buffers are let go.
struct BatchWithBuffers {
  std::map<uint64_t, std::unique_ptr<Bytes>> buffers;
  Batch batch;
};

template <typename Function>
auto without_gil(Function function) {
  WithoutGil released;
  return function();
}

}  // namespace

PYBIND11_MODULE(_transfer, m) {
  m.def("expected_crc32c", [](py::buffer data_, py::buffer crcs_, size_t chunk_bytes) {
    Bytes data(data_, PyBUF_SIMPLE), crcs(crcs_, PyBUF_SIMPLE);
    WithoutGil released;
    return expected_crc32c(start(data), data.size(), start(crcs), crcs.size() / 4, chunk_bytes);
  });

  m.def("coded_bytes", &coded_bytes);
  m.def("split_planes", [](py::buffer block_, py::buffer out_) {
    Bytes block(block_, PyBUF_SIMPLE), out(out_, PyBUF_WRITABLE);
    if (out.size() != block.size()) throw py::value_error("the buffers differ in size");
    WithoutGil released;
    unsigned mask = choose_planes(start(block), block.size());
    uint8_t* coded = start(out) + out.size() - coded_bytes(out.size(), mask);
    if (mask) split_planes(start(block), block.size(), mask, start(out), coded);
    return mask;
  });
  m.def("join_planes", [](py::buffer plain_, py::buffer coded_, unsigned mask, py::buffer out_) {
    Bytes plain(plain_, PyBUF_SIMPLE), coded(coded_, PyBUF_SIMPLE), out(out_, PyBUF_WRITABLE);
    if (coded.size() != coded_bytes(out.size(), mask) ||
        plain.size() + coded.size() != out.size()) {
      throw py::value_error("the planes do not add up to the block");
    }
    WithoutGil released;
    join_planes(start(plain), start(coded), mask, start(out), out.size());
  });

  py::class_<Client, std::shared_ptr<Client>>(m, "Client")
      .def(py::init<std::string, std::string, double>());

  py::class_<Response>(m, "Response")
      .def_readonly("id", &Response::id)
      .def_readonly("status", &Response::status)
      .def_readonly("error", &Response::error)
      .def_property_readonly("etag", [](const Response& self) { return py::bytes(self.etag); })
      .def_property_readonly("location",
                             [](const Response& self) { return py::bytes(self.location); })
      .def_property_readonly("body", [](const Response& self) { return py::bytes(self.body); });

  py::class_<BatchWithBuffers>(m, "Batch")
      .def(py::init<>())
      .def("start",
           [](BatchWithBuffers& self, std::shared_ptr<Client> client, std::string url,
              std::vector<std::string> headers, bool upload, py::buffer data_, bool ask_first) {
             auto data = std::make_unique<Bytes>(data_, upload ? PyBUF_SIMPLE : PyBUF_WRITABLE);
             uint64_t id = self.batch.start(
                 client, {url, headers, upload, start(*data), data->size(), ask_first});
             self.buffers[id] = std::move(data);
             return id;
           })
      .def("wait",
           [](BatchWithBuffers& self, double seconds) {
             auto responses = without_gil([&] { return self.batch.wait(seconds); });
             for (const Response& response : responses) self.buffers.erase(response.id);
             return responses;
           })
      .def("cancel", [](BatchWithBuffers& self) {
        without_gil([&] { self.batch.cancel(); });
        self.buffers.clear();
      });
}
