# SPDX-License-Identifier: GPL-2.0
"""A store in C, file objects, fsspec's URLs and hf:// names."""

import gzip
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref

import fsspec
import pytest
from libgmm.numpy import load_file, save, save_file
from programs import BUILD, TOP
from sample import TENSORS, check

import libgmm


@pytest.fixture
def one(root):
    return root / "bucket/one.safetensors"


class Stream:
    """Has nothing but read()."""

    def __init__(self, data):
        self.read = io.BytesIO(data).read


class Hooked(io.BytesIO):
    """Calls `hook` before each read from `start` on."""

    def __init__(self, data, hook, start=0):
        super().__init__(data)
        self.hook, self.start = hook, start

    def read(self, size):
        if self.tell() >= self.start:
            self.hook()
        return super().read(size)


def test_a_store_in_c(root, tmp_path):
    program, source = tmp_path / "store_client", TOP / "tests/remote/store_client.c"
    flags = f"-I{TOP}/libgmm/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lgmm"
    subprocess.run(["cc", f"-o{program}", source, *flags], check=True)
    subprocess.run([program, root / "bucket/sharded/model.safetensors.index.json"], check=True)


def test_file_objects_load(one):
    data = one.read_bytes()
    after_prefix = io.BytesIO(b"prefix" + data)
    after_prefix.seek(6)
    with one.open("rb") as real, gzip.open(io.BytesIO(gzip.compress(data, 0))) as packed:
        for file in real, after_prefix, Stream(data), packed:
            check(load_file(file, backend="mmap"))
        assert not real.closed


def test_small_tensors_take_few_reads(one):
    reads = []
    with libgmm.safe_open(Hooked(one.read_bytes(), lambda: reads.append(1)), "np") as file:
        check({name: file.get_tensor(name) for name in file.offset_keys()})
    assert len(reads) < 40


def test_a_file_object_is_let_go(one):
    file = Hooked(one.read_bytes(), int)
    gone = weakref.ref(file)
    load_file(file)
    del file
    deadline = time.monotonic() + 5
    while gone() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not gone()


@pytest.mark.parametrize("start", [0, 9 << 20])
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_a_callbacks_exception_is_the_callers(one, start, kind):
    exception = kind("mine")

    def hook():
        raise exception

    with pytest.raises(kind) as failure:
        load_file(Hooked(one.read_bytes(), hook, start))
    assert failure.value is exception


def test_ctrl_c_is_not_lost_in_a_small_read(one):
    def hook():
        # There a handler could raise before the callback's first line, where nothing catches it.
        assert threading.current_thread() is not threading.main_thread()
        os.kill(os.getpid(), signal.SIGINT)

    hooked = Hooked(one.read_bytes(), hook, 1 << 20)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with libgmm.safe_open(hooked, "np") as file, pytest.raises(KeyboardInterrupt):
        file.get_slice("large.2")[5]
    signal.signal(signal.SIGINT, handler)


def test_wrong_objects_are_refused(one, root):
    with one.open() as text, pytest.raises(TypeError, match="mode 'rb'"):
        load_file(text)
    with pytest.raises(TypeError, match="not int"):
        load_file(3)
    with pytest.raises(ValueError, match="a variant needs a directory"):
        load_file(io.BytesIO(), variant="fp16")
    with pytest.raises(libgmm.FormatError, match="truncated"):
        load_file(io.BytesIO(one.read_bytes()[:-1]))
    index = (root / "bucket/sharded/model.safetensors.index.json").read_bytes()
    with pytest.raises(ValueError, match="no shards beside it"):
        load_file(io.BytesIO(index))


@pytest.mark.parametrize("through", ["object", "fsspec"])
def test_a_file_that_changes_is_an_error(one, tmp_path, through):
    path = shutil.copy(one, tmp_path)
    os.utime(path, (1, 1))
    with open(path, "rb") as real, open(path, "r+b", buffering=0) as writer:
        source = real if through == "object" else f"file://{path}"
        with libgmm.safe_open(source, "np", verify=False) as file:
            writer.seek(1 << 20)
            writer.write(b"new")
            with pytest.raises(libgmm.FormatError, match="changed while it was being read"):
                file.get_tensor("large.2")


def test_no_callback_starts_once_python_exits(one, python):
    """A load that reads ahead would never return from one. A new load at exit still works."""
    script = """
        import atexit, sys

        @atexit.register
        def after_libgmms_handler():
            try:
                file.get_tensor("large.2")
            except libgmm.Error as failure:
                print(failure)
            print(len(libgmm.safe_open(open(sys.argv[1], "rb"), "np").get_tensor("large.2")))

        import libgmm
        file = libgmm.safe_open(open(sys.argv[1], "rb"), "np")
    """
    assert python(script, one) == f"{one}: the store has been stopped\n1024\n"


def test_fsspec_urls_load(root, tmp_path):
    memory = fsspec.filesystem("memory")
    memory.put(str(root / "bucket/sharded"), "/sharded", recursive=True)
    check(load_file("memory://sharded"))
    archive = shutil.make_archive(tmp_path / "archive", "zip", root / "bucket/sharded")
    check(load_file(f"zip://model.safetensors.index.json::file://{archive}"))

    small = {"a": TENSORS["small.000"]}
    memory.pipe("/sharded/model.fp16.safetensors", save(small))
    check(load_file("memory://sharded", variant="fp16"), small)
    with pytest.raises(FileNotFoundError, match="^memory://sharded: .* variant"):
        load_file("memory://sharded", variant="bf16")
    memory.rm(memory.glob("/sharded/model-*")[0])
    with pytest.raises(FileNotFoundError, match="shard .* is missing"):
        load_file("memory://sharded")
    with pytest.raises(FileNotFoundError, match="memory://nothing"):
        load_file("memory://nothing")
    memory.rm("/sharded", recursive=True)


@pytest.mark.parametrize(
    "url, module", [("memory://a", "fsspec.core"), ("hf://a/b", "huggingface_hub")]
)
def test_a_missing_package_is_named(url, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"needs {module.split('.')[0]}; install it"):
        load_file(url)


def test_hf_names_fetch_only_the_weights(tmp_path, monkeypatch):
    """Against a stand-in for the two calls of huggingface_hub."""
    import huggingface_hub as hub
    from huggingface_hub.utils import filter_repo_objects

    repo, snapshot, revisions = tmp_path / "repo", tmp_path / "c0ffee", []
    tensors = {name: TENSORS[name] for name in ("small.000", "small.001")}
    (repo / "unet").mkdir(parents=True)
    save_file(tensors, repo / "text[1]", shard_size=900)
    for name in "unet/diffusion_pytorch_model.fp16", "unet/diffusion_pytorch_model", "model":
        save_file({name: TENSORS["empty"]}, repo / f"{name}.safetensors")
    (repo / "text[1]/pytorch_model.bin").touch()

    def files(directory):
        return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}

    def download(name, *, repo_type, revision, allow_patterns):
        revisions.append(revision)
        for file in filter_repo_objects(files(repo), allow_patterns=allow_patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(repo / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "list_repo_files", lambda name, **_: files(repo))
    monkeypatch.setattr(hub, "snapshot_download", download)

    check(load_file("hf://me/model@refs/pr/7/text[1]"), tensors)
    assert revisions == ["refs/pr/7", "c0ffee"]
    assert len(files(snapshot)) == 3 and "text[1]/pytorch_model.bin" not in files(snapshot)
    (name,) = load_file("hf://me/model/unet", variant="fp16")
    assert name.endswith(".fp16") and len(files(snapshot)) == 4
    assert list(load_file("hf://me/model/model.safetensors")) == ["model"]
    with pytest.raises(FileNotFoundError, match="no such file or directory"):
        load_file("hf://me/model/vae")
    with pytest.raises(ValueError, match="the form is"):
        load_file("hf://model")


def test_a_model_on_the_hub(python):
    """The one test that leaves this machine, for the model that other suites fetch too."""
    import huggingface_hub as hub

    try:
        hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as failure:
        pytest.skip(f"the hub cannot be reached: {type(failure).__name__}")
    script = """
        import libgmm
        for name in "", "@main/model.safetensors":
            with libgmm.safe_open("hf://distilbert/distilgpt2" + name, "np") as file:
                print(file.get_tensor("transformer.ln_f.bias").shape)
    """
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
    for offline in "0", "1":
        assert python(script, HF_HUB_OFFLINE=offline, **quiet) == "(768,)\n" * 2
