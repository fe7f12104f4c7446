// Moves a plan's bytes between tensors and a slot, with a CRC32C for each chunk.
#pragma once

#include <memory>
#include <vector>

#include "copy/copy.h"
#include "copy/plan.h"
#include "copy/pool.h"

namespace slurmft {

// `region` has the plan's size. `crcs` has four little-endian bytes a chunk, at any alignment.
class CpuEngine {
 public:
  // The caller counts as one of the threads unless the copy is lazy.
  explicit CpuEngine(size_t threads) : threads_(threads) {}

  std::shared_ptr<Copy> save(std::shared_ptr<const Plan> plan, char* region, char* crcs, bool lazy);
  // Returns the chunks that do not match their checksums.
  std::vector<size_t> load(const Plan& plan, const char* region, const char* crcs);
  // Lends threads to a job over that many bytes, which the caller is going to fence.
  void help(const std::shared_ptr<Job>& job, uint64_t bytes);

 private:
  size_t threads_for(uint64_t bytes) const;
  void start(const std::shared_ptr<Job>& job, const Plan& plan, bool lazy);

  const size_t threads_;
  Pool pool_;
};

std::vector<size_t> mismatches(const uint32_t* found, const char* expected, size_t chunks);

}  // namespace slurmft
