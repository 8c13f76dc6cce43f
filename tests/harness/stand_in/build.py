"""Compiles the stand-in, against the headers that come with torch's CUDA wheel."""

import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("platlib"))
# The runtime's package lacks the folder `crt`, which Triton's has.
HEADERS = ("nvidia/cu13", "nvidia/nccl", "torch", "triton/backends/nvidia")


def built_library():
    """The library's path. It is compiled again only when its sources change."""
    units = sorted(SOURCES.glob("*.cpp"))
    text = b"".join(path.read_bytes() for path in [*units, *sorted(SOURCES.glob("*.h"))])
    digest = hashlib.sha256(text + bytes(PACKAGES)).hexdigest()[:12]
    library = SOURCES.parents[2] / "build" / f"stand-in-{digest}.so"
    if not library.exists():
        _compile(units, library)
    return library


def _compile(units, library):
    if not (PACKAGES / HEADERS[0] / "include").is_dir():
        raise RuntimeError("The stand-in needs torch's build for CUDA 13. Use `make test-nccl`.")
    library.parent.mkdir(exist_ok=True)
    partial = library.with_suffix(f".{os.getpid()}")
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-Wall", "-shared", "-fPIC", "-pthread"]
    command += [f"-isystem{PACKAGES / package / 'include'}" for package in HEADERS]
    # Under the driver's name, it also answers those who open the driver themselves.
    command += ["-Wl,-soname,libcuda.so.1", "-o", partial, "-x", "c++", "-", "-ldl"]
    # As one unit, so that the headers are read once.
    whole = "".join(f'#include "{unit}"\n' for unit in units)
    subprocess.run(command, input=whole, text=True, check=True)
    partial.replace(library)
