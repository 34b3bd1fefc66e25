"""A loopback HTTP server with range requests. Words in a file's name select a failure mode."""

import http.server
import re
import zlib
from contextlib import suppress


def serve(directory, connection):
    """Serve `directory` forever, after sending the port number through `connection`."""
    truncated_paths, unavailable_paths = set(), set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = directory / self.path.partition("?")[0].lstrip("/")
            if not path.is_file():
                self.send_error(404)
                return
            content = path.read_bytes()
            span = re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            span = None if "no-ranges" in path.name else span
            start = int(span[1]) if span else 0
            part = content[start : int(span[2]) + 1] if span else content
            is_late = start + len(part) > len(content) // 2
            if ("503-late" in path.name and start > 0) or (
                "503-once" in path.name and path not in unavailable_paths
            ):
                unavailable_paths.add(path)
                self.send_error(503)
                return
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(len(part)))
            if "dated" in path.name:
                self.send_header("Last-Modified", self.date_time_string(path.stat().st_mtime))
            else:
                self.send_header("ETag", f'"{zlib.crc32(content)}"')
            if span:
                self.send_header(
                    "Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(content)}"
                )
            self.end_headers()
            if self.command == "HEAD":
                return
            is_first_drop = "drops-once" in path.name and not truncated_paths
            if is_late and ("drops-always" in path.name or is_first_drop):
                truncated_paths.add(path)
                part = part[: len(part) // 2]
            if "token" in self.path:
                with (directory / "sizes.log").open("a") as log:
                    print(len(part), file=log)
            with suppress(ConnectionError):  # GDAL aborts a response that ignores the range.
                self.wfile.write(part)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        connection.send(server.server_port)
        server.serve_forever()
