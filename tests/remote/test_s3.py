# SPDX-License-Identifier: GPL-2.0
"""Loads from a real S3 server."""

import itertools
import os
import shutil
import subprocess
from collections import defaultdict

import pytest
from libgmm.numpy import load_file, save_file
from programs import TOP
from s3_server import KEY_ID, SECRET, rclone_options
from sample import TENSORS, check
from servers import Reply, Server, redirect

import libgmm

SMALL = {name: TENSORS[name] for name in ("small.000", "small.001")}


@pytest.mark.parametrize(
    "key", ["one.safetensors", "sharded", "sharded/", "sharded/model.safetensors.index.json"]
)
def test_a_file_a_prefix_and_an_index_load(s3, key):
    check(load_file(f"s3://bucket/{key}"))


def test_the_commands_read_a_bucket(s3, gmm, tmp_path):
    gmm("verify", "--strict", "s3://bucket/sharded")
    assert b"small.599" in gmm("ls", "s3://bucket/sharded").stdout
    gmm("convert", "s3://bucket/sharded", tmp_path / "copy.safetensors")
    check(load_file(tmp_path / "copy.safetensors"))


@pytest.mark.parametrize("faults", ["drop", "503", "ranges", "drop 503 ranges"])
def test_a_bad_proxy_changes_no_byte(s3, gmm, faults):
    seen, attempts = set(), defaultdict(itertools.count)

    def answer(request):
        # A request that resumes has the same end.
        attempt = next(attempts[request.target, request.headers.get("range", "").partition("-")[2]])
        if "503" in faults and attempt % 4 == 0:
            seen.add("503")
            return Reply(503, body=b"<Error><Code>SlowDown</Code></Error>")
        reply = s3.without_ranges(request) if "ranges" in faults else s3.honest(request)
        if reply.status == 200 and "content-range" not in reply.headers:
            seen.add("ranges")
        if "drop" in faults and attempt % 4 < 3 and len(reply.body) > 1000:
            seen.add("drop")
            reply.cut = len(reply.body) * 2 // 3
        return reply

    s3.answer = answer
    check(load_file("s3://bucket/sharded", verify=False))
    gmm("verify", "--strict", "s3://bucket/sharded")
    assert seen == set(faults.split())


def test_the_server_checks_the_signature(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch") as failure:
        load_file("s3://bucket/one.safetensors")
    assert "wrong-secret" not in str(failure.value) and KEY_ID not in str(failure.value)


def test_a_session_token_and_the_region_are_signed(s3, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a/token+==")
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    check(load_file("s3://bucket/one.safetensors"))
    for request in s3.requests:
        assert request.headers["x-amz-security-token"] == "a/token+=="
        assert "x-amz-security-token" in request.headers["authorization"]
        assert "/eu-west-3/s3/" in request.headers["authorization"]


def test_without_keys_it_is_anonymous(server, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url + "/")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(ValueError, match="set both"):
        load_file("s3://bucket/one.safetensors")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    check(load_file("s3://bucket/one.safetensors"))
    assert not any("authorization" in request.headers for request in server.requests)


def test_keys_that_need_encoding(s3, root):
    key = "step=1 a+b&c%41#é"
    save_file(SMALL, root / "bucket" / key, shard_size=900)
    check(load_file(f"s3://bucket/{key}"), SMALL)


def test_a_variant(s3, root):
    (root / "bucket/variants").mkdir()
    save_file(SMALL, root / "bucket/variants/model.fp16.safetensors")
    check(load_file("s3://bucket/variants", variant="fp16"), SMALL)
    with pytest.raises(FileNotFoundError, match="model.bf16.safetensors"):
        load_file("s3://bucket/variants", variant="bf16")


def test_what_is_missing_is_named(s3, root):
    save_file(SMALL, root / "bucket/partial", shard_size=900)
    shard = min((root / "bucket/partial").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f'shard "{shard.name}" is missing'):
        load_file("s3://bucket/partial")
    with pytest.raises(FileNotFoundError, match="s3://bucket/no.safetensors: there is no such"):
        load_file("s3://bucket/no.safetensors")


def test_a_replaced_object_is_an_error(s3, s3_port, rclone, root, tmp_path):
    path = tmp_path / "new"
    shutil.copy(root / "bucket/one.safetensors", root / "bucket/replaced.safetensors")
    with libgmm.safe_open("s3://bucket/replaced.safetensors", "np", verify=False) as file:
        save_file({name: tensor + 1 for name, tensor in TENSORS.items()}, path)
        target = ":s3:bucket/replaced.safetensors"
        subprocess.run([rclone, "copyto", path, target, *rclone_options(s3_port)], check=True)
        with pytest.raises(libgmm.FormatError, match="changed while it was being read"):
            file.get_tensor("large.2")


def test_keys_follow_no_redirect_to_another_host(server, root, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "the-token")
    with Server(root) as other:

        def answer(request):
            if not request.target.startswith("/hop"):
                return redirect("/hop" + request.target)
            return redirect(other.url.removeprefix("http:") + request.target.removeprefix("/hop"))

        server.answer = answer
        check(load_file("s3://bucket/sharded"))
    assert all("authorization" in request.headers for request in server.requests)
    assert other.requests
    for request in other.requests:
        assert request.headers.keys() <= {"host", "range", "user-agent", "accept", "if-match"}


def test_the_wrong_region_is_explained(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
    reply = Reply(301, {"x-amz-bucket-region": "eu-north-1"}, b"<Code>PermanentRedirect</Code>")
    server.answer = lambda request: reply
    with pytest.raises(OSError, match="region is eu-north-1, so set AWS_REGION"):
        load_file("s3://bucket/one.safetensors")


@pytest.mark.parametrize(
    "url, cause",
    [
        (f"s3://{KEY_ID}:{SECRET}@bucket/one.safetensors", "and not in the URL"),
        ("s3://buck:1/one.safetensors", "no bucket's name"),
        ("s3:///one.safetensors", "no bucket's name"),
    ],
)
def test_a_bad_url_is_refused(url, cause):
    with pytest.raises(ValueError, match=cause) as failure:
        load_file(url)
    assert KEY_ID not in str(failure.value) and "secret" not in str(failure.value)


def test_the_default_hosts_as_strings(tmp_path):
    """The program has no code that could connect."""
    sources = "io/endpoint.c", "io/path.c", "io/url.c", "core/error.c", "core/escape.c"
    program, library = tmp_path / "print_endpoint", TOP / "libgmm"
    flags = "-D_GNU_SOURCE", f"-I{library}", f"-I{library}/include", f"-o{program}"
    main = TOP / "tests/remote/print_endpoint.c"
    subprocess.run(["cc", *flags, main, *(library / name for name in sources)], check=True)

    def url_of(url, **env):
        return subprocess.check_output([program, url], env=env, text=True).strip()

    assert url_of("s3://b/a b/=") == "https://b.s3.us-east-1.amazonaws.com/a%20b/%3D"
    assert url_of("s3://b/k", AWS_DEFAULT_REGION="r-1") == "https://b.s3.r-1.amazonaws.com/k"
    assert url_of("s3://b.c/k", AWS_REGION="r-2") == "https://s3.r-2.amazonaws.com/b.c/k"
    assert url_of("s3://b/k", AWS_REGION="cn-r") == "https://b.s3.cn-r.amazonaws.com.cn/k"
    assert "AWS_REGION must be" in url_of("s3://b/k", AWS_REGION="x/")
    assert "AWS_ENDPOINT_URL must be" in url_of("s3://b/k", AWS_ENDPOINT_URL="127.0.0.1:9")


def test_a_save_to_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in "s3://bucket/new.safetensors", "http://me:hush@127.0.0.1:9/new?sig=hush":
        with pytest.raises(libgmm.Error, match="a URL can only be read") as failure:
            save_file(SMALL, url)
        assert "hush" not in str(failure.value)
    assert not os.listdir()
