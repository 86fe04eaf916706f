# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 14. The command line and the server
#
# A kernel of one line needs no Python around it. In this lesson we type commands, here through `subprocess`, and keep
# what they save in a folder of our own.
#
# ## Source and time
#
# `tex source` prints a kernel, and needs no device. Its comments say what to pass and how to launch it.

# %%
import json
import os
import shlex
import subprocess
import sys
import tempfile
from http.client import HTTPConnection
from urllib.parse import urlsplit

folder = tempfile.TemporaryDirectory()
environment = os.environ | {"TEX_RECORDS": os.path.join(folder.name, "records.jsonl"), "BACKEND": "c-mcpu"}
TEX = [sys.executable, "-m", "tex"]  # in a shell, just `tex`


def tex(*words, **variables):
    return subprocess.run([*TEX, *words], env=environment | variables, capture_output=True, encoding="utf-8")


print(tex("source", "y[I] +=! x[I, K]", "--input", "x=float32[1000, 7]", "--backend", "c-cuda").stdout)

# %% [markdown]
# The wrapper form carries its inputs, so it fits in one variable. `tex run` times the kernel, and `--check` compares
# its results with those of the plain loops. Every command can answer in JSON.

# %%
product = '- einstein_v2("c[I, J] +=! a[I, K] * b[K, J]", {"a": "float32[96, 64]", "b": "float32[64, 80]"})'
run = json.loads(tex("run", "--check", "--json", COMPUTE_V1=product).stdout)
assert run["checked"]
print(f"{run['gflops']:.1f} GFLOPS on {run['device']}")

# %% [markdown]
# A mistake is a few lines on stderr, and a status that is not 0.

# %%
mistake = tex("run", "y[I] = x[I, K]", "--input", "x=float32[4, 7]")
assert mistake.returncode == 1
print(mistake.stderr)

# %% [markdown]
# ## Tuning
#
# With no command, `tex` follows its variables: `STEP` tunes, and `COMMIT` saves the winner; with `force`, even over
# an earlier one. Four trials keep the lesson short; a real search takes a few hundred.

# %%
tuned = tex(COMPUTE_V1=product, STEP="4", TUNER="Random", COMMIT="force").stdout
print(*tuned.splitlines()[-3:], sep="\n")

# %% [markdown]
# The last line is a word of shell. Put it before `tex`, and you get that very kernel again.

# %%
config = shlex.split(tuned.splitlines()[-1])[-1].removeprefix("CONFIG=")
again = tex("source", product, CONFIG=config).stdout
assert "template_op_kernel0" in again
assert again in tuned

# %% [markdown]
# ## The server
#
# `tex serve` hands out the saved kernels. It usually listens on port 8880, and with `--port 0` on any that is free.
# We ask it twice: as Antares' clients do, with the text in a header, and then in JSON for another backend.

# %%
with subprocess.Popen([*TEX, "serve", "--port", "0"], env=environment, stdout=subprocess.PIPE, text=True) as server:
    try:
        connection = HTTPConnection(urlsplit(server.stdout.readline().split()[-1]).netloc)
        connection.request("GET", "/", headers={"COMPUTE_V1": product})
        source = connection.getresponse().read().decode()

        request = json.dumps({"expression": product, "backend": "c-cuda"})
        connection.request("POST", "/api/kernel", request, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
        connection.close()
    finally:
        server.terminate()

assert source.startswith(again)
print(source.removeprefix(again))
for kernel in reply["kernels"]:
    print(kernel["name"], "in a grid of", kernel["grid"], "with blocks of", kernel["block"])

# %% [markdown]
# **Try it:** send the header `STEP: 50` too. Then ask for the source once a second, and watch its `Saved Perf` fall.
