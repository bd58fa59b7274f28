# SPDX-License-Identifier: GPL-2.0
"""Until an option asks for a part, vLLM is as it was. Then an interface that differs is refused."""

import pkgutil
import subprocess
import sys
import textwrap

import libgmm.vllm
import pytest
from libgmm.vllm import _interfaces
from vllm.config.load import LoadConfig

import libgmm

USES = [(part, names) for part, each in _interfaces.PARTS.items() for names in each.uses]
CLASSES = {part: name for name, (_, part) in libgmm.vllm._CLASSES.items()}


def run(script, directory):
    command = [sys.executable, "-B", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_registering_needs_no_vllm_and_imports_no_framework(tmp_path):
    script = """
        import sys, libgmm.vllm
        libgmm.vllm.register()
        assert not {"torch", "vllm"} & sys.modules.keys()
    """
    run(script, tmp_path)


@pytest.mark.parametrize("early", [False, True])
def test_a_vllm_whose_registries_differ_still_starts(tmp_path, early):
    for name in libgmm.vllm._REGISTRIES:
        (directory := tmp_path / name.replace(".", "/")).mkdir(parents=True)
        (directory / "__init__.py").write_text("def register_model_loader(): pass\n")
    script = f"""
        import importlib, libgmm.vllm
        def start():
            for name in libgmm.vllm._REGISTRIES:
                module = importlib.import_module(name)
                assert type(module.__loader__).__name__ == "SourceFileLoader"
        {"start()" if early else ""}
        libgmm.vllm.register()
        start()
    """
    run(script, tmp_path)


def test_without_options_no_part_is_used(start, first):
    libgmm.vllm.register()  # a second time, as vLLM may
    from vllm.model_executor.model_loader import get_model_loader

    worker = start(first, enable_sleep_mode=True)
    parts = worker, worker.sleep_mode_backend, get_model_loader(worker.load_config)
    assert [type(each).__module__.partition(".")[0] for each in parts] == ["vllm"] * 3


@pytest.mark.parametrize("part", _interfaces.PARTS)
def test_the_wheel_has_the_interfaces_and_is_named_as_tried(part):
    import vllm

    assert vllm.__version__ in _interfaces.PARTS[part].tried
    cls = getattr(libgmm.vllm, CLASSES[part])
    assert not getattr(cls, "__abstractmethods__", None)


@pytest.mark.parametrize("part", _interfaces.PARTS)
def test_every_override_is_in_the_table(part):
    """Or vLLM could rename the method, and the override would silently stop running."""
    listed = {names.rpartition(".")[2] for names in _interfaces.PARTS[part].uses}
    classes = getattr(libgmm.vllm, CLASSES[part]).__mro__
    base = next(cls for cls in classes if cls.__module__.startswith("vllm."))
    ours = {
        k for cls in classes[: classes.index(base)] for k, v in vars(cls).items() if callable(v)
    }
    assert {name for name in ours if hasattr(base, name)} - listed <= {"__init__"}


def test_each_missing_name_is_refused(monkeypatch):
    for part, names in USES:
        for name in names.split("|"):
            module, _, path = name.partition(":")
            holder, _, last = path.rpartition(".")
            owner = pkgutil.resolve_name(f"vllm.{module}:{holder}")
            if last == "__init__":
                monkeypatch.setattr(owner, last, lambda self, other: None)
            for each in getattr(owner, "__mro__", [owner]):
                if last in vars(each) and last != "__init__":
                    monkeypatch.delattr(each, last)
        first = names.split("|")[0].replace(":", ".")
        with pytest.raises(libgmm.Error, match=f"{part} cannot be used.*vllm.{first}.*tried: 0"):
            getattr(libgmm.vllm, CLASSES[part])
        monkeypatch.undo()


def test_another_signature_refuses_that_part_alone(monkeypatch):
    from vllm.device_allocator.sleep_mode_backend import CuMemBackend, SleepModeBackendFactory
    from vllm.model_executor.model_loader import get_model_loader

    monkeypatch.setattr(CuMemBackend, "suspend", lambda self, level=1: None)
    with pytest.raises(libgmm.Error, match=r"suspend takes \(self, level\), not \(self, discard"):
        SleepModeBackendFactory.get_backend_class("gmm")
    assert isinstance(get_model_loader(LoadConfig(load_format="gmm")), libgmm.vllm.Loader)
