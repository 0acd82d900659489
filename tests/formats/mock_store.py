"""Serves a dict on loopback, as the bucket `data` of S3 and as a web server, with faults to order."""

import hashlib
import socket
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class MockStore(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.options = {"endpoint_url": self.url, "key": "test", "secret": "test"}
        self.lock = threading.Lock()
        self.clear()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def clear(self):
        self.objects, self.tags = {}, {}
        self.faults = deque()  # one for each coming request: a status, "reset", "cut", "short" or "stall"
        self.answer = lambda request: None  # a fault for the requests after those
        self.serves_ranges, self.delay = True, 0
        self.forget()

    def forget(self):
        self.ranges, self.times, self.in_flight, self.most_in_flight = [], [], 0, 0

    def put(self, key, content):
        self.objects[key], self.tags[key] = content, f'"{hashlib.md5(content).hexdigest()}"'

    @property
    def sent(self):
        return sum(stop - start for _, start, stop in self.ranges)

    def handle_error(self, request, address):
        pass  # A client that has cancelled closes its connection.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        store = self.server
        with store.lock:
            self.fault = store.faults.popleft() if store.faults else store.answer(self)
            store.times.append(time.monotonic())
            store.in_flight += 1
            store.most_in_flight = max(store.most_in_flight, store.in_flight)
        time.sleep(store.delay)
        with store.lock:
            store.in_flight -= 1
        url = urlsplit(self.path)
        key, query = unquote(url.path).removeprefix("/data").lstrip("/"), dict(parse_qsl(url.query))
        if self.fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif isinstance(self.fault, int):
            code = {301: "PermanentRedirect", 403: "AccessDenied", 503: "SlowDown"}.get(self.fault, "Other")
            headers = {429: {"Retry-After": "1"}, 301: {"x-amz-bucket-region": "eu-west-1"}}.get(self.fault)
            self.reply(self.fault, f"<Error><Code>{code}</Code></Error>".encode(), headers)
        elif "list-type" in query:
            self.list_bucket(query.get("prefix", ""), query.get("delimiter"))
        elif not key and self.command == "HEAD":
            self.reply(200, b"")
        elif key in store.objects:
            self.send_object(key)
        elif "Authorization" not in self.headers and (
            names := self.below(key and key.rstrip("/") + "/", "/")
        ):
            links = "".join(f'<a href="{name}">{name}</a>' for name in ["../", "?C=N", *names])
            self.reply(200, links.encode(), {"Content-Type": "text/html"})
        else:
            self.reply(404, b"<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def below(self, prefix, delimiter):
        names = (key[len(prefix) :] for key in self.server.objects if key.startswith(prefix))
        return sorted({"".join(name.partition(delimiter)[:2]) if delimiter else name for name in names})

    def list_bucket(self, prefix, delimiter):
        store, keys = self.server, [prefix + name for name in self.below(prefix, delimiter)]
        entries = [
            f"<Contents><Key>{key}</Key><Size>{len(store.objects[key])}</Size><ETag>{store.tags[key]}</ETag></Contents>"
            if key in store.objects
            else f"<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>"
            for key in keys
        ]
        self.reply(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    def send_object(self, key):
        content, headers = self.server.objects[key], {"ETag": self.server.tags[key]}
        status, start, stop = 200, 0, len(content)
        if self.server.serves_ranges and "Range" in self.headers:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            if start >= len(content):
                return self.reply(416, b"")
            status, stop = 206, min(last + 1, stop)
            stop -= (stop - start) // 2 * (self.fault == "short")
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        if self.command == "GET":
            self.server.ranges.append((key, start, stop))
        self.reply(status, memoryview(content)[start:stop], headers)

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.fault in ("cut", "stall"):
            body, self.close_connection = body[: len(body) // 2], True
        if self.command == "GET":
            self.wfile.write(body)
        if self.fault == "stall":
            with suppress(OSError):
                self.connection.recv(1)  # until the client gives up

    def log_message(self, *arguments):
        pass
