"""The Hub client reads HF_ENDPOINT on import, so each test loads in a subprocess."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_sets import REFERENCE_LABELS, make_image_bytes, make_reference_files, write_files

COMMIT = "a" * 40
LOAD_SCRIPT = """
import json, sys, time
from image_sets import get_labels_by_split, load_source
from raysweep.config.errors import SweepError
from raysweep.data.images import hub

for source in sys.argv[1:]:
    start = time.monotonic()
    try:
        result = get_labels_by_split(load_source(source))
    except SweepError as error:
        result = str(error)
    print(json.dumps([result, time.monotonic() - start]))
"""
CHECKPOINT_SCRIPT = """
import json, sys
from raysweep.config.errors import SweepError
from raysweep.models.backbones.checkpoint import load_checkpoint

for checkpoint in sys.argv[1:]:
    try:
        load_checkpoint(checkpoint)
    except SweepError as error:
        print(json.dumps([str(error), 0]))
"""
EXPECTED = json.loads(json.dumps(REFERENCE_LABELS))


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        owner, name, *path_components = [*path.removeprefix("/api").removeprefix("/datasets")[1:].split("/"), "", ""]
        files = self.server.repositories.get(f"{owner}/{name}")
        self.server.requests.append(path)
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if files is None:
            status, body = 404, b"{}"
            headers["X-Error-Code"] = "RepoNotFound"
        elif isinstance(files, int):
            status, body = files, b"{}"
            headers["X-Error-Code"] = "GatedRepo" if status == 403 else ""
        elif path_components[0] == "resolve" and path_components[2] not in {file.split("/")[0] for file in files}:
            status, body = 404, b"{}"
            headers["X-Error-Code"] = "EntryNotFound"
        elif path_components[0] == "resolve":
            file = "/".join(filter(None, path_components[2:]))
            self.server.fetched.add(file)
            body = files[file]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        elif path_components[0] == "tree":
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": COMMIT} for file in files]
            body = json.dumps(tree).encode()
        else:
            info = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
            body = json.dumps(info).encode()
        self.send_response(status)
        for header, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    layout = make_reference_files("data/{split}/{label}/{number}.jpg", validation="val")
    directory = write_files(tmp_path / "images", layout | {"__MACOSX/data/train/cat/._1.jpg": b"stub"})
    archive = Path(shutil.make_archive(str(directory), "zip", directory)).read_bytes()
    tables = {}
    for split, split_labels in REFERENCE_LABELS.items():
        sink = pa.BufferOutputStream()
        pq.write_table(
            pa.table({"img": list(map(make_image_bytes, split_labels)), "label": list(split_labels.values())}), sink
        )
        tables[f"data/{split}-00000-of-00001.parquet"] = sink.getvalue().to_pybytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.fetched, server.requests = set(), []
        server.repositories = {
            "someone/zipped": {"zipped.py": b"raise SystemExit", "images.zip": archive},
            "someone/tables": {"README.md": b"Tables", "data/test_ood-00000-of-00001.parquet": b"", **tables},
            "someone/gated": 403,
            "someone/limited": 429,
            "someone/pickled": {
                "config.json": b'{"model_type": "vit"}',
                "preprocessor_config.json": b'{"image_processor_type": "ViTImageProcessor"}',
                "pytorch_model.bin": b"",
            },
            "someone/script": {"script.py": b"raise SystemExit"},
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load_in_subprocess(port, home, *sources, script=LOAD_SCRIPT):
    """Return each source's labels or error message, and each load duration in seconds."""
    inherited_environment = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("HF_", "DISABLE_SAFETENSORS")) and "proxy" not in k.lower()
    }
    hub_environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(home / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_ETAG_TIMEOUT": "100000",
    }
    process = subprocess.run(
        [sys.executable, "-c", script, *sources],
        env=inherited_environment | hub_environment,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (process.returncode, process.stderr) == (0, "")
    return zip(*map(json.loads, process.stdout.splitlines()), strict=True)


def test_downloaded_datasets_load_offline(hub, tmp_path):
    sources = ["someone/zipped", "someone/tables", "someone/missing", "someone/script"]
    (zipped, tables, missing, script), _ = load_in_subprocess(hub.server_port, tmp_path, *sources)
    assert zipped == tables == EXPECTED
    assert {Path(name).suffix for name in hub.fetched} == {".zip", ".parquet", ".md"}
    assert {path.split("/")[5] for path in hub.requests if "/resolve/" in path} == {COMMIT}
    assert missing.startswith("No such directory or file: someone/missing, and no such dataset")
    assert "neither Parquet files nor a single zip" in script

    next((tmp_path / "hf").glob("hub/*tables/snapshots/*/data/validation*")).unlink()
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        (zipped, partial, new), seconds = load_in_subprocess(closed_socket.getsockname()[1], tmp_path, *sources[:3])
    assert zipped == EXPECTED
    for message in partial, new:
        assert message.startswith("Can't fetch someone/")
        assert "--data" in message
    assert max(seconds) < 4


def test_unresponsive_hub_times_out(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        (message,), (seconds,) = load_in_subprocess(unresponsive_server.getsockname()[1], tmp_path, "someone/zipped")
    assert "timed out" in message
    assert "--data" in message
    assert seconds < 10


@pytest.mark.parametrize("script", [LOAD_SCRIPT, CHECKPOINT_SCRIPT], ids=["dataset", "checkpoint"])
def test_refusals_are_explained_and_no_conversion_is_requested(hub, tmp_path, script):
    sources = ["someone/gated", "someone/limited", "someone/pickled"]
    (gated, limited, pickled), _ = load_in_subprocess(hub.server_port, tmp_path, *sources, script=script)
    assert "it is gated. Accept its terms on the Hub, then run `hf auth login`" in gated
    assert "rate limit is exceeded (HTTP 429)" in limited
    if script == CHECKPOINT_SCRIPT:
        assert "safetensors weights" in pickled
        # A conversion starts by listing the repository's commits and pull requests.
        assert not [path for path in hub.requests if "/commits" in path or "/discussions" in path]
        assert f"/someone/pickled/resolve/{COMMIT}/model.safetensors" in hub.requests
