# SPDX-License-Identifier: GPL-2.0
"""scripts/gpu-check, from a bundle on the double, and with cases that misbehave."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from shlex import quote

import pytest
from programs import BUILD, TOP

CONFORMANCE = "tests/conformance/conformance"
TIMING = r"\d s\b|B/s|\bns\b"
PASSES = "echo 'ok 1 fine'"
GPU = "printf '# driver: CUDA 13.0\\n# card: Pretend\\n'"
DOUBLE = "printf '# driver: the test double; CUDA 13.0\\n'"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    if not (BUILD / CONFORMANCE).exists():
        pytest.skip("the bundle needs the CUDA toolkit")
    folder = tmp_path_factory.mktemp("packed") / "a bundle"
    subprocess.run([TOP / "scripts/gpu-check", "--bundle", folder], check=True)
    return folder


def mock(folder, head=GPU, seconds=100, **cases):
    """A copy of the script with other cases, each given as KIND_NAME=SHELL_COMMANDS."""
    program, conformance = folder / "scripts/gpu-check", folder / "build" / CONFORMANCE
    lines = [
        f'"$1" {key.replace("_", " ")} {seconds} bash -c {quote(c)}' for key, c in cases.items()
    ]
    before, _, rest = (TOP / "scripts/gpu-check").read_text().partition("\ncases() {\n")
    after = rest.partition("\n}\n")[2]
    for path, text in [
        (program, "\n".join([before, "cases() {", *lines, "}", after])),
        (conformance, f"#!/bin/bash\n[ $1 = --head ] || exit\n{head}\n"),
    ]:
        path.parent.mkdir(parents=True)
        path.write_text(text)
        path.chmod(0o755)
    (folder / "build/commit").write_text("abc\n")
    shutil.copytree(TOP / "scripts/lib", program.parent / "lib")
    return program


def check(program, folder, *args, status=0):
    """Returns the report, and each case's verdict and note."""
    command = [program, "--report", "report", *args]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1200)
    report = (folder / "report").read_text()
    assert (done.returncode, done.stderr) == (status, ""), report
    rows = re.findall(r"^(ok  |skip|FAIL) (.{1,20}) ?(.*)", report.partition("\n====")[0], re.M)
    return report, {name.strip(): (verdict.strip(), note) for verdict, name, note in rows}


def ends(pid_file):
    stat = Path(f"/proc/{pid_file.read_text().strip()}/stat")
    for _ in range(100):
        try:
            if ") Z " in stat.read_text():
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.05)
    return False


def test_the_bundle_is_small_and_holds_its_libraries_but_not_the_hosts(bundle):
    files = [path for path in bundle.rglob("*") if not path.is_dir()]
    assert sum(path.stat().st_size for path in files) < 40e6
    assert not any(path.is_symlink() for path in files)
    assert not [*bundle.glob("build/lib/libc.so*"), *bundle.glob("build/lib/libcuda*")]

    programs = [path for path in files if path.read_bytes()[:4] == b"\x7fELF"]
    env = os.environ | {"LD_LIBRARY_PATH": str(bundle / "build/lib")}
    loaded = re.findall(
        r"(\S+) => (.*)", subprocess.check_output(["ldd", *programs], env=env, text=True)
    )
    outside = {name for name, path in loaded if not path.startswith(str(bundle))}
    assert "libc.so.6" in outside
    glibc = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"}
    assert all(name.startswith(("libcublas", "libcuda.")) for name in outside - glibc)


def bare_python(folder, monkeypatch):
    (folder / "python3").write_text(f'#!/bin/sh\nexec {quote(sys.executable)} -S "$@"\n')
    (folder / "python3").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def run_package(bundle, folder, monkeypatch, files, status=0):
    """The PyTorch case on these files, under a Python that has nothing installed."""
    program = mock(folder, tap_PyTorch="package_cases")
    for name in ("build/lib", "build/pytest", "libgmm"):
        (folder / name).symlink_to(bundle / name)
    shutil.copytree(
        bundle / "tests/python_package",
        folder / "tests/python_package",
        ignore=shutil.ignore_patterns("test_*"),
    )
    shutil.copy(bundle / "pyproject.toml", folder)
    for name, text in files.items():
        (folder / "tests/python_package" / name).write_text(text)
    bare_python(folder, monkeypatch)
    report, cases = check(program, folder, status=status)
    return report, cases["PyTorch"]


def pretend_torch(available):
    return f"__version__ = '9'\nclass cuda:\n    is_available = lambda: {available}\n"


PACKAGE_CASES = """
import libgmm, pytest
@pytest.fixture
def bad_teardown():
    yield
    raise OSError("torn")
def test_passes(device): assert libgmm.Context().device == "host"
def test_is_not_for_a_gpu(): assert False
@pytest.mark.cuda
def test_skips(): pytest.skip("needs two")
@pytest.mark.cuda
def test_fails(): print("ok 7 is only output"); assert False, "the reason"
@pytest.mark.cuda
def test_fails_late(bad_teardown): pass
"""


def test_the_packages_cuda_cases_are_counted_one_by_one(bundle, tmp_path, monkeypatch):
    files = {
        "torch.py": pretend_torch(True),
        "test_cases.py": PACKAGE_CASES,
        "test_lacking.py": "import safetensors",
        "test_broken.py": "import libgmm.nothing",
    }
    report, (verdict, note) = run_package(bundle, tmp_path, monkeypatch, files, status=1)
    assert verdict == "FAIL" and note.startswith("1 passed, 3 failed, 2 skipped")
    assert all(text in report for text in ("the reason", "torn", "needs two", "needs safetensors"))


@pytest.mark.parametrize(
    "files, reason",
    [({}, "python3 has no PyTorch"), ({"torch.py": pretend_torch(False)}, "PyTorch 9 cannot use")],
    ids=["absent", "for the CPU"],
)
def test_the_package_is_skipped_without_pytorch(bundle, tmp_path, monkeypatch, files, reason):
    files = files | {"test_cases.py": PACKAGE_CASES}
    report, (verdict, note) = run_package(bundle, tmp_path, monkeypatch, files)
    assert verdict == "skip" and note.startswith(reason)
    assert "\n0 passed, 0 failed, 1 skipped\n" in report


def test_the_cublas_example_is_skipped_on_the_double(tmp_path):
    _, cases = check(mock(tmp_path, DOUBLE, timed_cuBLAS="cublas_example"), tmp_path)
    assert cases == {"cuBLAS": ("skip", "cuBLAS needs a real GPU")}


def test_the_main_job_and_the_benchmarks_come_before_the_librarys_tests(bundle):
    names = subprocess.check_output([bundle / "scripts/gpu-check", "--list"], text=True).split()
    assert names.pop(2) == "cast_test"  # only a GPU can check its conversions
    first_test = next(at for at, name in enumerate(names) if name.endswith("_test"))
    assert names[0] == "decode" and {"io-bench", "torch-cast-bench", "pytorch"} < set(
        names[:first_test]
    )


@pytest.mark.skipif(not os.environ.get("GMM_TEST_ALL"), reason="slow; scripts/test --all runs it")
def test_the_main_job_runs_from_a_bundle_with_pytorch_on_the_double(bundle, tmp_path):
    command = [TOP / "scripts/on-double", bundle / "scripts/gpu-check", "--double", "decode"]
    subprocess.run([*command, "--report", "report"], cwd=tmp_path, check=True)
    assert "\nok   decode\n1 passed, 0 failed, 0 skipped\n" in (tmp_path / "report").read_text()


@pytest.mark.skipif(not os.environ.get("GMM_TEST_ALL"), reason="slow; scripts/test --all runs it")
def test_the_benchmarks_run_from_a_bundle_with_pytorch_on_the_double(bundle, tmp_path):
    command = [TOP / "scripts/on-double", bundle / "scripts/gpu-check", "--double"]
    subprocess.run(
        [*command, "--report", "report", "io-bench", "torch-cast-bench"], cwd=tmp_path, check=True
    )
    report = (tmp_path / "report").read_text()
    assert "\n2 passed, 0 failed, 0 skipped\n" in report and not re.search(TIMING, report)


def test_the_file_benchmarks_need_no_pytorch(bundle, tmp_path, monkeypatch):
    bare_python(tmp_path, monkeypatch)
    _, cases = check(bundle / "scripts/gpu-check", tmp_path, "--double", "io-bench", "save-bench")
    assert cases == {"io-bench": ("ok", ""), "save-bench": ("ok", "")}


def test_the_bundle_carries_the_examples(bundle):
    assert (bundle / "libgmm/examples/decode.py").exists()
    assert (bundle / "libgmm/examples/torch_graphs.py").exists()
    assert (bundle / "build/lib/libgmm_record.so").exists()
    assert (bundle / "build/examples/cublas").exists() == (TOP / "build/examples/cublas").exists()


@pytest.mark.parametrize(
    "installed, status, verdict", [(False, 0, "skip"), (True, 0, "ok"), (True, 1, "FAIL")]
)
def test_the_examples_use_the_machines_libraries(tmp_path, monkeypatch, installed, status, verdict):
    program = mock(tmp_path, timed_cuBLAS="cublas_example", timed_PyTorch="pytorch_example")
    for name in ("build/lib", "build/examples", "libgmm/examples", "site/nvidia/cu0/lib"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "build/lib/libgmm.so.1").touch()
    (tmp_path / "site/torch.py").touch()
    (tmp_path / "libgmm/examples/torch_graphs.py").write_text(
        f"import os, sys, torch; os.stat(os.environ['GMM_LIBRARY']); sys.exit({status})"
    )

    def cc(source, *args):
        subprocess.run(["cc", "-xc", "-", "-xnone", *args], input=source.encode(), check=True)

    library = tmp_path / "site/nvidia/cu0/lib/libcublas.so.0"
    cc(f"int status = {status};", "-shared", "-fPIC", "-Wl,-soname,libcublas.so.0", "-o", library)
    source = "extern int status; int main(void) { return status; }"
    cc(source, library, "-o", tmp_path / "build/examples/cublas")
    bare_python(tmp_path, monkeypatch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site") if installed else "")

    _, cases = check(program, tmp_path, status=status)
    assert [each for each, _ in cases.values()] == [verdict] * 2
    if not installed:
        assert cases["cuBLAS"][1].startswith("libcublas.so.0: cannot open")
        assert cases["PyTorch"][1].startswith("python3 has no PyTorch")


def test_a_directory_that_is_in_use_is_refused(tmp_path):
    (tmp_path / "precious").touch()
    done = subprocess.run([TOP / "scripts/gpu-check", "--bundle", tmp_path], capture_output=True)
    assert done.returncode == 2 and b"new or empty" in done.stderr


@pytest.mark.skipif(not os.environ.get("GMM_TEST_ALL"), reason="slow; scripts/test --all runs it")
def test_everything_passes_on_the_double_and_nothing_is_timed(bundle, tmp_path):
    report, cases = check(bundle / "scripts/gpu-check", tmp_path, "--double", "--limit", "3000")
    assert "THE DRIVER WAS THE TEST DOUBLE" in report
    assert not re.search(TIMING, report)
    programs = {path.stem for path in TOP.glob("tests/lib/*_test.c")}
    assert programs - cases.keys() == {"concurrent_test", "damage_test"}
    for name in (
        "conformance",
        "demo",
        "storage_test",
        "cuda_test",
        "reload_test",
        "load",
        "watch",
    ):
        assert cases[name][0] == "ok"
    assert cases["io-bench"][0] == cases["save-bench"][0] == "ok"
    assert cases["torch-cast-bench"] == ("skip", "python3 has no PyTorch")
    assert {cases[name][0] for name in ("pytorch", "pytorch-example", "decode")} == {"skip"}
    assert cases["cublas-example"] == ("skip", "cuBLAS needs a real GPU")
    assert "to cuda:0" in report
    subprocess.run([TOP / "tests/conformance/compare.py", tmp_path / "report"], check=True)


def test_failures_are_reported_and_the_rest_still_run(tmp_path):
    program = mock(
        tmp_path,
        tap_fails="echo 'ok 1 first'; echo 'not ok 2 second'; exit 1",
        tap_crashes=f"{PASSES}; kill -SEGV $$",
        tap_silent="true",
        run_fails2="echo 'the reason' >&2; exit 3",
        run_passes="true",
    )
    report, cases = check(program, tmp_path, status=1)
    assert [verdict for verdict, _ in cases.values()] == ["FAIL"] * 4 + ["ok"]
    assert cases["fails"][1].startswith("1 passed, 1 failed")
    assert cases["crashes"][1].startswith("exit status 139")
    assert cases["fails2"][1].startswith("exit status 3")
    assert "\n3 passed, 4 failed, 0 skipped\n" in report
    assert "not ok 2 second" in report and "the reason" in report


def test_hangs_are_stopped_and_the_rest_still_run(tmp_path):
    # As under kselftest, what hangs is in a process group of its own.
    hang = f"{PASSES}; trap '' TERM; set -m; sleep 1000 & echo $! >{tmp_path}/pid; wait"
    program = mock(tmp_path, "sleep 1000", 2, tap_first=hang, run_second=hang, run_last="true")
    report, cases = check(program, tmp_path, "--limit", "30", status=1)
    assert cases == {
        "first": ("FAIL", "stopped at its time limit; 1 passed, 0 failed, 0 skipped"),
        "second": ("FAIL", "stopped at its time limit"),
        "last": ("ok", ""),
    }
    assert "NO GPU COULD BE OPENED" in report
    assert ends(tmp_path / "pid")


def test_cases_are_chosen_by_name(tmp_path):
    program = mock(tmp_path, run_one="true", run_two="false", run_three="true")
    assert [*check(program, tmp_path, "th*", "one")[1]] == ["one", "three"]
    done = subprocess.run([program, "one", "four"], capture_output=True, text=True)
    assert done.returncode == 2 and "there is no case four" in done.stderr


def test_a_run_that_is_out_of_time_is_resumed(tmp_path):
    def once(name, then):
        return f"echo {name} >>{tmp_path}/ran; [ -e {tmp_path}/second ] || {then}; {PASSES}"

    program = mock(
        tmp_path,
        tap_passes=once("passes", "echo 'ok 2 what it said'"),
        run_fails=once("fails", "exit 1"),
        tap_slow=once("slow", "sleep 1000"),
        run_last=once("last", "true"),
    )
    report, cases = check(program, tmp_path, "--limit", "5", status=1)
    assert [*cases] == ["passes", "fails"] and "unfinished: 2 cases have not run" in report
    check(program, tmp_path, "--resume", "--limit", "2", "slow", status=1)

    (tmp_path / "second").touch()
    (tmp_path / "ran").unlink()
    report, cases = check(program, tmp_path, "--resume")
    assert (tmp_path / "ran").read_text().split() == ["fails", "slow", "last"]
    assert "\n5 passed, 0 failed, 0 skipped\n" in report and report.count("what it said") == 1
    assert report.count("\n==== ") == len(cases) == 4

    (tmp_path / "build/commit").write_text("another\n")
    command = [program, "--resume", "--report", tmp_path / "report"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "another commit or machine" in done.stderr
    assert (tmp_path / "report").read_text() == report


def test_a_run_that_is_out_of_time_is_no_pass(tmp_path):
    check(mock(tmp_path, run_slow="sleep 1000"), tmp_path, "--limit", "2", status=3)


def test_a_skip_is_not_a_pass(tmp_path):
    program = mock(
        tmp_path,
        DOUBLE,
        tap_program="echo '1..0 # SKIP needs the module'; exit 4",
        tap_all="echo 'ok 1 # SKIP needs two devices'",
        tap_some=f"{PASSES}; echo 'ok 2 other # SKIP needs two devices'",
        timed_command="echo 'there is no python3' >&2; exit 4",
    )
    report, cases = check(program, tmp_path)
    assert cases == {
        "program": ("skip", "needs the module"),
        "all": ("skip", "needs two devices"),
        "some": ("ok", "1 passed, 0 failed, 1 skipped"),
        "command": ("skip", "there is no python3"),
    }
    assert "\n1 passed, 0 failed, 4 skipped\n" in report


@pytest.mark.parametrize("driver", [GPU, DOUBLE], ids=["gpu", "double"])
def test_only_a_gpu_is_timed(tmp_path, driver):
    program = mock(tmp_path, driver, timed_rate="echo 12.34 GB/s; echo 5 ns >&2")
    report, _ = check(program, tmp_path)
    assert len(re.findall(TIMING, report)) == (3 if driver == GPU else 0)
    assert ("THE DRIVER WAS THE TEST DOUBLE" in report) == (driver == DOUBLE)


def test_a_run_that_is_stopped_leaves_a_report_and_no_process(tmp_path):
    pid = tmp_path / "pid"
    hang = f"echo $$ >{pid}.new; mv {pid}.new {pid}; sleep 1000"
    program = mock(tmp_path, tap_first=PASSES, run_second=hang, run_third="true")
    with subprocess.Popen([program], stdout=subprocess.DEVNULL) as run:
        while not pid.exists() and run.poll() is None:
            time.sleep(0.05)
        run.terminate()
    report = (tmp_path / "build/gpu-check.txt").read_text()
    assert "ok   first" in report and "unfinished: 2 cases have not run" in report
    assert ends(pid)
