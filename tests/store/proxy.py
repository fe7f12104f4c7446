"""A loopback proxy in front of one server, which breaks chosen requests in chosen ways.

It serves as the endpoint itself (with TLS if given a certificate) or as an HTTP proxy. Whatever
host a request names, it connects only to its one upstream port on 127.0.0.1.
"""

import contextlib
import http.client
import select
import socket
import ssl
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream_port, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.endpoint = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.seen = []  # (operation, path)
        self.faults = {}  # operation -> what to do to its next requests
        self.serve = relay  # what to do to every other request
        self.closing = threading.Event()
        self.lock = threading.Lock()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on broken replies."""

    def fail(self, operation, *faults):
        self.faults.setdefault(operation, []).extend(faults)

    def pending(self):
        return [fault for faults in self.faults.values() for fault in faults]

    def paths(self, operation):
        return [path for seen, path in self.seen if seen == operation]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def operation(self):
        query = parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        if "uploadId" in query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[self.command]
        if query.get("comp") in (["block"], ["blocklist"]):  # Azure's names for them
            return "part" if query["comp"] == ["block"] else "complete"
        if self.command == "POST":
            return "create" if "uploads" in query else "delete"
        if self.command == "GET" and query.keys() & {"list-type", "uploads", "comp"}:
            return "list"
        if int(self.headers.get("Content-Length", 0)) >= 4 << 20:
            return "large put"
        return "range" if "Range" in self.headers else self.command.lower()

    def serve(self):
        with self.server.lock:
            self.server.seen.append((self.operation(), self.path))
            faults = self.server.faults.get(self.operation())
            fault = faults.pop(0) if faults else self.server.serve
        if fault is not refuse_unread:
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault(self)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = serve

    def do_CONNECT(self):
        self.server.seen.append(("connect", self.path))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {upstream: self.connection, self.connection: upstream}
            while not self.server.closing.is_set():
                for end in select.select(list(other), [], [], 0.1)[0]:
                    if not (data := end.recv(1 << 18)):
                        return
                    other[end].sendall(data)

    def forward(self):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with contextlib.closing(upstream):
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
            upstream.request(self.command, path, self.body, headers)
            response = upstream.getresponse()
            return response.status, dict(response.getheaders()), response.read()

    def reply(self, status, headers, body):
        self.send_response_only(status)
        headers = {name.title(): value for name, value in headers.items()}
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if name not in ("Transfer-Encoding", "Connection"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def relay(request):
    request.reply(*request.forward())


def reset(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    request.connection.close()
    request.close_connection = True


def stall(request):
    request.server.closing.wait()
    reset(request)


def error(status, code):
    """An error as AWS words it, which quotes the signed request."""

    def refuse(request):
        quoted = request.path.replace("&", "&amp;")
        body = f"<Error><Code>{code}</Code><Message>No</Message><Quote>{quoted}</Quote></Error>"
        request.reply(status, {}, body.encode())

    return refuse


slow_down = error(503, "SlowDown")
error_in_200 = error(200, "InternalError")


def redirect(status, endpoint=None, region=None):
    """S3 names the other host in a 307, and only the region in a 301."""

    def send(request):
        headers = {"Location": endpoint + request.path} if endpoint else {}
        headers |= {"x-amz-bucket-region": region} if region else {}
        request.reply(status, headers, b"<Error><Code>Redirect</Code></Error>")

    return send


def refuse_unread(request):
    slow_down(request)
    request.close_connection = True


def raw_reply(data, close=True):
    def send(request):
        request.wfile.write(data)
        request.close_connection = close

    return send


def lose_reply(request):
    request.forward()
    reset(request)


def corrupt_request(request):
    request.body = _flip(request.body)
    relay(request)


def corrupt_reply(request):
    status, headers, body = request.forward()
    request.reply(status, headers, _flip(body))


def cut_reply(request):
    status, headers, body = request.forward()
    request.reply(status, headers, body[: len(body) // 2])
    request.close_connection = True


def resize_reply(change):
    def resize(request):
        status, headers, body = request.forward()
        del headers["Content-Length"]
        request.reply(status, headers, (body * 2)[: len(body) + change])

    return resize
