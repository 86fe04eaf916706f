"""`make sanitize`: random schedules and topi's operators, under tools that find stray accesses and races.

Any report fails it. ASan and Oclgrind are also shown a planted fault, so that silence means something.
`TEX_TEST_SEEDS` chooses other seeds.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
# Oclgrind exits with 0 whatever it finds, but each of its reports ends by naming the kernel.
REPORT = re.compile(r"AddressSanitizer:|runtime error:|^\s+Kernel:|OCLGRIND FATAL", re.MULTILINE)
# It charges a kernel for the shared memory of all whose names start with its own, so it is given plenty.
OCLGRIND = ["oclgrind", "--data-races", "--local-mem-size", "1048576"]
OPERATORS = ["operators", "layers", "convolutions", "transforms"]

STRAY_READ = """
import numpy as np, tex
from tex import te
A, Table = te.placeholder((4,)), te.placeholder((1,), "int32")
B = te.compute((1,), lambda i: A[Table[i]])
arrays = np.ones(4, "float32"), np.array([4], "int32"), np.ones(1, "float32")
tex.build(te.create_schedule(B.op), [A, Table, B], "c", checked=False)(*arrays)
"""
RACE = """
import pyopencl as cl
context = cl.create_some_context(interactive=False)
queue, out = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
program = cl.Program(context, "__kernel void race(__global int *out) { out[0] = get_local_id(0); }").build()
program.race(queue, (2,), (2,), out).wait()
"""


def run(tool, arguments, environment):
    command, environment = [*tool, sys.executable, *arguments], os.environ | environment
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def check_finds(name, tool, environment, planted):
    if not REPORT.search(output := run(tool, ["-c", planted], environment).stdout):
        sys.exit(f"{output}\n{name} missed a planted fault")


def check(name, tool, environment, files, tests=""):
    paths = (str(next(Path(__file__).parent.rglob(f"test_{file}.py"))) for file in files)
    done = run(tool, ["-m", "pytest", "-v", "--capture=no", "-k", tests, *paths], environment)
    if done.returncode or REPORT.search(done.stdout):
        sys.exit(f"{done.stdout}\nthe run under {name} failed")
    print(f"{name}: {done.stdout.splitlines()[-1].strip('= ')}")


def seeds(usual):
    return {"TEX_TEST_SEEDS": os.environ.get("TEX_TEST_SEEDS", usual)}


def main():
    if missing := [program for program in ("gcc", "g++", "oclgrind") if not shutil.which(program)]:
        sys.exit(f"cannot find {', '.join(missing)}: apt install build-essential oclgrind")
    os.environ.update(TEX_CUDA="emulate", TEX_TEST_NO_SKIPS="1")
    sanitized = {
        "TEX_CC": f"gcc {SANITIZERS}",
        "TEX_CXX": f"g++ {SANITIZERS}",
        "LD_PRELOAD": subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip(),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its exit
    }
    races = {"TEX_CUDA_RACES": "1"}
    jobs = [  # the longest first
        (check, "Oclgrind, on the operators", OCLGRIND, {"TEX_TEST_TARGET": "opencl"}, OPERATORS),
        (check, "The emulator, on the operators", [], races | {"TEX_TEST_TARGET": "cuda"}, OPERATORS),
        (check, "ASan and UBSan, on the emulator's instructions", [], sanitized, ["instructions"]),
        (check, "ASan and UBSan", [], sanitized | seeds("0:8"), ["random_schedules"], "not opencl"),
        (check, "Oclgrind", OCLGRIND, seeds("200:220"), ["random_schedules"], "opencl"),
        (check, "The emulator, on its instructions", [], races, ["instructions"]),
        (check_finds, "ASan", [], sanitized, STRAY_READ),
        (check_finds, "Oclgrind", OCLGRIND, {}, RACE),
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for job in [pool.submit(*job) for job in jobs]:
            job.result()


if __name__ == "__main__":
    main()
