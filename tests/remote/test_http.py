# SPDX-License-Identifier: GPL-2.0
"""Loads from HTTP servers, good and bad."""

import base64
import json
import os
import shutil
import signal
import ssl
import subprocess
import threading
import time

import numpy as np
import pytest
from libgmm.numpy import load_file, save_file
from programs import BUILD, runner
from sample import BYTES, TENSORS, check
from servers import Reply, Server, redirect

import libgmm

ONE = "/bucket/one.safetensors"


def with_secrets(server, path):
    return server.url.replace("//", "//me:hush%2F1@") + path + "?a=1&X-Sig=hush2"


def test_requests_are_few_and_reuse_connections(server):
    with libgmm.safe_open(server.url + ONE, "np") as file:
        assert len(server.requests) == 1
        for _ in range(3):
            check(file.get_tensors())
    assert len(server.requests) <= 3 * 13
    assert len({request.connection for request in server.requests}) <= 13
    assert sum(server.sent) < 3.03 * BYTES


def meet(server, parties, wanted):
    """Answers the first of the wanted requests only once so many are in flight."""
    barrier, met = threading.Barrier(parties, timeout=10), threading.Event()

    def answer(request):
        if wanted(request) and not met.is_set():
            barrier.wait()
            met.set()
        return server.honest(request)

    server.answer = answer
    return met


def test_many_requests_are_in_flight(server, monkeypatch):
    monkeypatch.setenv("GMM_REMOTE_RETRIES", "0")
    met = meet(server, 8, lambda request: request.start)
    check(load_file(server.url + ONE))
    assert met.is_set()


def test_shards_are_opened_at_once(server, root, monkeypatch):
    monkeypatch.setenv("GMM_REMOTE_RETRIES", "0")
    shards = len(list(root.glob("bucket/sharded/*.safetensors")))
    met = meet(server, shards, lambda request: "-of-" in request.target)
    check(load_file(server.url + "/bucket/sharded"))
    assert met.is_set() and shards > 2


def test_small_sequential_reads_are_merged(server, gmm, tmp_path):
    gmm("convert", server.url + ONE, tmp_path / "copy.safetensors")
    check(load_file(tmp_path / "copy.safetensors"))
    assert len(server.requests) < 30 and sum(server.sent) < 1.5 * BYTES
    assert gmm("cat", server.url + ONE, "large.1").stdout == TENSORS["large.1"].tobytes()


@pytest.mark.parametrize("options", [{"backend": "mmap"}, {"direct": True}, {"verify": False}])
def test_options_for_local_files_do_no_harm(server, options):
    check(load_file(server.url + ONE, **options))
    with libgmm.safe_open(server.url + ONE, "np", **options) as file:
        check({name: file.get_tensor(name) for name in file.offset_keys()})
        for index in np.s_[100:300], np.s_[:, 7:90], np.s_[::50]:
            assert np.array_equal(file.get_slice("large.1")[index], TENSORS["large.1"][index])


def test_a_load_reaches_a_gpu(server):
    if not (BUILD / "tests/double/libcuda.so.1").exists():
        pytest.skip("the CUDA double needs the CUDA toolkit")
    for cast in [], ["--dtype=bf16"]:
        runner("bin/gmm", "cuda")("load", "--device=cuda", *cast, server.url + "/bucket/sharded")
    assert sum(server.sent) > 2 * BYTES


def test_a_retry_resumes(server):
    def answer(request):
        reply = server.honest(request)
        reply.cut = 300_000 if len(reply.body) > 300_000 else None
        return reply

    server.answer = answer
    check(load_file(server.url + ONE, verify=False))
    assert sum(server.sent) < 1.02 * BYTES


def test_a_server_may_send_less_than_the_range(server):
    def answer(request):
        last = min(int(request.headers["range"].partition("-")[2]), request.start + 100_000)
        request.headers["range"] = f"bytes={request.start}-{last}"
        return server.honest(request)

    server.answer = answer
    check(load_file(server.url + ONE, verify=False))


@pytest.mark.parametrize("chunked", [False, True])
def test_without_ranges_the_object_is_downloaded_once(server, chunked, tmp_path, monkeypatch):
    def answer(request):
        if not request.headers.get("range"):
            whole.append(request)
        reply = server.without_ranges(request)
        reply.chunked = chunked
        return reply

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    server.answer, whole = answer, []
    with libgmm.safe_open(server.url + ONE, "np", verify=False) as file:
        check({name: file.get_tensor(name) for name in reversed(file.offset_keys())})
    assert len(whole) == 1 and len(server.requests) < 16
    assert not os.listdir(tmp_path)


def test_the_wrong_range_is_refused(server):
    def answer(request):
        if request.start:
            request.headers["range"] = f"bytes={request.start + 4}-"
        return server.honest(request)

    server.answer = answer
    with pytest.raises(OSError, match="another range"):
        load_file(server.url + ONE, verify=False)


@pytest.mark.parametrize("sign", ["if-match", "etag", "last-modified", "size", "removed"])
def test_a_change_in_mid_load_is_an_error(server, sign):
    def answer(request):
        later = request.start > 8 << 20
        if later and sign == "if-match":
            return Reply(412) if "if-match" in request.headers else server.honest(request)
        if later and sign == "removed":
            return Reply(404)
        request.headers.pop("if-match", None)
        reply = server.honest(request)
        if sign in ("last-modified", "size"):
            del reply.headers["etag"]
        if sign in ("etag", "last-modified"):
            reply.headers[sign] = f'"{later}"'
        if sign == "size" and later:
            reply.headers["content-range"] += "0"
        return reply

    server.answer = answer
    with pytest.raises(libgmm.FormatError, match="changed while it was being read"):
        load_file(server.url + ONE, verify=False)


def test_retries_back_off_and_end(server, monkeypatch):
    monkeypatch.setenv("GMM_REMOTE_RETRIES", "3")
    server.answer, start = lambda request: Reply(503), time.monotonic()
    with pytest.raises(OSError, match="answered 503, in 4 tries"):
        load_file(server.url + ONE)
    assert len(server.requests) == 4 and time.monotonic() - start > 0.175


def test_a_silent_server_times_out(server, monkeypatch):
    monkeypatch.setenv("GMM_REMOTE_RETRIES", "0")
    monkeypatch.setenv("GMM_REMOTE_TIMEOUT", "1")
    server.answer = server.stall
    with pytest.raises(OSError, match="sent nothing for 1 s"):
        load_file(server.url + ONE)


@pytest.mark.parametrize("during", ["open", "stall", "backoff"])
def test_ctrl_c_ends_a_wait(server, during):
    once = threading.Lock()

    def answer(request):
        if during != "open" and not request.start:
            return server.honest(request)
        if once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        return Reply(429, {"retry-after": "60"}) if during == "backoff" else server.stall(request)

    server.answer, start = answer, time.monotonic()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        load_file(server.url + ONE)
    signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < 15


def test_credentials_reach_their_host_and_no_other(server, root):
    with Server(root) as other:
        server.answer = lambda request: redirect(other.url + request.target.partition("?")[0])
        check(load_file(with_secrets(server, "/bucket/sharded")))
    for request in server.requests:
        assert (
            request.headers["authorization"].split()[1] == base64.b64encode(b"me:hush/1").decode()
        )
        assert request.target.endswith("?a=1&X-Sig=hush2")
    assert not any(request.start for request in server.requests)
    assert not any("authorization" in r.headers or "?" in r.target for r in other.requests)


def test_a_signed_query_is_not_passed_on(server, root):
    with Server(root) as other:
        server.answer = lambda request: redirect(other.url + request.target)
        with pytest.raises(PermissionError, match="to another host with the query's credentials"):
            load_file(with_secrets(server, ONE))
        assert not other.requests
        check(load_file(server.url + ONE + "?download=true"))


def test_an_expired_redirect_is_followed_again(server, root):
    with Server(root) as other:
        ticket = "old"
        server.answer = lambda request: redirect(f"{other.url}{request.target}?{ticket}")
        other.answer = lambda r: other.honest(r) if r.target.endswith(ticket) else Reply(403)
        with libgmm.safe_open(server.url + ONE, "np") as file:
            ticket = "new"
            check(file.get_tensors())


def test_bad_redirects_are_refused(server, root):
    for location, cause in (ONE, "more than 10 times"), (f"file://{root}{ONE}", "not HTTP's"):
        server.answer = lambda request, location=location: redirect(location)
        with pytest.raises(OSError, match=cause):
            load_file(server.url + ONE)


@pytest.mark.parametrize("status", [200, 400, 403, 404, 500])
def test_no_message_has_credentials(server, gmm, status, monkeypatch):
    monkeypatch.setenv("GMM_REMOTE_RETRIES", "0")
    server.answer = lambda request: Reply(status, body=request.target.encode())
    url = with_secrets(server, ONE)
    for options in {}, {"shared": True}, {"variant": "fp16"}:
        with pytest.raises(OSError) as failure:
            load_file(url, **options)
        assert str(failure.value).startswith(f"{server.url}{ONE}: ")
        assert "hush" not in str(failure.value)
    for command in ["ls"], ["verify"], ["load"], ["cache", "add"]:
        done = gmm(*command, url, status=1)
        assert b"hush" not in done.stdout + done.stderr


def test_no_listing_has_credentials(server, gmm, tmp_path):
    url = with_secrets(server, "/bucket/sharded")
    said = gmm("cache", "add", url).stdout + gmm("cache", "ls").stdout
    said += gmm("ls", "--json", url).stdout
    assert f"{server.url}/bucket/sharded/model".encode() in said and b"hush" not in said
    (entry,) = (tmp_path / "shared-cache").glob("*.entry")
    assert b"hush" not in entry.read_bytes()
    with libgmm.safe_open(url, "np") as file:
        pass
    with pytest.raises(OSError, match="sharded: the file is closed"):
        file.keys()


def test_names_are_encoded(tmp_path):
    tensors = {"a": TENSORS["small.000"]}
    (tmp_path / "a dir").mkdir()
    save_file(tensors, tmp_path / "a dir/é ?#%41.safetensors")
    index = {"weight_map": {"a": "./é ?#%41.safetensors"}}
    (tmp_path / "a dir/model.safetensors.index.json").write_text(json.dumps(index))
    with Server(tmp_path) as server:
        for name in "a dir", "a%20dir/#top":
            check(load_file(f"{server.url}/{name}"), tensors)


def test_an_index_that_lists_the_single_file_wins(tmp_path):
    tensors = {"a": TENSORS["small.000"], "b": TENSORS["small.001"]}
    files = {"a": "model.safetensors", "b": "more.safetensors"}
    for name, file in files.items():
        save_file({name: tensors[name]}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with Server(tmp_path) as server:
        for url in server.url, f"file://{tmp_path}":
            check(load_file(url), tensors)


def test_an_empty_object_and_a_page_are_explained(tmp_path):
    (tmp_path / "empty.safetensors").touch()
    (tmp_path / "page.safetensors").write_text("<html>Please sign in</html>")
    with Server(tmp_path) as server:
        for name, cause in ("empty", "the file is empty"), ("page", "an HTML page"):
            with pytest.raises(libgmm.FormatError, match=cause):
                load_file(f"{server.url}/{name}.safetensors")


@pytest.fixture
def secure(root, tmp_path):
    """An https server, whose certificate is from an authority of its own."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")

    def issue(name, *options):
        command = f"openssl req -x509 -nodes -newkey ed25519 -subj /CN={name} -keyout {name}.key"
        command = [*command.split(), "-out", f"{name}.pem", *options]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    issue("ca")
    issue("host", "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "host.pem", tmp_path / "host.key")
    with Server(root, context) as server:
        yield server


def test_https_checks_the_certificate(secure, server, tmp_path, monkeypatch):
    with pytest.raises(PermissionError, match="certificate cannot be verified"):
        load_file(secure.url + ONE)
    assert not secure.requests
    monkeypatch.setenv("CURL_CA_BUNDLE", str(tmp_path / "ca.pem"))
    check(load_file(secure.url + "/bucket/sharded"))
    secure.answer = lambda request: redirect(server.url + request.target)
    with pytest.raises(PermissionError, match="from https:// to http://"):
        load_file(secure.url + ONE)
    assert not server.requests


def test_a_child_leaves_its_parents_connections_alone(secure, python, tmp_path):
    script = """
        import os, sys, libgmm
        file = libgmm.safe_open(sys.argv[1], "np")
        first = file.get_tensor("large.0")
        if not (pid := os.fork()):
            same = (file.get_tensor("large.0") == first).all()
            del file
            os._exit(not same)
        assert os.waitpid(pid, 0)[1] == 0
        assert (file.get_tensor("large.0") == first).all()
    """
    settings = {"CURL_CA_BUNDLE": str(tmp_path / "ca.pem"), "GMM_REMOTE_RETRIES": "0"}
    python(script, secure.url + ONE, PYTHONWARNINGS="ignore", **settings)
    count = (len(secure.requests) - 1) // 3
    ports = [request.connection for request in secure.requests]
    before, child, after = ports[: 1 + count], ports[1 + count : -count], ports[-count:]
    assert not set(child) & {*before, *after} and set(before) & set(after)


def test_only_urls_need_libcurl(server, root, python, tmp_path):
    (tmp_path / "libcurl.so.4").touch()
    script = """
        import sys, libgmm.numpy
        libgmm.numpy.load_file(sys.argv[1])
        try:
            libgmm.numpy.load_file(sys.argv[2])
        except libgmm.Error as failure:
            print(failure)
    """
    said = python(script, f"{root}{ONE}", server.url + ONE, LD_LIBRARY_PATH=str(tmp_path))
    assert "URLs need libcurl; install it" in said


def test_the_commands_name_the_schemes(gmm):
    assert b"only https://, http:// and s3://" in gmm("ls", "ftp://127.0.0.1/a", status=1).stderr
