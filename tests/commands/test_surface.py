# SPDX-License-Identifier: GPL-2.0
"""What scripts may rely on: the commands' options, the JSON's keys and types, and the metrics.

Each line in surface/ is a promise that has been released. Add lines for what is new, and never
change or remove one. A line that starts with "?" is about what only some machines show.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import graph_files
import pytest
import reference
import test_graph_imported as imported
import test_watch
import trace_files
from gmm_keys import TENSORS, keys, view
from programs import BUILD, TOP, runner
from test_graph_show import KERNEL, with_kernel

HERE = Path(__file__).parent
gmmstat = runner("bin/gmmstat", "host")


def promises(name):
    return set((HERE / "surface" / name).read_text().splitlines())


def hold(name, found):
    lines = promises(name)
    broken = {line for line in lines if line[0] != "?"} - found
    assert sorted(broken) == [], "these were released, and must stay"
    new = found - {line.removeprefix("? ") for line in lines}
    assert sorted(new) == [], f"add these to surface/{name}"


def kinds(value, at):
    """A line for each key, with its type. An id and an address are types of their own."""
    if isinstance(value, dict):
        return {f"{at} object"}.union(*(kinds(v, f"{at}.{k}") for k, v in value.items()))
    if isinstance(value, list):
        return {f"{at} array"}.union(*(kinds(each, f"{at}[]") for each in value))
    if isinstance(value, str) and re.fullmatch("0x[0-9a-f]+", value):
        return {f"{at} address"}
    if isinstance(value, str) and re.search(r"\.id(_in_file)?$", at) and value.isdecimal():
        return {f"{at} id"}
    names = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
    return {f"{at} {names[type(value)]}"}


def test_the_commands_operands_and_options(gmm):
    found = set()
    usage = r"^  (gmm [a-z-]+(?: [a-z-]+)?)((?: [A-Z\[]\S*)*)"
    for name, operands in re.findall(usage, gmm("--help").stdout.decode(), re.M):
        text = gmm(*name.split()[1:], "--help").stdout.decode()
        found.add(name + operands)
        found |= {f"{name} {o}" for o in re.findall(r"^  (--\S+(?: [A-Z]+\b)?)", text, re.M)}
    text = gmmstat("--help").stdout.decode()
    found |= {f"gmmstat {o}" for o in re.findall(r"^ +((?:-\w, )?--\S+(?: [A-Z]+\b)?)", text, re.M)}
    hold("options.txt", found)


def test_the_json_of_gmm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GMM_SHARED_DIR", str(tmp_path / "cache"))
    gmm, found = runner("bin/gmm", "host"), set()

    def ask(command, *args):
        found.update(
            kinds(json.loads(gmm(*command.split(), *args, "--json").stdout), command + ":")
        )

    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    tensors = {"w": ("F32", [4], bytes(16)), "x": ("F32", [1], bytes(4))}
    reference.write(tmp_path / "model/model.safetensors", tensors, {"KEY": "text"})
    ask("ls", "model")
    ask("ls", reference.write(tmp_path / "views", TENSORS, keys(TENSORS, turned=view())))
    ask("verify", "model")
    ask("convert", "model", "copy")
    ask("load", "model")
    ask("load", "model", "--cache", "--budget=1")
    ask("cache add", "model")
    for command in ["cache ls"], ["cache rm", "model"], ["cache prune", "--budget=1"]:
        for cast in [], ["--dtype=f16"]:
            gmm("cache", "add", "model", *cast)
        ask(*command)

    ask("graph show", graph_files.write(tmp_path / "g", {"g": with_kernel()}, [KERNEL]))
    ask("graph show", imported.write(tmp_path / "g", imported.launching()))
    bare = graph_files.graph([], [], [imported.node("empty", [])]) | {"opaque": False}
    ask("graph show", imported.write(tmp_path / "g", bare, arena=None))
    ask("graph replay", graph_files.write(tmp_path / "g", {"g": graph_files.shift()}), "model")

    nodes = [trace_files.node(n, [trace_files.tensor(5)], [trace_files.tensor(6)]) for n in (2, 3)]
    (tmp_path / "trace").write_bytes(trace_files.document(nodes)[:-40])
    ask("trace stats", "trace", "--all")
    ask("trace fix", "trace", "fixed")
    ask("trace replay", "trace")
    hold("gmm.txt", found)


@pytest.mark.skipif(not test_watch.CLIENT.exists(), reason="needs the CUDA toolkit")
def test_the_json_of_watch():
    """Faults need the module, so tests/watch checks their keys."""
    report = json.loads(test_watch.gmm("watch", "--json", test_watch.CLIENT, "leak").stdout)
    del report["never_unregistered"][0]["stack"][1:]
    hold("watch.txt", kinds(report, "watch:"))


def test_the_json_of_the_doctor(gmm, tmp_path):
    report = json.loads(gmm("doctor", tmp_path, "--folder", tmp_path / "cache", "--json").stdout)
    found = set().union(*(kinds(c.pop("facts"), f"{c['check']}:facts") for c in report["checks"]))
    hold("doctor.txt", found | kinds(report, "doctor:"))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    program = tmp_path_factory.mktemp("gmmstat") / "reports"
    sources = [f"tools/gmmstat/{name}.c" for name in ("metrics", "json", "prometheus", "format")]
    sources += ["libgmm/core/escape.c", HERE / "gmmstat_reports.c"]
    flags = ["-D_GNU_SOURCE", "-Ilibgmm", "-Ilibgmm/include", "-Ikmod/uapi"]
    subprocess.run(["cc", *flags, *sources, "-o", program], cwd=TOP, check=True)
    return lambda what: subprocess.check_output([program, what], text=True)


def test_the_json_of_gmmstat(reports):
    samples = reports("samples").splitlines() + [gmmstat("--json").stdout]
    found = set().union(*(kinds(json.loads(line), "sample:") for line in samples))
    for event in map(json.loads, reports("events").splitlines()):
        found |= kinds(event, f"{event['event']}:")
    hold("gmmstat.txt", found)


def test_the_metrics_and_their_labels(reports):
    text = reports("metrics")
    types = dict(re.findall(r"^# TYPE (\w+) (\w+)$", text, re.M))
    found = {
        " ".join([name, types[name], *sorted(re.findall(r'(\w+)="', labels))])
        for name, labels in re.findall(r"^(\w+)({.*})? \d+$", text, re.M)
    }
    hold("metrics.txt", found)


def test_the_headers_the_programs_and_the_package_are_one_release(gmm):
    header = (TOP / "libgmm/include/libgmm/version.h").read_text()
    parts = dict(re.findall(r"^#define GMM_VERSION_(\w+) (\d+)$", header, re.M))
    release = "{MAJOR}.{MINOR}.{PATCH}".format(**parts)
    assert gmm("--version").stdout.decode() == f"gmm {release}\n"
    assert gmmstat("--version").stdout.decode() == f"gmmstat {release}\n"
    package = {}
    exec((TOP / "libgmm/python/libgmm/_version.py").read_text(), package)
    assert package["__version__"] == release


@pytest.mark.parametrize("name", ["GMM_DEVICE", "GMM_DEBUG", "GMM_SHARED_BUDGET"])
def test_a_wrong_setting_is_a_failure_and_an_empty_one_is_none(tmp_path, name):
    model = reference.write(tmp_path / "model", {"w": ("U8", [1], b"1")})
    env = os.environ | {"GMM_SHARED_DIR": str(tmp_path / "cache"), "GMM_DEVICE": "host"}
    command = [BUILD / "bin/gmm", "load", model, "--cache"]
    done = subprocess.run(command, env=env | {name: "nonsense"}, capture_output=True)
    assert done.returncode == 1 and b"nonsense" in done.stderr
    assert subprocess.run(command, env=env | {name: ""}, capture_output=True).returncode == 0


@pytest.mark.parametrize("command", ["gmm doctor", "gmm --version", "gmmstat"])
def test_a_closed_output_is_a_failure(command, tmp_path):
    program, *args = command.split()
    shell = ["sh", "-c", '"$@" <&- >&-', "sh", BUILD / "bin" / program, *args]
    done = subprocess.run(shell, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == f"{program}: cannot write the output: Bad file descriptor\n"
