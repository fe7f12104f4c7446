#include "transfer/direct.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

namespace slurmft {
namespace {

constexpr std::string_view kScheme = "http://";
constexpr size_t kMinBytes = 4 << 20;
constexpr int kPollMilliseconds = 250;
constexpr int kPipeBytes = 256 << 10;  // All of a user's pipes share 64 MiB.

// Lends a socket the pages that hold some bytes, by way of a pipe, where send() would copy them.
class Splicer {
 public:
  explicit Splicer(int socket) : socket_(socket), works_(pipe2(pipe_, O_CLOEXEC) == 0) {
    fcntl(pipe_[1], F_SETPIPE_SZ, kPipeBytes);
    // Closing must drop what is still queued, as by then the pages may hold something else.
    const linger abort{1, 0};
    setsockopt(socket, SOL_SOCKET, SO_LINGER, &abort, sizeof abort);
    // splice() has no MSG_NOSIGNAL. A signal left pending goes with this thread.
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
  }
  Splicer(const Splicer&) = delete;
  ~Splicer() {
    for (int end : pipe_) close(end);
  }

  // Like send(). `rest` must go on from what the last call sent.
  ssize_t send(std::string_view rest) {
    if (works_ && !piped_) {
      const iovec pages{const_cast<char*>(rest.data()), rest.size()};
      piped_ = vmsplice(pipe_[1], &pages, 1, SPLICE_F_NONBLOCK);
      works_ = piped_ > 0;  // Some container runtimes forbid it.
    }
    if (!works_) return ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
    const ssize_t count = splice(pipe_[0], nullptr, socket_, nullptr, piped_, SPLICE_F_NONBLOCK);
    if (count > 0) piped_ -= count;
    works_ = count > 0 || errno == EAGAIN;
    return count;
  }

 private:
  const int socket_;
  int pipe_[2] = {-1, -1};
  bool works_;
  ssize_t piped_ = 0;
};

bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

std::string request_head(const Request& request) {
  const size_t path = request.url.find('/', kScheme.size());
  std::string host = request.url.substr(kScheme.size(), path - kScheme.size());
  if (ends_with(host, ":80")) host.resize(host.size() - 3);  // The signature leaves it out.
  std::string head = "PUT " + request.url.substr(path) + " HTTP/1.1\r\nHost: " + host +
                     "\r\nConnection: close\r\nContent-Length: " + std::to_string(request.size);
  for (const std::string& line : request.headers) head += "\r\n" + line;
  return head + "\r\n\r\n";
}

// Takes what it can from the reply so far, and returns whether that is all of it.
bool parse(std::string_view reply, bool closed, Response& response) {
  const size_t head_end = reply.find("\r\n\r\n");
  if (head_end == reply.npos) return false;
  response.status = std::strtol(std::string(reply.substr(reply.find(' ') + 1, 3)).c_str(), 0, 10);
  response.body = reply.substr(head_end + 4);
  bool whole = closed || ends_with(response.body, "0\r\n\r\n");  // the last of a chunked body
  for (size_t start = 0, end; start < head_end; start = end + 2) {
    end = reply.find("\r\n", start);
    std::string_view line = reply.substr(start, end - start);
    if (auto etag = header_value(line, "etag:")) response.etag = *etag;
    if (auto url = header_value(line, "location:")) response.location = *url;
    if (auto length = header_value(line, "content-length:")) {
      whole = response.body.size() >= std::strtoull(length->c_str(), nullptr, 10);
    }
  }
  return whole;
}

}  // namespace

bool suits_direct_put(const Request& request) {
  return request.upload && request.size >= kMinBytes && request.url.rfind(kScheme, 0) == 0;
}

void direct_put(int socket, const Request& request, const std::function<bool(size_t)>& give_up,
                Response& response) {
  const std::string head = request_head(request);
  const std::string_view body(reinterpret_cast<char*>(request.data), request.size);
  std::string reply;
  Splicer splicer(socket);
  size_t sent = 0;
  while (!give_up(sent)) {
    // A server may refuse a request before it has read it all, so we always listen.
    std::string_view rest =
        sent < head.size() ? std::string_view(head).substr(sent) : body.substr(sent - head.size());
    pollfd events{socket, static_cast<short>(POLLIN | (rest.empty() ? 0 : POLLOUT)), 0};
    if (poll(&events, 1, kPollMilliseconds) <= 0) continue;
    if (events.revents == POLLOUT) {  // If this fails, the next poll tells.
      const ssize_t count = sent < head.size()
                                ? send(socket, rest.data(), rest.size(), MSG_NOSIGNAL)
                                : splicer.send(rest);
      sent += std::max<ssize_t>(0, count);
      continue;
    }
    char buffer[4096];
    const ssize_t count = recv(socket, buffer, sizeof buffer, 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    reply.append(buffer, std::max<ssize_t>(0, count));
    if (parse(reply, count == 0, response)) return;
    if (count <= 0 || reply.size() > kMaxBodyBytes) {
      response.error = "the connection ended without a whole reply";
      return;
    }
  }
}

}  // namespace slurmft
