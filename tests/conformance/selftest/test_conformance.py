# SPDX-License-Identifier: GPL-2.0
"""The conformance program, on the double."""

import os
import re
import subprocess
import sys

import pytest
from programs import BUILD, TOP

sys.path.insert(0, str(TOP / "tests/conformance"))
import compare  # noqa: E402

PROGRAM = BUILD / compare.PROGRAM
TRANSCRIPTS = sorted(TOP.glob("tests/conformance/transcripts/*.txt"))

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="it needs the CUDA toolkit")


def conformance(*args, status=0, **env):
    env = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "tests/double"), "CUDA_DOUBLE": ""} | env
    done = subprocess.run([PROGRAM, *args], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr
    return done.stdout


def run_compare(path, status):
    command = [sys.executable, compare.__file__, "--build", BUILD, path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def transcript():
    return conformance()


def test_the_transcript_has_a_head_and_one_line_for_each_question(transcript):
    lines = transcript.splitlines()
    names = conformance("--list").split()
    assert lines[0].startswith("# driver: the test double; CUDA 1")
    assert lines[1].startswith("# card: CUDA test double")
    assert [line.partition(": ")[0] for line in lines[3:-1]] == names
    assert len(set(names)) == len(names)
    assert all(line.partition(": ")[2] for line in lines)


def test_the_transcript_is_stable(transcript):
    assert conformance() == transcript


@pytest.mark.parametrize("switch", compare.switches())
def test_a_switch_changes_the_answer_to_its_question(switch):
    off, on = (compare.parse(conformance(switch, CUDA_DOUBLE=s)) for s in ("", switch))
    asked = [name for name in off if compare.was_asked(off[name] + on[name])]
    if not asked and "TMPDIR" in "".join(off.values()):
        pytest.skip("there is no folder on a disk")
    assert [name for name in asked if off[name] != on[name]], off


def test_the_switches_that_were_tried_are_all_of_them():
    macro = '#include "switches.h"\n#define X(name, ...) name\nCUDA_DOUBLE_SWITCHES(X)'
    command = ["cc", "-E", "-P", "-I", TOP / "tests/double", "-"]
    assert subprocess.check_output(command, input=macro, text=True).split() == compare.switches()


@pytest.mark.parametrize("settings", [",".join(compare.switches()), "driver=12020,no_vmm"])
def test_other_drivers_break_no_setup(settings):
    assert conformance(CUDA_DOUBLE=settings).endswith(" 0 failed in setup\n")


def test_what_a_driver_lacks_is_not_answered():
    answers = compare.parse(conformance("granularity", CUDA_DOUBLE="no_vmm"))
    assert answers == {"granularity": "not asked: the device has no virtual memory management"}


def left(whose, ran):
    """What the graph of an update question leaves in one set of operands."""
    byte = whose if ran else "blank"
    return f"{whose} kernel={byte}; {whose} copy={byte}; {whose} host calls={int(ran)}"


def test_the_double_gives_the_answers_that_graph_updates_rely_on(transcript):
    old, new, empty = left("old", True), left("new", True), "end=ok; list=ok; nodes=0"
    refused = "update=GRAPH_EXEC_UPDATE_FAILURE; reason={}; launch=ok; "
    refused += f"{old}; {left('new', False)}"
    polled = f"first query=NOT_READY; last query=ok; {empty}"
    wanted = {
        "update_refused/while_queued": (
            f"update=ok; earlier launch=NOT_READY; launch=ok; {old}; {new}"
        ),
        "update_refused/after_free": f"update=ok; launch=ok; {new}",
        "update_refused/after_unmap": f"update=ok; launch=ok; {new}",
        "update_mismatch/extra_node": refused.format(2),
        "update_mismatch/node_type": refused.format(3),
        "update_mismatch/edge_order": refused.format(2),
        "update_mismatch/pageable": refused.format(5),
        "empty_capture/own_thread": empty,
        "empty_capture/other_thread": empty,
        "event_before_capture/own_thread": polled,
        "event_before_capture/other_thread": polled,
        "kernel_node_name/module": "type=kernel; result=ok; name=conformance_store",
    }
    answers = compare.parse(transcript)
    assert {name: answers[name] for name in wanted} == wanted


def test_the_double_gives_the_answers_that_saving_relies_on(transcript):
    edge = "ok; edges=1 type=1 ports=1,0"
    wanted = {
        "no_fixed_address/0x500000000000": "first=honoured; after a free=honoured",
        "programmatic_edge": (
            f"captured={edge}; cloned={edge}; without data=LOSSY_QUERY; added=ok; run=ok"
        ),
        "library_module": "function's=ok; library's=ok; they are the same",
    }
    answers = compare.parse(transcript)
    assert {name: answers[name] for name in wanted} == wanted
    kept = [answer for name, answer in answers.items() if name.startswith("attribute_kept/")]
    assert kept and all(answer.count("=kept") == 3 for answer in kept)


def test_a_driver_that_cannot_start_gives_no_answers():
    said = conformance(status=1, CUDA_DOUBLE_INIT="100")
    assert said == "# driver: the test double; not asked, setup failed: cuInit returned NO_DEVICE\n"


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A directory for LD_LIBRARY_PATH, with a driver that does what FAULT says."""
    folder = tmp_path_factory.mktemp("faulty")
    double = f'-DDOUBLE="{BUILD}/tests/double/libcuda.so.1"'
    source = TOP / "tests/conformance/selftest/faulty_driver.c"
    command = ["cc", "-shared", "-fPIC", double, "-o", folder / "libcuda.so.1", source, "-ldl"]
    subprocess.run(command, check=True)
    return str(folder)


@pytest.mark.parametrize(
    "fault, status, answer",
    [
        ("hang cuMemHostRegister", 0, "a hang in cuMemHostRegister"),
        ("abort cuMemHostRegister", 0, "SIGABRT in cuMemHostRegister"),
        ("fail cuMemHostRegister", 0, "register=UNKNOWN"),
        ("lack cuMemHostRegister", 0, "not asked: the driver lacks cuMemHostRegister of CUDA 6.5"),
        ("abort cuMemcpyDtoHAsync", 1, "register=ok; {}SIGABRT in cuMemcpyDtoHAsync"),
        ("fail cuMemAlloc", 1, "register=ok; {}cuMemAlloc returned UNKNOWN"),
    ],
)
def test_a_fault_ends_only_its_question(faulty, fault, status, answer):
    names = ["register_kind/anonymous", "granularity"]
    said = conformance("--timeout=2", *names, status=status, LD_LIBRARY_PATH=faulty, FAULT=fault)
    first, second = compare.parse(said).values()
    assert first == answer.format("not asked, setup failed: ")
    assert second.startswith("minimum=")


@pytest.mark.parametrize("args", [["no_such_key"], ["--timeout=0"], ["--nonsense"]])
def test_bad_usage(args):
    assert conformance(*args, status=2) == ""


def test_compare_finds_the_switch_that_explains_an_answer(tmp_path):
    (tmp_path / "t").write_text(conformance(CUDA_DOUBLE="shared_pages"))
    said = run_compare(tmp_path / "t", 0)
    assert re.findall(r"^(\S+): the same with its switch", said, re.M) == ["shared_pages"]


@pytest.mark.parametrize("name", ["shared_pages", "granularity"])
def test_compare_fails_on_an_answer_that_the_double_cannot_give(transcript, tmp_path, name):
    (tmp_path / "t").write_text(re.sub(f"(?m)^{name}: .*", f"{name}: surprise", transcript))
    assert f"{name}: DIFFERENT\n  driver: surprise\n" in run_compare(tmp_path / "t", 1)


def test_compare_refuses_a_file_without_answers(tmp_path):
    (tmp_path / "t").write_text(conformance(status=1, CUDA_DOUBLE_INIT="100"))
    assert "holds no answers" in run_compare(tmp_path / "t", 2)


def test_the_double_agrees_with_every_gpu():
    if not TRANSCRIPTS:
        pytest.skip("tests/conformance/transcripts holds no GPU's transcript")
    for path in TRANSCRIPTS:
        assert "the test double" not in path.read_text()
        run_compare(path, 0)
