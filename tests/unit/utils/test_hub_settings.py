import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from avdetect.utils.hub_settings import TIMEOUT_VARIABLES, configure_hub_client

CONTENT = b'{"model_type": "whisper"}'
# transformers and timm download through hf_hub_download.
PROGRAM = """
import huggingface_hub.utils, pathlib
huggingface_hub.utils.send_telemetry("topic")
print(pathlib.Path(huggingface_hub.hf_hub_download("owner/model", "config.json")).read_text(), end="")
"""


@pytest.fixture
def hub_server():
    """A local server with one file. Its `requests` holds the path and the user agent of each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.server.requests.append((self.path, self.headers["User-Agent"]))
            self.send_response(200)
            self.send_header("ETag", '"etag"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(CONTENT)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("imports", ["avdetect, huggingface_hub", "huggingface_hub.file_download, avdetect"])
def test_download_succeeds_with_huge_timeouts_and_sends_no_telemetry(imports, hub_server, tmp_path):
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub_server.server_port}"}
    environment |= dict.fromkeys(TIMEOUT_VARIABLES, "1500000000")
    assert subprocess.check_output([sys.executable, "-c", f"import {imports}{PROGRAM}"], env=environment) == CONTENT
    assert {path for path, _ in hub_server.requests} == {"/owner/model/resolve/main/config.json"}
    assert not any("torch" in agent or "agent/" in agent for _, agent in hub_server.requests)


@pytest.mark.parametrize("value", ["30", "not an integer"])
def test_other_timeout_values_are_unchanged(value, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", value)
    configure_hub_client()
    assert os.environ["HF_HUB_ETAG_TIMEOUT"] == value
