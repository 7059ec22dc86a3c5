"""Run Python on two mock GPUs: `python -m tests.cuda.mock ARGUMENTS`.

That Python needs a CUDA 13 build of torch, whose headers and symbols the mock is built from.
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def build(folder):
    """Returns the environment variables that put a new Python process on the mock."""
    site = Path(importlib.util.find_spec("torch").origin).parents[1]
    (folder / "stubs.c").write_text(_stubs(site))
    (folder / "crt").symlink_to(site / "triton/backends/nvidia/include/crt")
    subprocess.run(["gcc", "-c", "-fPIC", "stubs.c"], cwd=folder, check=True)
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-I.", f"-I{site}/nvidia/cu13/include"]
    libraries = {
        "libcuda.so.1": [HERE / "runtime.cc", "stubs.o"],
        "libnvidia-ml.so.1": [HERE / "nvml.cc"],
    }
    for name, sources in libraries.items():
        command = ["g++", *flags, f"-Wl,-soname,{name}", "-o", name, *sources]
        subprocess.run(command, cwd=folder, check=True)
    # At the end of its import, torch calls each entry point of this group.
    (folder / "mock_kernels.py").symlink_to(HERE / "kernels.py")
    (package := folder / "mock_kernels-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mock_kernels\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[torch.backends]\nmock = mock_kernels:install\n")
    return {
        "LD_PRELOAD": " ".join(str(folder / name) for name in libraries),
        "PYTORCH_TENSOREXPR": "0",  # TorchScript would compile kernels of its own, for a real GPU
        "PYTHONPATH": os.pathsep.join([str(folder), str(HERE.parents[2])]),
    }


def _stubs(site):
    """For each CUDA function that torch calls, one that succeeds. runtime.cc overrides some."""
    libraries = [site / f"torch/lib/lib{n}.so" for n in ("torch_cuda", "c10_cuda", "torch_python")]
    symbols = subprocess.check_output(["nm", "-Du", *libraries], text=True)
    names = set(re.findall(r" U ((?:__cuda|cuda|cublas)\w+)", symbols))
    names -= {"cudaGetErrorName", "cudaGetErrorString"}  # the real ones need no GPU
    return "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | build(Path(scratch))
        sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=environment).returncode)
