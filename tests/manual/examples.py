# SPDX-License-Identifier: GPL-2.0
"""Runs, parses or skips each block of code, as marks.py says."""

import ast
import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import yaml
from blocks import TOP
from marks import MARKS, Python, Shell, Skip, Text
from sample_files import write_files, write_gpt2
from tap import Failed, Skipped, case, expect_none, output_of

HERE = Path(__file__).resolve().parent
BUILD = TOP / "build"
DOUBLE = BUILD / "tests/double"
NVCC = os.environ["NVCC"]
DEVICES = "host", "cuda"
CFLAGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Wno-missing-field-initializers", "-Werror"]
CFLAGS += [f"-I{TOP}/libgmm/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib"]


def need_double():
    if not NVCC:
        raise Skipped("the double and cuda.h need the CUDA toolkit")


def marks_of(block):
    return [start for start in MARKS.get(block.page, {}) if block.text.startswith(start)]


def without_numbers(text):
    """Addresses and ids differ from run to run, and a page wraps its lines."""
    return re.sub(r"0x[0-9a-f]+", "0x", text).split()


class Examples:
    def __init__(self, work, blocks):
        self.work, self.blocks, self.torch = work, blocks, None
        self.program = functools.cache(self.program)
        self.directory = functools.cache(self.directory)
        for block in blocks:
            if block.language == "c" and block.name:
                (work / f"{block.name}.inc").write_text(block.text + "\n")

    def environment(self, device):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("GMM_", "CUDA_"))}
        if device == "cuda":
            need_double()
            env["LD_LIBRARY_PATH"] = str(DOUBLE)
        return env | {
            "GMM_DEVICE": device,
            "GMM_SHARED_DIR": str(self.work / "shared"),
            "GMM_LIBRARY": str(BUILD / "lib/libgmm.so"),
            "GLOO_SOCKET_IFNAME": "lo",
            "PATH": f"{BUILD}/bin:{env['PATH']}",
            "PYTHONPATH": str(TOP / "libgmm/python"),
        }

    def directory(self, page, device):
        directory = self.work / f"on-{device}" / page
        write_files(directory)
        (directory / "build").symlink_to(BUILD)
        return directory

    def run(self, page, device, *command, may_skip=False, **env):
        env = self.environment(device) | env
        return output_of(*command, may_skip=may_skip, env=env, cwd=self.directory(page, device))

    def program(self, source, *more):
        program = self.work / source.stem
        output_of("cc", *CFLAGS, f"-I{self.work}", "-o", program, source, *more, "-lgmm")
        return program

    def whole_program(self, block, device):
        source = self.work / f"program{self.blocks.index(block)}.c"
        source.write_text(block.text + "\n")
        output = self.run(block.page, device, self.program(source), "model.safetensors")
        if without_numbers(output) != without_numbers(block.then):
            raise Failed(f"the text block after it should be:\n{output}")

    def fragment(self, page, name, device):
        found = [c for c in HERE.glob("c/*.c") if f'#include "{name}.inc"' in c.read_text()]
        if len(found) != 1:
            raise Failed('a fragment needs a ":name:", and an EXAMPLE() in tests/manual/c')
        more, env = [HERE / "c/harness.c", "-D_GNU_SOURCE", "-rdynamic"], {}
        if found[0].stem == "cuda":
            need_double()
            more += [f"-I{Path(NVCC).resolve().parent}/../include", DOUBLE / "libcuda.so.1"]
            env["LD_PRELOAD"] = str(BUILD / "lib/libgmm_record.so")
        program = self.program(found[0], *more)
        self.run(page, device, program, f"example_{name}", may_skip=True, **env)

    def c(self, block):
        calls_cuda = f'"{block.name}.inc"' in (HERE / "c/cuda.c").read_text()
        for device in ["cuda"] if calls_cuda else DEVICES:
            with case(f"{block}, on the {'double' if device == 'cuda' else 'host'}"):
                if "int main(" in block.text:
                    self.whole_program(block, device)
                else:
                    self.fragment(block.page, block.name, device)

    def shell(self, block, mark):
        if "sudo" in block.text:
            raise Failed("an example with sudo is not to be run")
        if mark.needs and not shutil.which(mark.needs):
            raise Skipped(f"only parsed: it needs {mark.needs}")
        if "step.graph" in block.text:
            self.fragment(block.page, "file", mark.device)
        if "distilgpt2/" in block.text:
            write_gpt2(self.directory(block.page, mark.device) / "distilgpt2")
        script = block.text
        if "et.json.gz" in script:
            script = f"GMM_TRACE=et.json gmm load model/; gzip et.json\n{script}"
        self.run(block.page, mark.device, "bash", "-euo", "pipefail", "-c", script)

    def python(self, block, fixture):
        if not os.environ["TORCH_PYTHON"]:
            raise Skipped("only parsed: PyTorch could not be installed")
        self.torch = self.torch or subprocess.Popen(
            [os.environ["TORCH_PYTHON"], "-B", HERE / "run_python.py"],
            env=self.environment("host"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        job = {
            "text": block.text,
            "fixture": fixture,
            "directory": str(self.directory(block.page, "host")),
        }
        print(json.dumps(job), file=self.torch.stdin, flush=True)
        if answer := json.loads(self.torch.stdout.readline() or '"the interpreter has died"'):
            raise Failed(answer)

    def marked(self, block, mark):
        if block.language == "python":
            ast.parse(block.text)
        else:
            output_of("bash", "-n", "-c", block.text)
        match mark:
            case Shell():
                self.shell(block, mark)
            case Python(fixture):
                self.python(block, fixture)
            case Skip(why, importable):
                if block.language == "python" and importable:
                    self.python(block, "")
                raise Skipped(f"only parsed: {why}")

    def check(self, block):
        marks = [MARKS[block.page][start] for start in marks_of(block)]
        if block.language == "text" or marks and isinstance(marks[0], Text):
            return
        if block.language == "c":
            return self.c(block)
        with case(block):
            if block.language == "json":
                json.loads(block.text)
            elif block.language == "yaml":
                yaml.safe_load(block.text)
            elif len(marks) == 1:
                self.marked(block, marks[0])
            else:
                raise Failed(f"it has {len(marks)} marks in tests/manual/marks.py, and needs one")

    def check_all(self):
        for block in self.blocks:
            self.check(block)
        with case("every mark has its block"):
            used = {(block.page, start) for block in self.blocks for start in marks_of(block)}
            expect_none({(page, start) for page in MARKS for start in MARKS[page]} - used)
        if self.torch:
            self.torch.communicate()
