"""The staged server has the web UI and speaks HTTPS, as the official build does."""

import os
import shutil
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import requests

from llama_suffix.build.stage import Stage
from llama_suffix.core import process
from llama_suffix.llama.server import free_port, serve

from support.lab import wait_for

pytestmark = pytest.mark.real


def require(staged_server, name):
    extra = getattr(Stage.at(staged_server.parent).manifest, name)
    can_be_had = {"web_ui": shutil.which("npm"), "https": Path("/usr/include/openssl/ssl.h").exists()}[name]
    if not (extra.present or can_be_had or os.environ.get("CI")):
        pytest.skip(extra.detail)
    assert extra.present, extra.detail


@pytest.fixture
def certificate(staged_server, tmp_path):
    require(staged_server, "https")
    openssl = shutil.which("openssl") or pytest.skip("needs the openssl program")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject]
    subprocess.run([openssl, *request], check=True, capture_output=True)
    return certificate, key


def test_the_web_ui_is_served(staged_server, tiny_model, tmp_path):
    require(staged_server, "web_ui")
    with serve(staged_server, tiny_model, ["-c", "256"], tmp_path / "log") as server:
        assert "<script" in server.session.get(server.url).text
    with serve(staged_server, tiny_model, ["-c", "256", "--no-webui"], tmp_path / "log") as server:
        assert not server.has_page("/")


def test_it_serves_https(staged_server, tiny_model, certificate):
    port, session = free_port(), requests.Session()
    session.trust_env = False

    def is_healthy():
        assert child.poll() is None
        with suppress(requests.ConnectionError):
            return session.get(f"https://127.0.0.1:{port}/health", verify=certificate[0]).ok

    tls = ["--ssl-cert-file", certificate[0], "--ssl-key-file", certificate[1]]
    argv = [staged_server, "-m", tiny_model, "-c", "256", "--host", "127.0.0.1", "--port", str(port), *tls]
    with process.spawn(argv, stdout=subprocess.DEVNULL) as child:
        assert wait_for(is_healthy)


@pytest.mark.skipif(os.name != "posix", reason="Windows takes trusted certificates from its own store")
def test_hf_asks_a_model_hub_over_https(staged_server, certificate, tmp_path):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.socket = context.wrap_socket(hub.socket, server_side=True)
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        env = {"MODEL_ENDPOINT": f"https://127.0.0.1:{hub.server_port}/", "SSL_CERT_FILE": str(certificate[0])}
        argv = [staged_server, "-hf", "someone/model", "--port", str(free_port())]
        process.run(argv, env=env | {"HOME": str(tmp_path)}, check=False, timeout=120)
        hub.shutdown()
    assert any("someone/model" in path for path in asked)
