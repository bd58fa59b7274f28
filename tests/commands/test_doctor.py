# SPDX-License-Identifier: GPL-2.0
"""gmm doctor, on a simulated machine. test_doctor_module.py has what needs a real module."""

import ctypes
import json
import os
import shlex
import subprocess

import pytest
import reference
from programs import BUILD, TOP

# The root holds only the host's programs, so that no test sees the host's /sys or /dev.
ENTER = """
root=$1 && shift
mount --bind "$root" "$root"
for path in /bin /sbin /usr /lib/*-linux-gnu /lib/ld-* /lib64 /etc /proc "$@"; do
    [ -e "$path" ] || continue
    if [ -d "$path" ]; then mkdir -p "$root$path"; else touch "$root$path"; fi
    mount --rbind "$path" "$root$path"
done
for file in misc sys/kernel/modules_disabled; do
    [ ! -e /proc/$file ] || mount --bind "$root/${file##*/}" "$root/proc/$file"
done
touch "$root/dev/null" && mount --bind /dev/null "$root/dev/null"
mount -t tmpfs -o size=64m none "$root/dev/shm"
exec "$(PATH=$PATH:/usr/sbin command -v chroot)" "$root" bash -ec 'eval "$SCRIPT"'
"""
THP = "sys/kernel/mm/transparent_hugepage"
SECURE_BOOT = "sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
DOUBLE = BUILD / "tests/double"


class Machine:
    def __init__(self, root):
        self.root, self.shown = root, [BUILD]
        self.env = {"PATH": "/usr/bin:/bin", "GMM_SHARED_BUDGET": "64MiB"}
        (root / "dev/shm").mkdir(parents=True)
        self.write("misc", "")
        self.write("modules_disabled", "0\n")
        self.write(f"{THP}/enabled", "always [madvise] never\n")
        self.write(f"{THP}/hpage_pmd_size", "2097152\n")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def shell(self, script, **env):
        script = f'gmm() {{ {shlex.quote(str(BUILD))}/bin/gmm "$@"; }}; {script}'
        command = ["unshare", "-Urm", "bash", "-ec", ENTER, "-", self.root, *self.shown]
        env = {**self.env, **env, "SCRIPT": script}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr
        return done

    def doctor(self, *args, before=":", status=0, **env):
        """The findings by name. Each run also holds the report to the rules for all."""
        doctor = f"gmm doctor {shlex.join(map(str, args))}"
        done = self.shell(f"{before}; {doctor} --json || :; {doctor}", **env)
        assert done.returncode == status, done.stdout + done.stderr
        first, *self.lines = done.stdout.splitlines()
        report = json.loads(first)
        assert report["ok"] == (status == 0)
        for line in self.lines:
            assert line.isprintable() and (len(line) <= 80 or len(line.split()[-1]) > 50), line
        for c in report["checks"]:
            assert (c["cause"] is None) == (c["status"] == "ok")
            if c["cause"] not in (None, "no-module", "not-tried"):
                assert c["consequence"] and c["remedy"], c
        return {
            c["facts"]["device"] if c["check"] == "gpu" else c["check"]: c for c in report["checks"]
        }


@pytest.fixture
def machine(tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return Machine(tmp_path / "root")


@pytest.fixture
def gpus(machine):
    if not (DOUBLE / "libcuda.so.1").exists():
        pytest.skip("the CUDA double needs the CUDA toolkit")
    machine.env["LD_LIBRARY_PATH"] = str(DOUBLE)
    return machine


@pytest.fixture
def faulty(gpus):
    (gpus.root / "faulty").mkdir()
    source = TOP / "tests/commands/doctor_driver.c"
    output = ["-o", gpus.root / "faulty/libcuda.so.1", f'-DDOUBLE="{DOUBLE}/libcuda.so.1"']
    subprocess.run(["cc", "-shared", "-fPIC", *output, source, "-ldl"], check=True)
    gpus.env["LD_LIBRARY_PATH"] = "/faulty"
    return gpus


def verdict(finding):
    return finding["status"], finding["cause"]


def command(finding, step=0):
    return finding["remedy"][step]["command"]


def test_no_module_and_no_gpu_is_not_a_failure(gpus):
    found = gpus.doctor(CUDA_DOUBLE_INIT="100")
    checks = "module node memlock huge-pages driver direct-io shared-cache context"
    assert list(found) == checks.split()
    assert verdict(found["module"]) == ("absent", "not-installed")
    assert verdict(found["driver"]) == ("absent", "no-gpu")
    assert found["context"]["facts"]["device"] == "host"


def test_a_container_is_sent_to_its_host(machine):
    machine.write(".dockerenv", "")
    found = machine.doctor(before="ulimit -l 64", GMM_SHARED_BUDGET="1GiB")
    assert verdict(found["module"]) == ("absent", "host")
    assert "--ulimit memlock=-1" in command(found["memlock"])
    assert verdict(found["shared-cache"]) == ("limited", "small")
    assert found["shared-cache"]["facts"]["room_bytes"] == 64 << 20
    assert "--shm-size 1024m" in command(found["shared-cache"])


@pytest.mark.parametrize(
    "value, lockdown, demand",
    [
        ("\1", "none [integrity] confidentiality", "Secure Boot"),
        ("\1", "", "Secure Boot"),
        ("\1", "[none] integrity confidentiality", None),
        ("\0", "none [integrity] confidentiality", "lockdown"),
        ("\0", "", None),
    ],
)
def test_secure_boot_counts_unless_the_kernel_ignores_it(machine, value, lockdown, demand):
    machine.write(SECURE_BOOT, "\6\0\0\0" + value)
    machine.write("sys/kernel/security/lockdown", lockdown)
    assert machine.doctor()["module"]["facts"]["signature_demanded_by"] == demand


def test_without_modinfo_nothing_is_said_of_the_signature(machine):
    modules = f"lib/modules/{os.uname().release}"
    machine.write(f"{modules}/modules.dep", "a/notgmm.ko: b/gmm.ko\nupdates/dkms/gmm.ko.xz:\n")
    machine.write(f"{modules}/updates/dkms/gmm.ko.xz", "not a module")
    machine.write("sys/module/module/parameters/sig_enforce", "Y\n")
    module = machine.doctor()["module"]
    assert module["cause"] == "not-loaded" and "signer" not in module["facts"]
    assert module["facts"]["file"] == f"/{modules}/updates/dkms/gmm.ko.xz"


def test_memlock(machine):
    memlock = machine.doctor(before="ulimit -l 64; ulimit -Sl 32")["memlock"]
    assert verdict(memlock) == ("limited", "low")
    assert memlock["facts"] == {"soft_bytes": 32768, "hard_bytes": 65536, "exempt": False}


@pytest.mark.parametrize(
    "whole, own, culprit",
    [
        ("never", None, "enabled"),
        ("never", "inherit", "enabled"),
        ("always", "never", "hugepages-2048kB/enabled"),
        ("never", "madvise", None),
    ],
)
def test_huge_pages(machine, whole, own, culprit):
    machine.write(f"{THP}/enabled", f"a [{whole}] b\n")
    if own:
        machine.write(f"{THP}/hugepages-2048kB/enabled", f"[{own}] b\n")
    huge = machine.doctor()["huge-pages"]
    assert huge["cause"] == (culprit and "never")
    assert not culprit or command(huge).endswith(f"/{THP}/{culprit}")


def test_huge_pages_that_a_parent_turned_off(machine):
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    assert prctl(set_thp_disable, 1, 0, 0, 0) == 0
    try:
        assert machine.doctor()["huge-pages"]["cause"] == "prctl"
    finally:
        prctl(set_thp_disable, 0, 0, 0, 0)


def test_every_gpu_is_tried_and_one_bad_one_hides_no_other(faulty):
    found = faulty.doctor(CUDA_DOUBLE="devices=3", FAULT="second", status=1)
    assert found["driver"]["facts"] == {"version": 13000, "gpus": 3, "error": 0}
    assert [found[f"cuda:{n}"]["cause"] for n in range(3)] == [None, "unusable", None]
    assert found["cuda:2"]["facts"]["model"] == "CUDA test double"


@pytest.mark.parametrize("version, cause", [(12020, "old"), (12030, "old"), (12040, None)])
def test_an_old_driver(gpus, version, cause):
    found = gpus.doctor(CUDA_DOUBLE=f"driver={version}")
    assert (found["driver"]["cause"], found["driver"]["facts"]["version"]) == (cause, version)
    assert found["cuda:0"]["status"] == "ok"


@pytest.mark.parametrize(
    "error, word", [(802, "fabricmanager"), (803, "reboot"), (804, "ldconfig"), (999, "dmesg")]
)
def test_a_driver_that_does_not_start(gpus, error, word):
    found = gpus.doctor(CUDA_DOUBLE_INIT=str(error), status=1)
    assert verdict(found["driver"]) == ("failed", "no-start")
    assert found["driver"]["facts"]["error"] == error and word in command(found["driver"])
    assert verdict(found["context"]) == ("failed", "no-open")


def test_the_stub_is_a_failure_only_beside_a_gpu(gpus):
    assert verdict(gpus.doctor(CUDA_DOUBLE_INIT="34")["driver"]) == ("absent", "no-driver")
    gpus.write("dev/nvidiactl", "")
    assert "libcuda.so" in command(gpus.doctor(CUDA_DOUBLE_INIT="34", status=1)["driver"])


def test_hidden_gpus(gpus):
    driver = gpus.doctor(CUDA_DOUBLE_INIT="100", CUDA_VISIBLE_DEVICES="")["driver"]
    assert driver["cause"] == "hidden" and "CUDA_VISIBLE_DEVICES=''" in driver["summary"]


def test_kernels_that_do_not_match_the_gpu(faulty):
    assert verdict(faulty.doctor(FAULT="image", status=1)["cuda:0"]) == ("failed", "no-kernels")


def test_a_driver_that_crashes_or_prints_affects_no_other_check(faulty):
    found = faulty.doctor(FAULT="crash", status=1)
    assert found["driver"]["cause"] == "crashed" and found["shared-cache"]["status"] == "ok"
    assert faulty.doctor(FAULT="chatter")["driver"]["status"] == "ok"


@pytest.mark.skipif(not os.environ.get("GMM_TEST_ALL"), reason="waits a minute; use --all")
def test_a_driver_that_hangs(faulty):
    checks = json.loads(faulty.shell("gmm doctor --json", FAULT="hang").stdout)["checks"]
    assert [c["cause"] for c in checks if c["status"] == "failed"] == ["hung"]


def test_the_driver_is_not_started_if_that_would_load_it(faulty):
    card = "sys/bus/pci/devices/0000:01:00.0"
    faulty.write(f"{card}/vendor", "0x10de\n")
    faulty.write(f"{card}/class", "0x030200\n")
    assert verdict(faulty.doctor(FAULT="crash")["driver"]) == ("absent", "not-loaded")
    faulty.write("sys/bus/pci/drivers/nvidia/bind", "")
    (faulty.root / card / "driver").symlink_to("../../drivers/nvidia")
    assert faulty.doctor(FAULT="")["driver"]["status"] == "ok"


@pytest.mark.parametrize("name", ["GMM_DEVICE", "GMM_DEBUG", "GMM_SHARED_BUDGET"])
def test_a_bad_setting_fails_one_check(gpus, name):
    found = gpus.doctor(status=1, **{name: "wrong"})
    (failed,) = (c for c in found.values() if c["status"] == "failed")
    assert "wrong" in failed["summary"] and name in command(failed)


def test_direct_io_agrees_with_the_file_system(machine):
    machine.write("blobs/1", "x" * 8192)
    machine.write("model/snapshot/config.json", "{}")
    (machine.root / "model/snapshot/weights").symlink_to("../../blobs/1")
    direct = machine.doctor("/model")["direct-io"]
    assert direct["facts"]["file"] == "/model/snapshot/weights"
    kind = subprocess.check_output(["stat", "-fc%T", machine.root], text=True).strip()
    if kind not in ("ext2/ext3", "xfs"):
        pytest.skip(f"whether {kind} has direct I/O is not known")
    assert direct["summary"] == "works in /model"


def test_direct_io_where_it_is_unavailable(machine):
    (machine.root / "m").mkdir()
    ramfs = "mount -t ramfs none /m"
    assert machine.doctor("/m", before=ramfs)["direct-io"]["cause"] == "no-file"
    assert machine.doctor("/m", before=f"{ramfs}; echo >/m/f")["direct-io"]["cause"] == "refused"
    assert "in memory" in machine.doctor("/dev/shm")["direct-io"]["summary"]
    gone = "mkdir /gone; cd /gone; rmdir /gone"
    assert machine.doctor(before=gone)["direct-io"]["cause"] == "no-file"
    assert machine.doctor("/nowhere", status=1)["direct-io"]["cause"] == "bad-path"


@pytest.mark.parametrize(
    "name", ["a b", "it's $(id) \\ \033[2J\n", "\udcff", "long name " * 6 + "x"]
)
def test_names_stay_text_and_commands_can_be_pasted(machine, name):
    machine.doctor(f"/{name}", status=1)
    start = next(i for i, line in enumerate(machine.lines) if "namei" in line)
    pasted = "\n".join(machine.lines[start : machine.lines.index("", start)])
    said = subprocess.check_output(["bash", "-c", f'namei() {{ printf %s "$3"; }}\n{pasted}'])
    assert said == os.fsencode(f"/{name}")


def test_a_cache_has_no_room_where_no_file_can_be(machine):
    (machine.root / "m").mkdir()
    for kind, status in ("devpts", "limited"), ("ramfs", "ok"):
        found = machine.doctor("--folder", "/m/x", before=f"mount -t {kind} none /m")
        assert found["shared-cache"]["status"] == status


def test_the_room_is_what_a_load_finds(machine):
    for name, size in ("fits", 1 << 20), ("too-big", 16 << 20):
        reference.write_zeroes(machine.root / name, size)
    before = "mount -t tmpfs -o size=8m none /dev/shm; gmm cache add /fits >/dev/null"
    cache = machine.doctor(before=before)["shared-cache"]
    assert cache["cause"] == "small" and cache["facts"]["room_bytes"] == 8 << 20
    assert 1 << 20 < cache["facts"]["used_bytes"] < 2 << 20
    assert f"room for {8 << 20}" in machine.shell(f"{before}; gmm cache add /too-big").stderr
    # mount would repeat the option uid=, whose value is from outside this user namespace.
    remedy = command(cache).removeprefix("sudo ") + " --options-mode=ignore"
    remedied = f"{before}; {remedy}; gmm cache add /too-big >/dev/null"
    assert machine.doctor(before=remedied)["shared-cache"]["status"] == "ok"


@pytest.mark.parametrize(
    "before, words",
    [
        ("mkdir -m 755 /dev/shm/gmm-0", "open to others"),
        ("ln -s /nowhere /dev/shm/gmm-0", "a link"),
        ("mount -o remount,bind,ro /dev/shm", "Read-only"),
        ("export GMM_SHARED_DIR=/no/parent", "No such file"),
        ("export GMM_SHARED_DIR=/misc/cache", "Not a directory"),
    ],
)
def test_a_cache_directory_that_cannot_be_used(machine, before, words):
    cache = machine.doctor(before=before)["shared-cache"]
    assert verdict(cache) == ("limited", "folder") and words in cache["summary"]


def test_it_changes_nothing_and_waits_for_no_lock(gpus):
    draft = "/cache/" + "0" * 16 + ".draft"
    listing = "find /cache /dev/shm /home -printf '%p %s %C@\n'"
    done = gpus.shell(
        f"""mkdir -m 700 /cache /home; echo dead >{draft}; {listing}; echo
        exec 9</cache; flock 9; gmm doctor /home --folder /cache --json; echo
        gmm doctor /home >/dev/null; {listing}""",
        HOME="/home",
    )
    before, report, after = done.stdout.split("\n\n")
    assert before == after.rstrip() and draft in before
    assert json.loads(report)["checks"][-2]["facts"]["used_bytes"] == 5
