// The classes that Python sees. They tie each buffer's life to the copy that uses it, and send a
// plan to the engine for its device. The GIL guards their members.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "copy/engine.h"
#include "copy/python.h"
#include "cuda/engine.h"

namespace slurmft {

namespace py = pybind11;

class PyPlan {
 public:
  using Rows = std::vector<std::tuple<uintptr_t, uint64_t, uint64_t>>;

  PyPlan(const Rows& rows, uint64_t size, uint64_t chunk_bytes, int device) : device(device) {
    if (device < -1) throw py::value_error("device must be a GPU's index, or -1 for the CPU");
    std::vector<Segment> segments;
    for (const auto& [address, offset, nbytes] : rows)
      segments.push_back({address, offset, nbytes});
    plan = std::make_shared<Plan>(std::move(segments), size, chunk_bytes);
    if (device >= 0) schedule.emplace(*plan);
  }

  const int device;
  std::shared_ptr<const Plan> plan;
  std::optional<cuda::Schedule> schedule;
};

struct Buffers {
  Buffers(const Plan& plan, const py::buffer& region_owner, const py::buffer& crcs_owner, int flags)
      : region(region_owner, flags), crcs(crcs_owner, flags) {
    region.require(plan.size, "region");
    crcs.require(4 * plan.chunks(), "crcs");
  }
  Bytes region, crcs;
};

// Holds the buffers until the copy is seen to be complete, and no longer: a slot cannot be closed
// while they are held.
class PyCopy {
 public:
  PyCopy(std::shared_ptr<Copy> copy, std::unique_ptr<Buffers> buffers)
      : copy_(std::move(copy)), buffers_(std::move(buffers)) {
    alive().insert(this);
  }
  ~PyCopy() {
    alive().erase(this);
    settle();
  }

  void fence(Stream stream) {
    if (auto copy = copy_.get()) {
      {
        WithoutGil released;
        copy->fence(stream);
      }
      done();
    }
  }
  void wait() {
    auto copy = own();
    {
      WithoutGil released;
      copy->wait();
    }
    buffers_.reset();
  }
  bool done() {
    if (!own()->done()) return false;
    buffers_.reset();
    return true;
  }

  // At exit, before the interpreter frees tensors that are still being read.
  static void settle_all() {
    for (PyCopy* copy : alive()) copy->settle();
  }

 private:
  static std::set<PyCopy*>& alive() {
    static auto* copies = new std::set<PyCopy*>;
    return *copies;
  }
  std::shared_ptr<Copy> own() {
    if (auto copy = copy_.get()) return copy;
    throw std::runtime_error("this copy belongs to the process that started it, not to its fork");
  }
  void settle() noexcept {
    if (auto copy = copy_.get(); copy && buffers_) {
      try {
        copy->wait();
      } catch (const std::exception&) {
        // A GPU that has failed writes nothing more, and there is no caller left to tell.
      }
    }
  }

  ProcessLocal<Copy> copy_;
  std::unique_ptr<Buffers> buffers_;
};

class PyEngine {
 public:
  explicit PyEngine(int threads) : threads_(threads) {
    if (threads < 1) throw py::value_error("threads must be at least 1");
  }

  std::unique_ptr<PyCopy> save(const PyPlan& plan, const py::buffer& region, const py::buffer& crcs,
                               bool lazy, Stream stream) {
    auto buffers = std::make_unique<Buffers>(*plan.plan, region, crcs, PyBUF_WRITABLE);
    char *target = buffers->region.data(), *sums = buffers->crcs.data();
    std::shared_ptr<Copy> copy;
    if (plan.schedule) {
      const auto engine = gpu(plan.device);
      WithoutGil released;
      copy = engine->save(*plan.schedule, target, sums, lazy, stream);
    } else if (lazy) {
      // It only wakes a thread. Taking the GIL back could take far longer than that.
      copy = cpu()->save(plan.plan, target, sums, true);
    } else {
      const auto engine = cpu();
      WithoutGil released;
      copy = engine->save(plan.plan, target, sums, false);
    }
    if (!plan.schedule && !lazy) buffers.reset();
    return std::make_unique<PyCopy>(std::move(copy), std::move(buffers));
  }

  std::vector<size_t> load(const PyPlan& plan, const py::buffer& region, const py::buffer& crcs,
                           Stream stream) {
    const Buffers buffers(*plan.plan, region, crcs, PyBUF_SIMPLE);
    if (plan.schedule) {
      const auto engine = gpu(plan.device);
      WithoutGil released;
      return engine->load(*plan.schedule, buffers.region.data(), buffers.crcs.data(), stream);
    }
    const auto engine = cpu();
    WithoutGil released;
    return engine->load(*plan.plan, buffers.region.data(), buffers.crcs.data());
  }

  std::shared_ptr<CpuEngine> cpu() {
    if (!cpu_.get()) cpu_.reset(std::make_shared<CpuEngine>(threads_));
    return cpu_.get();
  }

 private:
  std::shared_ptr<cuda::GpuEngine> gpu(int device) {
    auto& engine = gpus_[device];
    if (!engine.get()) engine.reset(std::make_shared<cuda::GpuEngine>(cuda::open_gpu(device)));
    return engine.get();
  }

  const size_t threads_;
  ProcessLocal<CpuEngine> cpu_;
  std::map<int, ProcessLocal<cuda::GpuEngine>> gpus_;
};

class PyPinned {
 public:
  explicit PyPinned(const py::buffer& buffer) : bytes_(buffer, PyBUF_WRITABLE) {
    WithoutGil released;
    registration_.reset(cuda::pin(bytes_.data(), bytes_.size()));
  }

  void close() {
    registration_.reset();
    bytes_.release();
  }

 private:
  Bytes bytes_;
  ProcessLocal<void> registration_;
};

}  // namespace slurmft
