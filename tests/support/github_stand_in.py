"""GitHub's release API on loopback, as its REST reference describes it."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        status, headers, body = self.server.routes.get(self.path, (404, {}, b'{"message": "Not Found"}'))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class GitHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.routes = {}
        self.requests = []
        self.listed = []

    def publish(self, tag, name, content, **overrides):
        asset = {
            "name": name,
            "size": len(content),
            "digest": f"sha256:{hashlib.sha256(content).hexdigest()}",
            "browser_download_url": f"{self.url}/download/{name}",
        }
        self.routes[f"/releases/tags/{tag}"] = (200, {}, json.dumps({"assets": [asset | overrides]}).encode())
        self.listed.insert(0, {"tag_name": tag, "prerelease": True, "assets": [asset | overrides]})
        self.routes["/releases?per_page=20"] = (200, {}, json.dumps(self.listed).encode())
        self.routes[f"/download/{name}"] = (302, {"Location": "/storage"}, b"")
        self.routes["/storage"] = (200, {}, content)


@contextmanager
def serving():
    with GitHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
