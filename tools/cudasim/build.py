"""Builds the simulator's two libraries for this Python's torch, and prints their folder.

It is a script that imports neither torch nor the package, since `run` calls it before every start.
"""

import fcntl
import hashlib
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
BUILDS = SOURCES.parents[1] / "build" / "cudasim"
COMPILE = ["g++", "-std=c++20", "-shared", "-fPIC", "-Wall", "-Wno-deprecated-declarations"]

CUDA_CALL = re.compile(r"__cuda|cuda[A-Z]|cu[A-Z]|cublas|cudnn")
# NVIDIA's own libraries answer these without a device.
LEFT_TO_NVIDIA = re.compile(r"GetError(String|Name)|cudnnGet.*Version|cuFile")


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"cudasim: {sys.executable} has no {name}; set PYTHON to one with torch's CUDA build")
    return Path(next(iter(spec.submodule_search_locations)))


def compile_library(part: str, target: Path, options: list[str]) -> None:
    """All of a part's files are compiled as one, since reading torch's headers takes most of the time."""
    unit = target.with_name(f"{part}.cpp")
    unit.write_text("".join(f'#include "{file}"\n' for file in sorted((SOURCES / part).glob("*.cpp"))))
    unfinished = target.with_suffix(".unfinished")
    subprocess.run([*COMPILE, unit, *options, "-o", unfinished], check=True)
    unfinished.replace(target)


def compile_stubs(torch: Path, triton: Path, folder: Path) -> Path:
    """Any call of torch's or Triton's that runtime/ does not define succeeds and does nothing."""
    callers = [
        torch / f"lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
    ]
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *callers], text=True)
    names = {"cuInit", *re.findall(r" [Uw] (\w+)", listing)}
    names.update(re.findall(r"\bcu[A-Z]\w+", (triton / "backends/nvidia/driver.c").read_text()))
    stubbed = sorted(name for name in names if CUDA_CALL.match(name) and not LEFT_TO_NVIDIA.search(name))
    source, stubs = folder / "stubs.c", folder / "stubs.o"
    source.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in stubbed))
    subprocess.run(["gcc", "-c", "-fPIC", source, "-o", stubs], check=True)
    return stubs


def compile_all(torch: Path, folder: Path) -> None:
    triton = package_folder("triton")
    headers = [
        package_folder("nvidia") / "cu13/include",
        triton / "backends/nvidia/include",
        torch / "include",
    ]
    includes = [f"-isystem{path}" for path in headers]
    # Triton and torch look the driver up by this name.
    runtime = folder / "libcuda.so.1"
    stubs = compile_stubs(torch, triton, folder)
    compile_library("runtime", runtime, ["-O1", *includes, str(stubs), f"-Wl,-soname,{runtime.name}"])
    linked = [
        f"-L{torch}/lib",
        f"-Wl,-rpath,{torch}/lib",
        "-lc10",
        "-lc10_cuda",
        "-ltorch_cpu",
        "-ltorch_cuda",
    ]
    compile_library("aten", folder / "libaten.so", ["-O0", *includes, str(runtime), *linked])


def fingerprint(torch: Path) -> str:
    digest = hashlib.sha256(bytes(torch))
    for file in (torch / "version.py", Path(__file__), *sorted(SOURCES.glob("*/*.[ch]*"))):
        if file.suffix in (".py", ".cpp", ".h"):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def build() -> Path:
    torch = package_folder("torch")
    if not (torch / "lib/libtorch_cuda.so").exists():
        sys.exit(f"cudasim: the torch of {sys.executable} is not a CUDA build; set PYTHON to one that has it")
    # Each build has its own folder, so that a new one leaves running processes their libraries.
    folder = BUILDS / fingerprint(torch)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libaten.so").exists():
            if not shutil.which("g++"):
                sys.exit("cudasim: building the simulator needs g++")
            print("cudasim: building the simulator", file=sys.stderr)
            compile_all(torch, folder)
    return folder


if __name__ == "__main__":
    print(build())
