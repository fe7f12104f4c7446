// HTTP transfers that run side by side, straight from and into the caller's memory.
//
// This layer moves bytes and reports what happened. What to send, and whether to send it again, is
// the caller's business, since every attempt needs a fresh signature. URLs carry those signatures,
// so no message made here contains one.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "transfer/curl.h"

namespace slurmft {

struct Request {
  std::string url;
  std::vector<std::string> headers;  // "Name: value"
  bool upload;                       // PUT `data`, or else GET a range that fills it
  uint8_t* data;
  size_t size;
  // A server that refuses an upload may hang up before libcurl reads why. Asking it first costs a
  // round trip.
  bool ask_first = false;
};

constexpr size_t kMaxBodyBytes = 16 << 10;

struct Response {
  uint64_t id = 0;
  long status = 0;    // 0 if the server gave none
  std::string error;  // why the exchange broke off; empty if it ran to its end
  std::string etag;
  std::string location;  // where a redirect points; it may quote the signature
  std::string body;      // the start of any body that was not the range asked for
};

// The value on a header line, if the line starts with `name`, such as "etag:", in any case.
std::optional<std::string> header_value(std::string_view line, std::string_view name);

// Settings, and open connections kept for reuse. Thread-safe.
class Client {
 public:
  // An empty `proxy` means none, whatever the environment says.
  Client(std::string ca_bundle, std::string proxy, double stall_seconds);
  ~Client();

  // Blocks. Notices `cancelled` within about a second.
  Response perform(const Request& request, const std::atomic<bool>& cancelled);

 private:
  void* take_handle();

  const Curl& curl_;
  const std::string ca_bundle_;
  const std::string proxy_;
  const double stall_seconds_;
  std::mutex mutex_;
  std::vector<void*> idle_handles_;
};

// Transfers in flight, each on its own thread, so that TLS uses several cores. For one caller.
class Batch {
 public:
  ~Batch() { cancel(); }

  // Returns the id that the response will carry. The request's memory is in use until then.
  uint64_t start(std::shared_ptr<Client> client, Request request);
  // Returns the transfers that have ended, after waiting up to `seconds` for one.
  std::vector<Response> wait(double seconds);
  // Ends every transfer. On return no request's memory is in use.
  void cancel();

 private:
  uint64_t next_id_ = 0;
  std::map<uint64_t, std::thread> threads_;
  std::atomic<bool> cancelled_{false};
  std::mutex mutex_;
  std::condition_variable ended_;
  std::vector<Response> responses_;
};

}  // namespace slurmft
