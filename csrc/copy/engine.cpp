#include "copy/engine.h"

#include <algorithm>
#include <cstring>

#include "crc32c/crc32c.h"

namespace slurmft {
namespace {

// With less to copy than this, waking a thread costs more than it saves.
constexpr uint64_t kBytesPerThread = 1 << 20;
constexpr ptrdiff_t kPiecesAhead = 8;

uint32_t save_chunk(const Plan& plan, size_t chunk, char* region) {
  uint32_t crc = 0;
  for (const Piece* piece = plan.begin(chunk); piece != plan.end(chunk); ++piece) {
    // The processor finds out too late that a tiny tensor is about to be read.
    if (plan.end(chunk) - piece > kPiecesAhead) {
      const Piece& later = piece[kPiecesAhead];
      for (uint64_t at = 0; later.address && at < std::min<uint64_t>(later.size, 1024); at += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(later.address) + at);
      }
      __builtin_prefetch(region + later.offset, 1);
    }
    char* target = region + piece->offset;
    if (piece->address) {
      crc = crc32c_copy(target, reinterpret_cast<const char*>(piece->address), piece->size, crc);
    } else {
      crc = crc32c(std::memset(target, 0, piece->size), piece->size, crc);
    }
  }
  return crc;
}

uint32_t load_chunk(const Plan& plan, size_t chunk, const char* region) {
  uint32_t crc = 0;
  for (const Piece* piece = plan.begin(chunk); piece != plan.end(chunk); ++piece) {
    const char* source = region + piece->offset;
    if (piece->address) {
      crc = crc32c_copy(reinterpret_cast<char*>(piece->address), source, piece->size, crc);
    } else {
      crc = crc32c(source, piece->size, crc);
    }
  }
  return crc;
}

}  // namespace

std::shared_ptr<Copy> CpuEngine::save(std::shared_ptr<const Plan> plan, char* region, char* crcs,
                                      bool lazy) {
  auto job = std::make_shared<Job>(plan->chunks(), [plan, region, crcs](size_t chunk) {
    const uint32_t crc = save_chunk(*plan, chunk, region);
    std::memcpy(crcs + 4 * chunk, &crc, 4);
  });
  start(job, *plan, lazy);
  return job;
}

std::vector<size_t> CpuEngine::load(const Plan& plan, const char* region, const char* crcs) {
  std::vector<uint32_t> found(plan.chunks());
  const auto run_chunk = [&](size_t chunk) { found[chunk] = load_chunk(plan, chunk, region); };
  start(std::make_shared<Job>(plan.chunks(), run_chunk), plan, false);
  return mismatches(found.data(), crcs, found.size());
}

void CpuEngine::help(const std::shared_ptr<Job>& job, uint64_t bytes) {
  pool_.submit(job, threads_for(bytes) - 1);
}

size_t CpuEngine::threads_for(uint64_t bytes) const {
  return std::clamp<size_t>(bytes / kBytesPerThread, 1, threads_);
}

void CpuEngine::start(const std::shared_ptr<Job>& job, const Plan& plan, bool lazy) {
  const size_t threads = threads_for(plan.size);
  pool_.submit(job, lazy ? threads : threads - 1);
  if (!lazy) job->fence(0);
}

std::vector<size_t> mismatches(const uint32_t* found, const char* expected, size_t chunks) {
  std::vector<size_t> failed;
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    if (std::memcmp(found + chunk, expected + 4 * chunk, 4) != 0) failed.push_back(chunk);
  }
  return failed;
}

}  // namespace slurmft
