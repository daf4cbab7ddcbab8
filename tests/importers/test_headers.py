"""A Hub checkpoint that does not open is refused before its weights are downloaded."""

import hashlib
import json
import shutil
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from support import same_tensors
from support.foreign import SAMPLES, Folder, load
from xpu_llm import CheckpointError
from xpu_llm.importers import headers, hub

UP = "model.layers.0.mlp.experts.1.up_proj"


class Files(BaseHTTPRequestHandler):
    """Serves one folder, as every repository."""

    def do_HEAD(self):
        path = self.server.folder / self.path.partition("/resolve/")[2].partition("/")[2]
        data, part = path.read_bytes() if path.is_file() else b"", self.headers["Range"]
        status, tag = 200 if data else 404, hashlib.sha1(data).hexdigest()
        if data and self.command == "GET" and path.suffix == ".safetensors":
            (self.server.peeks if part else self.server.downloads).append(path.name)
            if part and self.server.ranges == "refused":
                status, data = 403, b""
            elif part and self.server.ranges == "served":
                status, data = 206, data[: int(part.rpartition("-")[2]) + 1]
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.send_header("ETag", tag)
        self.send_header("X-Repo-Commit", "a" * 40)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def only_local(resolve, host, *args, **kwargs):
    if host != "127.0.0.1":
        pytest.fail(f"{host} was asked, and not the mock Hub")
    return resolve(host, *args, **kwargs)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.folder, server.ranges = tmp_path / "served", "served"
        server.peeks, server.downloads = [], []
        server.load = lambda **more: load(
            "some/model", cache_dir=tmp_path / "cache", token=False, backend="torch", **more
        )
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        # Transformers' client keeps the endpoint that it was made with.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(socket, "getaddrinfo", partial(only_local, socket.getaddrinfo))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def folder(server):
    return Folder.copy_of(SAMPLES / "models" / "autoround_model_free", server.folder)


@pytest.mark.parametrize("ranges", ["served", "ignored", "refused"])
def test_opens_with_one_download_and_then_from_the_cache(ranges, server, folder, monkeypatch):
    monkeypatch.setattr(headers, "_FIRST_BYTES", 64)
    server.ranges, expected = ranges, folder.load(backend="torch").state_dict()
    assert same_tensors(server.load().state_dict(), expected)
    assert server.downloads == ["model.safetensors"] and server.peeks
    server.peeks.clear()
    server.load()
    assert server.downloads == ["model.safetensors"] and not server.peeks


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.quantization.update(quant_method="exl2"), "exl2 method.* Use a GGUF file"),
        (lambda f: f.quantization.update(rotation_config={"a": 1}), "sets rotation_config"),
        (lambda f: f.quantization.update(group_size=64), "the configuration makes it"),
        (lambda f: f.quantization.update(extra_config={UP: {"data_type": "af"}}), "4-bit af"),
        (lambda f: f.config.update(model_type="unheard_of"), "unheard_of"),
        (lambda f: f.config.update(num_hidden_layers=2), "lacks model.layers.1"),
        (lambda f: f.tensors.update({f"{UP}.hadamard": torch.ones(2)}), "hadamard .* no place"),
        (lambda f: f.tensors.pop(f"{UP}.scales"), "lacks .*scales"),
    ],
)
def test_refuses_before_any_download(change, message, server, folder):
    change(folder)
    tensors, files = folder.tensors, {}
    (folder.write() / "model.safetensors").unlink()
    for part in range(2):
        names = sorted(tensors)[part::2]
        save_file({name: tensors[name] for name in names}, folder.path / f"{part}.safetensors")
        files |= dict.fromkeys(names, f"{part}.safetensors")
    (folder.path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises((ValueError, CheckpointError), match=message):
        server.load()
    assert not server.downloads


def test_a_missing_shard_is_found_before_the_others_are_downloaded(server, folder):
    (folder.write() / "model.safetensors").rename(folder.path / "a.safetensors")
    index = {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    (folder.path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=r"lists b\.safetensors, which is missing"):
        server.load()
    assert not server.downloads


@pytest.mark.filterwarnings("ignore:.*no place for")
@pytest.mark.parametrize(
    "name",
    [
        *("autogptq_old", "compressed_act_order", "models/autoawq_split", "models/gpt_oss"),
        *("models/autoround_gpt_oss", "models/compressed_mx", "models/modelopt_stacked"),
        *("models/transformers_fp8_hybrid", "models/bitsandbytes_nf4", "models/bitsandbytes_int8"),
    ],
)
def test_every_method_passes_on_its_headers_alone(name, server, monkeypatch):
    class DownloadedError(Exception):
        pass

    def stop(path):
        raise DownloadedError

    shutil.copytree(SAMPLES / name, server.folder)
    monkeypatch.setattr(hub, "tensors_in", stop)
    with pytest.raises(DownloadedError):
        server.load()
    assert server.peeks
