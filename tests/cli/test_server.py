"""A real server, on a free port of this machine."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path

import httpx
import pytest

import tex
from tex.cli.main import main
from tex.cli.server.jobs import Job, Jobs
from tex.cli.server.limits import Busy, ServerLimits
from tex.cli.server.pool import Pool
from tex.cli.server.service import Answer
from tex.tune.committed import commit
from tex.tune.keys import device_key, program_key
from tex.tune.records import Record

PRODUCT = '- einstein_v2("c[I, J] +=! a[I, K] * b[K, J]", {"a": "float32[24, 20]", "b": "float32[20, 32]"})'


def scaling(factor, size=8, more=""):
    return f'- einstein_v2("y[I] = x[I] * {factor}", {{"x": "float32[{size}]"}}{more})'


@contextmanager
def serving(records, *flags):
    paths = os.pathsep.join([str(Path(tex.__file__).parents[1]), *sys.path])
    environment = os.environ | {"TEX_RECORDS": str(records), "HTTP_PORT": "0", "TUNER": "random", "PYTHONPATH": paths}
    command = [sys.executable, "-m", "tex", "serve", "--backend", "c-mcpu", "--json", *flags]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = json.loads("".join(takewhile("}\n".__ne__, process.stdout)) + "}")["url"]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate(), process.returncode) == (("", ""), 0)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "records.jsonl"


@pytest.fixture(scope="module")
def client(records):
    with serving(records, "--timeout", "100") as client:
        yield client


def ask(client, text, step=""):
    reply = client.get("/", headers={"COMPUTE_V1": text.encode(), "STEP": step})
    assert reply.status_code == 200
    return reply.text


def send_raw(client, request):
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        try:
            connection.sendall(request)
            return b"".join(iter(lambda: connection.recv(1 << 16), b""))
        except ConnectionError:
            return b""


def save(text, config, seconds):
    key = program_key(tex.einstein(text).outputs), "c", device_key(tex.target.Target("c"))
    commit(Record(*key, config, (seconds,)))


def test_it_listens_on_loopback_and_gives_the_commands_source(client, capsys):
    assert client.base_url.host == "127.0.0.1"
    main(["source", PRODUCT, "-b", "c-mcpu"])
    assert ask(client, PRODUCT) == ask(client, PRODUCT, "0") == capsys.readouterr().out


def test_a_header_may_be_folded_or_pasted(client):
    folded = scaling(2).replace(", {", ", \\\r\n    {").encode()
    reply = send_raw(client, b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\nCOMPUTE_V1: " + folded + b"\r\n\r\n")
    assert reply.decode().endswith(ask(client, scaling(2)))
    assert ask(client, scaling(2).replace('"x"', "\u201cx\u201d")) == ask(client, scaling(2))


def test_json_has_the_launch_data(client):
    request = {"expression": "y[I] +=! x[I, K]", "inputs": {"x": {"dtype": "int32", "shape": [300, 2]}}}
    reply = client.post("/api/kernel", json=request | {"backend": "c-cuda"}).json()
    (kernel,) = reply["kernels"]
    assert kernel["outputs"] == reply["outputs"] == [{"name": "y", "dtype": "int32", "shape": [300]}]
    assert kernel["grid"][0] * kernel["block"][0] >= 300
    assert f"{kernel['name']}(" in reply["source"]
    assert reply["saved"] is reply["config"] is reply["job"] is None


def test_the_openapi_page_reads_without_scripts(client):
    page = client.get("/docs").text
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        assert all(f"<h2>{method.upper()} {path}</h2>" in page for method in methods)


def test_a_commit_shows_without_a_restart(client, records, monkeypatch):
    monkeypatch.setenv("TEX_RECORDS", str(records))
    assert "Saved Perf" not in ask(client, scaling(3))
    save(scaling(3), {"axis_0": [-1, 2]}, 1.25e-5)
    source = ask(client, scaling(3))
    assert '// CONFIG: {"axis_0": [-1, 2]}' in source
    assert source.endswith("// Saved Perf = 1.250000e-05 sec / run; Step Produced = 0; Planned Steps = 0;\n")


@pytest.mark.parametrize(
    ("text", "step", "message"),
    [
        ("", "", "no header COMPUTE_V1"),
        ("y[I] = x[I]", "", "starts with '- '"),
        ("- print(1)", "", "einstein_v2"),
        ("- N = len('ab'); " + scaling(2)[2:], "", "not executed"),
        (scaling("x[I].call(`puts`)"), "", "puts"),
        (scaling(2, more=', defines={"N": 1}'), "", "refuses `defines`"),
        (scaling(2, "1000000, 1000000").replace("[I]", "[I, J]"), "", "the server takes up to"),
        (scaling(2, 2**30), "5", "the server tunes up to"),
        (scaling(2), "10001", "STEP must be"),
        (scaling(2), "soon", "STEP must be"),
        (scaling("1" + " " * 70_000), "", "the server reads up to"),
        (scaling("\\ud800"), "", ""),
        ("- " + "(" * 5000, "", "wrapper"),
    ],
    ids=lambda x: x[:24],
)
def test_antares_protocol_refuses_in_its_body(client, text, step, message):
    reply = ask(client, text, step)
    assert reply.startswith("[ERROR] ")
    assert message in reply


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 422),
        (b"\xff\xfe\x00", 400),
        (b"[" * 60_000, 400),
        (b'{"expression": NaN}', 422),
        (b'{"expression": "y[I] = 1", "defines": {}}', 422),
        (b'{"expression": "y[I] = 1", "backend": "c -mcpu=x"}', 422),
        (b'{"expression": "y[I] = 1 where I in 2", "backend": "c-ipu"}', 400),
        (b'{"expression": "y[I] = z[I]"}', 400),
        (b'{"expression": "y[I] = \\ud800"}', 400),
        (b" " * 70_000, 413),
        (iter([b" " * 40_000] * 2), 413),
    ],
    ids=lambda x: repr(x)[:14].partition(" ")[0],
)
def test_json_refusals_have_one_form(client, body, status):
    reply = client.post("/api/kernel", content=body, headers={"content-type": "application/json"})
    assert reply.status_code == status
    assert reply.json()["error"].keys() == {"what", "why", "fix", "kind"}


def test_it_stays_up_under_fifty_clients_and_broken_requests(client):
    broken = [b"\0\xff\r\n\r\n", b"GET / HTTP/9\r\n\r\n", b"GET / HTTP/1.1\r\nCOMPUTE_V1: " + b"x" * 300_000]

    def one(n):
        if n % 10 == 9:
            assert b" 200 " not in send_raw(client, broken[n % 3])
        return f"* {10 + n % 7}.0f" in ask(client, scaling(10 + n % 7))

    with ThreadPoolExecutor(50) as threads:
        assert all(threads.map(one, range(100)))


def test_a_second_server_on_the_port_is_refused(client, capsys):
    assert main(["serve", "--port", str(client.base_url.port), "-b", "c-mcpu"]) == 1
    assert "cannot listen" in capsys.readouterr().err


def test_a_job_that_fails_ends_the_clients_polling():
    ending = Answer(None, None, Job("", "c-mcpu", 5, "failed", "no\nmemory")).ending
    assert ending.endswith("// Tuning failed: no memory\n// Antares Tuning Completed in 0 steps.\n")


def polled(client, text):
    while "Antares Tuning Completed" not in (source := ask(client, text)):
        assert "// Saved Perf = " in source
        time.sleep(0.5)
    return source


@pytest.mark.thorough
def test_jobs_tune_in_turn_and_keep_a_kernel_until_it_is_beaten(client, records, monkeypatch):
    monkeypatch.setenv("TEX_RECORDS", str(records))
    product, unbeatable = PRODUCT.replace("24", "12"), scaling(4)
    save(unbeatable, {"axis_0": [-1, 2]}, 1e-12)
    assert ask(client, product, "3") == ask(client, product, "3") == "[Async Task Has Been Put in Background ..]"
    assert ask(client, product).endswith("= -1.000000e+00 sec / run; Step Produced = 0; Planned Steps = 3;\n")
    assert client.post("/api/jobs", json={"expression": unbeatable, "steps": 1}).json()["state"] == "queued"
    assert ask(client, "", "@") == f"Steps: 3; Exprs: {product}\nSteps: 1; Exprs: {unbeatable}\n"
    assert polled(client, product).endswith("Planned Steps = 3;\n// Antares Tuning Completed in 3 steps.\n")
    assert "Saved Perf = 1.000000e-12" in polled(client, unbeatable)
    assert [x["state"] for x in client.get("/api/jobs").json()] == ["done", "done"]
    assert any(
        "step" in x.notes and x.notes["planned"] == 3 and "completed" not in x.notes
        for x in tex.tune.read_records(records)
    )
    ask(client, product, "1000")  # which the server's end must cut short
    assert "Completed" not in ask(client, product)


@pytest.mark.thorough
def test_the_queue_is_bounded_and_a_job_has_bounded_memory():
    with closing(Jobs(ServerLimits(jobs=1, tuning_memory_bytes=200 << 20), "random")) as jobs:
        job = jobs.add("first", Job(scaling(2, 1 << 26), "c-mcpu", 1))
        with pytest.raises(Busy):
            jobs.add("second", Job(scaling(2), "c-mcpu", 1))
        while job.is_pending:
            time.sleep(0.2)
    assert job.state == "failed"
    assert "allocate" in job.error


@pytest.mark.thorough
def test_the_pool_shares_work_and_survives_what_passes_its_limits():
    async def use(pool):
        assert (
            len({*await asyncio.gather(*(pool.call(os.urandom, 8) for _ in range(50))), await pool.call(os.urandom, 8)})
            == 1
        )
        assert await pool.call(os.urandom, 8, version=2) != await pool.call(os.urandom, 8)
        results = await asyncio.gather(pool.call(time.sleep, 1000), pool.call(abs, 1), return_exceptions=True)
        assert "it took more than 1 s" in str(results[0])
        assert isinstance(results[1], Busy)
        with pytest.raises(tex.TexError, match="MemoryError"):
            await pool.call(bytearray, 2 << 30)
        assert await pool.call(abs, -1) == 1

    with closing(Pool(ServerLimits(seconds=1, waiting=1))) as pool:
        asyncio.run(use(pool))
