# SPDX-License-Identifier: GPL-2.0
"""pip installs the package, and its commands: from a wheel, from a git URL, and editable."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from conftest import BUILD, TOP

pytestmark = pytest.mark.skipif(
    not os.environ.get("GMM_TEST_ALL"),
    reason="builds the library; scripts/test --all runs it",
)

ENV = {k: v for k, v in os.environ.items() if not k.startswith(("GMM_", "PYTHON", "LD_"))}
ENV["CFLAGS"] = "-Og"  # which builds sooner
if shutil.which("ccache"):  # so that the second build takes the objects of the first
    ENV["CC"] = f"ccache {ENV.get('CC', 'cc')}"

FROM_THE_SYSTEM = r"lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so|ld-linux"

ALONE = """
import importlib.util, libgmm
assert not importlib.util.find_spec("numpy")
libgmm.save({1: b"bytes"}, "state")
assert libgmm.load("state") == {1: b"bytes"}
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libgmm" in line})
"""

MODEL = """
import os, torch, libgmm.torch as gmm
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM as Model

name = "distilbert/distilgpt2"
def logits(model):
    return model.eval()(torch.arange(1000, 1032)[None]).logits

original = Model.from_pretrained(name)
expected = logits(original)
assert expected.std() > 1

original.config.save_pretrained("copy")
gmm.save_file(gmm.load_file(hf_hub_download(name, "model.safetensors")), "copy", shard_size="200M")
assert len(os.listdir("copy")) == 4
assert torch.equal(logits(Model.from_pretrained("copy")), expected)

gmm.save_model(original, "copy")
assert torch.equal(logits(Model.from_pretrained("copy")), expected)
for weight in original.parameters():
    weight.data.zero_()
assert gmm.load_model(original, "copy") == ([], [])
assert torch.equal(logits(original), expected)
"""

GPU = """
import libgmm
try:
    print(libgmm.Context("cuda").device)
except libgmm.Error as error:
    print(error)
"""


def run(directory, *command, **env):
    done = subprocess.run(command, cwd=directory, env=ENV | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def away():
    """A directory outside the checkout, with the wheel and the unpacked sdist."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run(directory, sys.executable, "-m", "venv", "builder")
        # It is the install from git that shows pyproject.toml to name all of these.
        tools = "build", "hatchling", "patchelf"
        run(directory, "builder/bin/pip", "install", "--no-compile", *tools)
        env = {"PATH": f"{name}/builder/bin:{ENV['PATH']}", "CCACHE_DIR": f"{name}/ccache"}
        run(directory, "builder/bin/python", "-m", "build", "--no-isolation", "-o", ".", TOP, **env)
        with tarfile.open(next(directory.glob("*.tar.gz"))) as sdist:
            sdist.extractall(directory / "sdist", filter="data")
        yield directory


def use_commands(directory, home):
    """Runs the environment's commands, whose own files must all be under `home`."""
    gmm, cache = "bin/gmm", {"GMM_SHARED_DIR": str(directory / "cache")}
    version = run(directory, "bin/python", "-c", "import libgmm; print(libgmm.__version__)")
    for command in gmm, "bin/gmmstat":
        assert version.strip() in run(directory, command, "--version")
    assert json.loads(run(directory, "bin/gmmstat", "--json", **cache))

    run(directory, gmm, "verify", "--strict", "state")
    assert run(directory, gmm, "cat", "state", "1") == "bytes"
    run(directory, gmm, "cache", "add", "state", **cache)
    assert "/state" in run(directory, gmm, "cache", "ls", **cache)
    run(directory, gmm, "cache", "rm", "--all", **cache)
    assert "/state" not in run(directory, gmm, "cache", "ls", **cache)
    failed = subprocess.run([gmm, "verify", "absent"], cwd=directory, env=ENV, capture_output=True)
    assert failed.returncode and b"absent" in failed.stderr

    [lib] = home.glob("**/libgmm/lib")
    for command in "gmm", "gmmstat":
        listing = run(lib, "ldd", command, LD_LIBRARY_PATH=str(BUILD / "lib"))
        for name, path in re.findall(r"(\S+) => (\S+)", listing):
            assert re.match(FROM_THE_SYSTEM, name) or Path(path).is_relative_to(home), listing
    if (lib / "libgmm_watch.so").exists():
        # The signals that Python ignores must not stay ignored.
        script = 'echo "$LD_PRELOAD"; grep SigIgn /proc/$$/status'
        shim, _, ignored = run(directory, gmm, "watch", "sh", "-c", script).split()
        assert shim == str(lib.resolve() / "libgmm_watch.so")
        assert not int(ignored, 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


def install_and_use(away, name, requirement, **env):
    directory = away / name
    run(away, sys.executable, "-m", "venv", "--without-pip", directory)
    python = directory / "bin/python"
    run(away, "builder/bin/pip", "--python", python, "install", requirement, **env)
    mapped = run(directory, "bin/python", "-c", ALONE).split()
    use_commands(directory, directory)
    assert len(mapped) == 6 and all(Path(file).is_relative_to(directory) for file in mapped)

    # From here on it borrows PyTorch and transformers.
    [packages] = directory.glob(f"lib/python{sysconfig.get_python_version()}/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(directory, "bin/python", "-c", MODEL)
    shutil.rmtree(directory / "copy")
    return directory


def ask_for_a_gpu(directory):
    if not (BUILD / "tests/double/libcuda.so.1").exists():
        pytest.skip("the CUDA double needs the CUDA toolkit")
    return run(directory, "bin/python", "-c", GPU, LD_LIBRARY_PATH=str(BUILD / "tests/double"))


def test_the_wheel_holds_all_that_it_needs(away):
    with zipfile.ZipFile(next(away.glob("*.whl"))) as wheel:
        wheel.extractall(away / "wheel")
    [info] = away.glob("wheel/*.dist-info")
    licences = set(os.listdir(info / "extra_metadata/licenses"))
    assert {"jansson", "liburing", "minizip", "xxhash", "zlib"} <= licences
    assert {"bzip2", "elfutils", "libnl", "xz"} <= licences
    texts = [
        file.read_text() for file in info.glob("extra_metadata/licenses/**/*") if file.is_file()
    ]
    assert sum(text.lstrip().startswith("GNU LESSER GENERAL") for text in texts) >= 2
    assert not re.search(r"^Requires-Dist(?!.*extra ==)", (info / "METADATA").read_text(), re.M)
    assert (away / "wheel/libgmm/py.typed").exists()

    bundled = set(os.listdir(away / "wheel/libgmm/lib"))
    assert {shim.name for shim in BUILD.glob("lib/libgmm_*.so")} <= bundled
    for name in bundled:
        section = run(away / "wheel/libgmm/lib", "readelf", "-d", name)
        # Or it would be given to whatever else in the process asks for that library.
        assert all(each.startswith("libgmm") for each in re.findall(r"SONAME.*\[(.*)\]", section))
        for needed in set(re.findall(r"NEEDED.*\[(.*)\]", section)) - bundled:
            assert re.match(FROM_THE_SYSTEM, needed) and (name == "gmm" or "++" not in needed)


def test_from_the_wheel(away):
    directory = install_and_use(away, "from-wheel", next(away.glob("*.whl")))
    assert ask_for_a_gpu(directory) == "cuda:0\n"


def test_from_a_git_url_without_nvcc(away):
    [source] = away.glob("sdist/*")
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.org"
    for step in ["init"], ["add", "."], [*identity, "commit", "-m", "Test"]:
        run(source, "git", *step)
    url = f"git+{source.as_uri()}"
    directory = install_and_use(away, "from-git", url, NVCC="", CCACHE_DIR=f"{away}/ccache")
    assert "built without the CUDA toolkit" in ask_for_a_gpu(directory)


def test_editable(away):
    [sdist] = away.glob("*.tar.gz")
    with tarfile.open(sdist) as files:
        files.extractall(away / "editable-source", filter="data")
    [source], directory = away.glob("editable-source/*"), away / "editable"
    run(away, sys.executable, "-m", "venv", "--without-pip", directory)
    pip = "builder/bin/pip", "--python", directory / "bin/python"
    run(away, *pip, "install", "-e", source, NVCC="", CCACHE_DIR=f"{away}/ccache")
    run(directory, "bin/python", "-c", ALONE)
    use_commands(directory, source)
