#include "transfer/http.h"

#include <strings.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <new>
#include <utility>

#include "transfer/direct.h"

namespace slurmft {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr long kPartialContent = 206;
// Large enough for few system calls, and small enough to stay in a core's cache.
constexpr long kBufferBytes = 512 << 10;
// Less than this is no progress, or a server that drips bytes could hold a transfer for days.
constexpr int64_t kProgressBytes = 16 << 10;

// On AMD Zen, glibc's memcpy runs five times slower when the target lies just past the source,
// modulo a page. That is how a large malloc, such as libcurl's buffer, lies to a slot.
void copy_by_lines(char* out, const uint8_t* in, size_t size) {
  constexpr size_t kLine = 64, kAhead = 2048;
  for (; size > kAhead; out += kLine, in += kLine, size -= kLine) {
    __builtin_prefetch(in + kAhead);
    std::memcpy(out, in, kLine);
  }
  std::copy_n(in, size, out);
}

// One request's state, and libcurl's callbacks on it.
struct Exchange {
  const Curl& curl;
  void* const handle;
  const Request& request;
  const std::atomic<bool>& cancelled;
  const Seconds stall;
  Response response{};
  size_t position = 0;
  int64_t progress_bytes = 0;
  Clock::time_point progress_time = Clock::now();

  long status() const {
    long code = 0;
    curl.easy_getinfo(handle, Curl::kResponseCode, &code);
    return code;
  }

  bool is_range() const { return !request.upload && status() == kPartialContent; }

  static size_t on_read(char* out, size_t, size_t size, Exchange* self) {
    size = std::min(size, self->request.size - self->position);
    copy_by_lines(out, self->request.data + self->position, size);
    self->position += size;
    return size;
  }

  // Returning less than `size` ends the transfer.
  static size_t on_write(char* data, size_t, size_t size, Exchange* self) {
    if (!self->is_range()) {
      size = std::min(size, kMaxBodyBytes - self->response.body.size());
      self->response.body.append(data, size);
      return size;
    }
    if (size > self->request.size - self->position) {
      self->response.error = "the server sent more bytes than were asked for";
      return 0;
    }
    std::copy_n(reinterpret_cast<uint8_t*>(data), size, self->request.data + self->position);
    self->position += size;
    return size;
  }

  static size_t on_header(char* data, size_t, size_t size, Exchange* self) {
    if (auto etag = header_value({data, size}, "etag:")) self->response.etag = *etag;
    if (auto url = header_value({data, size}, "location:")) self->response.location = *url;
    return size;
  }

  // Called at least once a second, from connecting on. Returning true ends the transfer.
  static int on_progress(Exchange* self, int64_t, int64_t received, int64_t, int64_t sent) {
    if (received + sent >= self->progress_bytes + kProgressBytes) {
      self->progress_bytes = received + sent;
      self->progress_time = Clock::now();
    } else if (Clock::now() - self->progress_time > self->stall) {
      self->response.error = "the connection stalled";
    }
    if (self->cancelled) self->response.error = "cancelled";
    return !self->response.error.empty();
  }
};

}  // namespace

std::optional<std::string> header_value(std::string_view line, std::string_view name) {
  if (line.size() < name.size() || strncasecmp(line.data(), name.data(), name.size())) return {};
  std::string value(line.substr(name.size()));
  value.erase(0, value.find_first_not_of(" \t"));
  value.erase(value.find_last_not_of(" \t\r\n") + 1);
  return value;
}

Client::Client(std::string ca_bundle, std::string proxy, double stall_seconds)
    : curl_(Curl::get()),
      ca_bundle_(std::move(ca_bundle)),
      proxy_(std::move(proxy)),
      stall_seconds_(stall_seconds) {}

Client::~Client() {
  for (void* handle : idle_handles_) curl_.easy_cleanup(handle);
}

void* Client::take_handle() {
  std::lock_guard lock(mutex_);
  if (idle_handles_.empty()) return curl_.easy_init();
  void* handle = idle_handles_.back();
  idle_handles_.pop_back();
  return handle;
}

Response Client::perform(const Request& request, const std::atomic<bool>& cancelled) {
  const bool direct = proxy_.empty() && suits_direct_put(request);
  void* handle = direct ? curl_.easy_init() : take_handle();
  if (!handle) throw std::bad_alloc();
  Exchange exchange{curl_, handle, request, cancelled, Seconds(stall_seconds_)};
  void* headers =
      curl_.slist_append(nullptr, request.ask_first ? "Expect: 100-continue" : "Expect:");
  for (const std::string& line : request.headers) {
    headers = curl_.slist_append(headers, line.c_str());
  }

  // An older libcurl refuses some tuning options, and works without them.
  auto set = [&](Curl::Option option, auto value) { curl_.easy_setopt(handle, option, value); };
  set(Curl::kUrl, request.url.c_str());
  set(Curl::kPathAsIs, 1L);  // The signature covers the path as it is written.
  set(Curl::kHttpHeader, headers);
  set(Curl::kHttpVersion, Curl::kHttp11);
  set(Curl::kNoSignal, 1L);
  set(Curl::kProxy, proxy_.c_str());
  set(Curl::kNoProxy, "");
  set(Curl::kCaInfo, ca_bundle_.c_str());
  set(Curl::kProxyCaInfo, ca_bundle_.c_str());
  set(Curl::kCaPath, nullptr);
  set(Curl::kHeaderFunction, &Exchange::on_header);
  set(Curl::kHeaderData, &exchange);
  set(Curl::kWriteFunction, &Exchange::on_write);
  set(Curl::kWriteData, &exchange);
  set(Curl::kNoProgress, 0L);
  set(Curl::kProgressFunction, &Exchange::on_progress);
  set(Curl::kProgressData, &exchange);
  if (direct) {
    set(Curl::kConnectOnly, 1L);
  } else if (request.upload) {
    set(Curl::kUpload, 1L);
    set(Curl::kUploadSize, static_cast<int64_t>(request.size));
    set(Curl::kUploadBufferSize, kBufferBytes);
    set(Curl::kReadFunction, &Exchange::on_read);
    set(Curl::kReadData, &exchange);
  } else {
    set(Curl::kBufferSize, kBufferBytes);
  }

  int code = curl_.easy_perform(handle);
  Response& response = exchange.response;
  response.status = exchange.status();
  if (code && response.error.empty()) response.error = curl_.easy_strerror(code);
  if (!code && exchange.is_range() && exchange.position < request.size) {
    response.error = "the server sent fewer bytes than were asked for";
  }
  if (!code && direct) {
    int socket = -1;
    curl_.easy_getinfo(handle, Curl::kActiveSocket, &socket);
    if (socket < 0) response.error = "the server hung up";
    auto give_up = [&](size_t sent) { return Exchange::on_progress(&exchange, 0, 0, 0, sent); };
    direct_put(socket, request, give_up, response);
  }

  curl_.easy_reset(handle);  // Keeps the connection, and forgets the pointers into this frame.
  curl_.slist_free_all(headers);
  if (direct) {
    curl_.easy_cleanup(handle);
  } else {
    std::lock_guard lock(mutex_);
    idle_handles_.push_back(handle);
  }
  return std::move(response);
}

uint64_t Batch::start(std::shared_ptr<Client> client, Request request) {
  uint64_t id = next_id_++;
  auto run = [this, id, client = std::move(client), request = std::move(request)] {
    Response response;
    try {
      response = client->perform(request, cancelled_);
    } catch (const std::exception& error) {
      response.error = error.what();
    }
    response.id = id;
    std::lock_guard lock(mutex_);
    responses_.push_back(std::move(response));
    ended_.notify_one();
  };
  threads_.emplace(id, std::thread(std::move(run)));
  return id;
}

std::vector<Response> Batch::wait(double seconds) {
  std::vector<Response> responses;
  {
    std::unique_lock lock(mutex_);
    ended_.wait_for(lock, Seconds(seconds), [this] { return !responses_.empty(); });
    responses.swap(responses_);
  }
  for (const Response& response : responses) threads_.extract(response.id).mapped().join();
  return responses;
}

void Batch::cancel() {
  cancelled_ = true;
  for (auto& [id, thread] : threads_) thread.join();
  threads_.clear();
  responses_.clear();
}

}  // namespace slurmft
