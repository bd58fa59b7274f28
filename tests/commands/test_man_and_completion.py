# SPDX-License-Identifier: GPL-2.0
"""The man pages and bash's completion, held against what gmm --help says."""

import os
import pty
import re
import select
import shutil
import subprocess

import pytest
from programs import BUILD, TOP, runner

PAGES = sorted((TOP / "Documentation/man").glob("*.rst"))


@pytest.fixture(scope="module")
def commands():
    """For each command, its operands and its options, such as "--dtype T"."""
    gmm, found = runner("bin/gmm", "host"), {}
    usage = r"^  gmm ([a-z-]+(?: [a-z-]+)?)((?: [A-Z\[]\S*)*)"
    for name, operands in re.findall(usage, gmm("--help").stdout.decode(), re.M):
        text = gmm(*name.split(), "--help").stdout.decode()
        found[name] = operands.strip(), set(re.findall(r"^  (--\S+(?: [A-Z]+\b)?)", text, re.M))
    assert "--dtype T" in found["cache add"][1] and found["cat"][0] == "PATH NAME"
    return found


def terms(section):
    page = (TOP / "Documentation/man/gmm.rst").read_text()
    body = re.search(rf"^{section}\n=+\n(.*?)^[A-Z ]+\n=+$", page, re.M | re.S)[1]
    return re.findall(r"^``(.*)``\n  \S", body, re.M)


def test_the_page_has_each_command_with_its_options(commands):
    expected = {
        f"gmm {name} {operands}".strip(): {o for o in options if o not in operands}
        for name, (operands, options) in commands.items()
    }
    option = r" \[(--.*?)\]"
    page = {
        re.sub(option, "", term).replace(" -- ", " "): set(re.findall(option, term))
        for term in terms("COMMANDS")
    }
    assert page == expected


def test_the_page_explains_each_option(commands):
    every = {"--help", "--version"}.union(*(options for _, options in commands.values()))
    assert terms("OPTIONS") == sorted(every)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_renders_without_warnings(page, tmp_path):
    if not all(map(shutil.which, ["rst2man", "man", "groff"])):
        pytest.skip("needs docutils, man and groff")
    env = {"PATH": os.environ["PATH"], "MANWIDTH": "80", "LC_ALL": "C.UTF-8"}
    man = ["man", "--warnings=w", "-M", tmp_path / "man", page.stem]
    for command in ["make", "-s", f"O={tmp_path}", "WERROR=1", "man"], man:
        done = subprocess.run(command, cwd=TOP, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    assert re.search(rf"^(NAME|Name)\n +{page.stem} - \w", done.stdout, re.M)
    assert max(map(len, done.stdout.splitlines())) <= 80


@pytest.fixture(scope="module")
def press(tmp_path_factory):
    """Types a line and a key into an interactive bash. Returns the words that then stand there."""
    folder = tmp_path_factory.mktemp("completion")
    (folder / "my model").mkdir()
    for name in "my model/it's $x.safetensors", "my notes", "step.graph":
        (folder / name).touch()
    (folder / "bin").symlink_to(BUILD / "bin")
    ours, theirs = pty.openpty()
    path = f"{BUILD}/bin:{os.environ['PATH']}"
    env = {"PATH": path, "TERM": "dumb", "HOME": folder, "INPUTRC": os.devnull, "HISTFILE": ""}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    bash = subprocess.Popen(
        ["bash", "--norc"], cwd=folder, env=env, start_new_session=True, **streams
    )

    def type_in(keys):
        said = b""
        os.write(ours, keys.encode() + b"\n")
        while b"\3" not in said:
            assert select.select([ours], [], [], 60)[0], said
            said += os.read(ours, 4096)
        return said.decode()

    show = r"""show() { printf '\2%s' "$@"; printf '\3'; }"""
    type_in(f"set -u; {show}; . '{TOP}/tools/gmm/completion.bash'; show")

    def press(line, key="\t"):
        said = type_in(f"{line}{key}\1show ")
        assert "bash:" not in said
        return said.split("\3")[0].split("\2")[1:]

    yield press
    bash.kill()
    bash.wait()
    os.close(ours)
    os.close(theirs)


def offers(press, line):
    return set(press(line, "\033*")[len(line.rsplit(" ", 1)[0].split()) :])


def test_every_command_and_option_is_offered(press, commands):
    names = [name.split() for name in commands]
    assert offers(press, "gmm ") == {name[0] for name in names} | {"--help", "--version"}
    for first in {name[0] for name in names if name[1:]}:
        assert offers(press, f"gmm {first} ") == {name[1] for name in names if name[0] == first}
    for name, (_, options) in commands.items():
        assert offers(press, f"gmm {name} --") == {o.split()[0] for o in options} | {"--help"}


def test_values_are_offered(press):
    assert offers(press, "gmm load --dtype ") == {"f64", "f32", "f16", "bf16", "f8_e4m3", "f8_e5m2"}
    assert offers(press, "gmm load x --device ") == {"host", "cuda"}


@pytest.mark.parametrize(
    "line, last",
    [
        ("gmm doc", "doctor"),
        ("~/bin/gmm cache pr", "prune"),
        ("gmm ls my\\ n", "my notes"),
        ('gmm ls "my n', "my notes"),
        ("gmm ls 'my n", "my notes"),
        ("gmm ls my\\ model/i", "my model/it's $x.safetensors"),
        ("gmm convert my\\ model/ --dtype bf16 st", "step.graph"),
        ("gmm load --device cuda:1 st", "step.graph"),
        ("gmm load --dtype=bf16 st", "step.graph"),
        ("gmm load --dtype=b", "--dtype=bf16"),
        ("gmm graph replay a b c st", "step.graph"),
        ("gmm graph replay a --save st", "step.graph"),
        ("gmm doctor my", "my model/"),
        ("gmm cache ls --folder my", "my model/"),
        ("gmm cache ls --folder=my", "--folder=my model/"),
        ("gmm cat a st", "st"),
        ("gmm ls a st", "st"),
        ("gmm ls -- --j", "--j"),
        ("gmm load --budget st", "st"),
        ("gmm nonsense st", "st"),
    ],
)
def test_tab(press, line, last):
    assert press(line)[-1] == last
