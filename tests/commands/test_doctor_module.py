# SPDX-License-Identifier: GPL-2.0
"""gmm doctor on the module and its node, in one guest. doctor_guest.sh makes each state."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from programs import BUILD, TOP

TOOLS = ["/usr/bin/setpriv", *(f"/sbin/{t}" for t in ("depmod", "insmod", "modinfo", "modprobe"))]


def script(*command):
    for _ in range(3):
        done = subprocess.run(command, cwd=TOP, capture_output=True, text=True)
        if done.returncode != 75:
            break
    if done.returncode == 4:
        pytest.skip(done.stderr.splitlines()[-1])
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    return done.stdout


def signed_module(name, folder):
    kernel = Path(script("scripts/kernels", "fetch", name).strip())
    module, key = folder / "gmm.ko", folder / "key.pem"
    build = '. scripts/lib/module.sh && build_module "$1" "$2"'
    script("bash", "-c", build, "-", kernel, f"build/kmod/{name}")
    script("strip", "--strip-debug", "-o", module, f"build/kmod/{name}/gmm.ko")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=Stranger"]
    script(*request, "-keyout", key, "-out", folder / "certificate.pem")
    script(kernel / "build/scripts/sign-file", "sha256", key, folder / "certificate.pem", module)
    return module


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if not all(map(shutil.which, [*TOOLS, "openssl"])):
        pytest.skip("needs kmod, util-linux and openssl")
    name = script("scripts/kernels", "list").split()[-1]
    gmm, module = BUILD / "bin/gmm", signed_module(name, tmp_path_factory.mktemp("module"))
    files = [f for path in (gmm, BUILD / "lib", module, *TOOLS) for f in ("--with", path)]
    guest = ["scripts/guest", "--kernel", name, *files, "--", "tests/commands/doctor_guest.sh"]
    lines = (line.split(" ", 1) for line in script(*guest, gmm, module).splitlines())
    return {state: json.loads(report) for state, report in lines}


def finding(report, check):
    (found,) = (c for c in report["checks"] if c["check"] == check)
    return found


@pytest.mark.parametrize("state", ["loaded", "mode-mended", "node-mended", "load-mended"])
def test_a_module_that_works_or_was_fixed_as_advised(seen, state):
    assert finding(seen[state], "module")["facts"] == {"abi": 1, "loaded": True}
    assert finding(seen[state], "node")["status"] == "ok"
    assert finding(seen[state], "node")["facts"]["mode"] == "0666"


@pytest.mark.parametrize(
    "state, cause, command",
    [
        ("mode", "mode", "chmod 666"),
        ("no-node", "no-node", "mknod"),
        ("no-node-in-container", "no-node", "--device /dev/gmm"),
        ("wrong-node", "wrong-node", "mknod"),
        ("nodev", "nodev", "remount,dev"),
        ("cgroup", "cgroup", "DeviceAllow"),
        ("user-namespace", "user-namespace", "--device /dev/gmm"),
    ],
)
def test_a_loaded_module_that_is_unreachable(seen, state, cause, command):
    node = finding(seen[state], "node")
    assert finding(seen[state], "module")["facts"] == {"loaded": True}
    assert (node["status"], node["cause"]) == ("limited", cause)
    assert command in node["remedy"][0]["command"] and node["consequence"]


@pytest.mark.parametrize(
    "state, cause, demand, command",
    [
        ("not-installed", "not-installed", None, "modules_install"),
        ("other-kernel", "other-kernel", None, "modules_install"),
        ("vermagic", "other-kernel", None, "modules_install"),
        ("not-loaded", "not-loaded", None, "modprobe"),
        ("lockdown", "unsigned", "lockdown", "sign-file"),
        ("sig_enforce", "unsigned", "sig_enforce", "sign-file"),
        ("unknown-key", "unknown-key", "sig_enforce", "mokutil"),
        ("unknown-key-as-user", "not-loaded", "sig_enforce", "modprobe"),
        ("listed-key", "not-loaded", "sig_enforce", "modprobe"),
    ],
)
def test_a_module_that_is_not_loaded(seen, state, cause, demand, command):
    module = finding(seen[state], "module")
    assert (module["cause"], module["facts"]["signature_demanded_by"]) == (cause, demand)
    assert command in module["remedy"][0]["command"] and module["consequence"]
    assert finding(seen[state], "node")["cause"] == "no-module"


def test_the_kernel_rejects_what_doctor_said_it_would(seen):
    assert "Operation not permitted" in seen["lockdown-insmod"]
    assert "Key was rejected" in seen["sig_enforce-insmod"]
    assert "Key was rejected" in seen["unknown-key-insmod"]


def test_a_user_who_cannot_see_the_keys_is_warned_about_the_signature(seen):
    module = finding(seen["unknown-key-as-user"], "module")
    assert module["facts"]["signer"] == "Stranger"
    assert "mokutil" in module["remedy"][-1]["command"]


def test_doctor_loads_nothing(seen):
    assert seen["loaded-by-doctor"] == 0


def test_ipc_lock_lifts_the_limit_only_outside_a_user_namespace(seen):
    assert finding(seen["nodev"], "memlock")["status"] == "ok"
    assert finding(seen["loaded"], "memlock")["cause"] == "low"
    assert "user namespace" in finding(seen["user-namespace"], "memlock")["summary"]
