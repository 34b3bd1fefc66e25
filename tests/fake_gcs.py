"""A fake Cloud Storage server on loopback, with the part of the JSON API that the clients use."""

import http.server
import json
import re
import threading
import time
from contextlib import suppress
from urllib.parse import parse_qsl, unquote, urlsplit

SIMULATED_SECOND = 0.02  # In real seconds. It scales the rate limit and the clients' backoff.


class FakeGCSServer(http.server.ThreadingHTTPServer):
    """One bucket, which accepts one write per object per `SIMULATED_SECOND`.

    Attributes:
        objects: The content of each object, by name.
        write_log: The object names of all writes, including rate-limited ones, in order.
        inject_failure: Maps a request's method and object name to an error status, or to None.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.state_lock = threading.Lock()
        self.reset_state()

    def reset_state(self):
        self.objects, self.generations, self.write_log = {}, {}, []
        self.inject_failure = lambda method, name: None

    def get_generation(self, name):
        return str(self.generations.get(name, 1) if name in self.objects else 0)

    def get_metadata(self, name):
        return {
            "kind": "storage#object",
            "name": name,
            "size": str(len(self.objects[name])),
            "generation": self.get_generation(name),
        }

    def list_objects(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        start, end = query.get("startOffset", ""), query.get("endOffset", "\x7f")
        items, prefixes = [], set()
        for name in sorted(self.objects):
            if not (name.startswith(prefix) and start <= name < end):
                continue
            if delimiter and delimiter in (suffix := name.removeprefix(prefix)):
                prefixes.add(prefix + suffix.partition(delimiter)[0] + delimiter)
            else:
                items.append(self.get_metadata(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    def handle_request(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        name = unquote(url.path.partition("/o/")[2]) or query.get("name", "")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if query.get("uploadType") == "multipart":
            parts = re.fullmatch(rb"(--\w+)\n.*?\n\n(.*?)\n\1\n.*?\n\n(.*)\n\1--", body, re.DOTALL)
            name, body = json.loads(parts[2])["name"], parts[3]
        with self.server.state_lock:  # A precondition and its write are atomic.
            response = self.build_response(name, query, body)
        self.write_response(*response)

    def do_GET(self):
        self.handle_request()

    def do_POST(self):
        self.handle_request()

    def do_PUT(self):
        self.handle_request()

    def do_DELETE(self):
        self.handle_request()

    def build_response(self, name, query, body):
        """Return the status, the body and the headers."""
        server = self.server
        if status := server.inject_failure(self.command, name):
            return status, None, {}
        generation = server.get_generation(name)
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, None, {}
        if query.get("uploadType") == "resumable":
            return 200, {}, {"Location": f"{server.url}/upload?name={name}"}
        if self.command in ("POST", "PUT"):
            return self.store_object(name, body)
        if not name:
            return 200, server.list_objects(query), {}
        if name not in server.objects:
            return 404, None, {}
        if self.command == "DELETE":
            del server.objects[name]
            return 204, b"", {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if query.get("alt") != "media":
            return 200, server.get_metadata(name), {}
        return self.read_range(server.objects[name], {"x-goog-generation": generation})

    def store_object(self, name, content):
        server, timestamp = self.server, time.monotonic_ns()
        server.write_log.append(name)
        if timestamp < server.generations.get(name, 0) + 1e9 * SIMULATED_SECOND:
            return 429, None, {}
        server.objects[name], server.generations[name] = content, timestamp
        return 200, server.get_metadata(name), {}

    def read_range(self, content, headers):
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start = int(match[1])
        part = content[start : int(match[2] or len(content)) + 1]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return 206, part, headers

    def write_response(self, status, body, headers):
        if body is None:
            body = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        with suppress(ConnectionError):  # gcsfs races two requests, and cancels the slower one.
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
