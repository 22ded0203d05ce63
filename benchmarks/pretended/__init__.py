"""Simulates a CUDA device, on which tensors have shapes and no values.

It shows a misplaced tensor, and counts operators, waits and bytes. It says nothing about numerics,
the kernels' own checks, NCCL or `torch.compile`. It needs a CPU build of torch, and g++.
"""

import ctypes
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn


def run_with_shim(main: Callable[[], None]) -> NoReturn:
    """Runs `main` with the simulated device available, and then ends the process at once.

    The process must not have imported torch yet, and cannot shut down normally afterwards.
    """
    spec = find_spec("torch")
    assert spec and spec.origin and "torch" not in sys.modules  # noqa: PT018
    torch, source = Path(spec.origin).parent, Path(__file__).with_name("shim.cpp")
    libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    with TemporaryDirectory() as folder:
        shim = f"{folder}/shim.so"
        compiler = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
        subprocess.run([*compiler, str(source), *libraries, "-o", shim], check=True)
        ctypes.CDLL(shim)
    status = 0
    try:
        main()
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)
