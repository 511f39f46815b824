"""Compiles the C kernels on first use, and calls them."""

import ctypes
import errno
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

SOURCES = Path(__file__).parent
FLAGS = (
    "-std=gnu11",
    "-O3",
    "-fPIC",
    "-fopenmp",
    "-fno-fast-math",  # Overrides CC, and compilers that have it on by default.
    "-ffp-contract=off",  # A multiply and an add are fused only where the source says so.
    "-fno-math-errno",  # These two let loops vectorise, and change no value.
    "-fno-trapping-math",
    "-Wno-psabi",
)
TUNING = ("-march=native",)  # For speed alone: the bits are the same without it.

_BAD_INDEX, _NO_MEMORY = 1, 2
_ADVICE = "Install GCC 10 or later, or Clang with OpenMP, and set CC if it is not called cc."
# Keyed by exact type, which is quicker than isinstance. Anything else is a tensor.
_SCALARS: dict[type, Callable[[Any], Any]] = {
    int: ctypes.c_int64,
    bool: ctypes.c_int64,
    float: ctypes.c_double,
    type(None): ctypes.c_void_p,
    torch.dtype: {
        dtype: ctypes.c_int64(code)
        for code, dtype in enumerate((torch.bfloat16, torch.float16, torch.float32, torch.float64))
    }.__getitem__,
}


class BuildError(RuntimeError):
    """The CPU kernels could not be compiled."""


def build(tuning: Sequence[str] = TUNING) -> Path:
    """Returns the shared library for this source, compiler and CPU, compiling it if need be.

    A library ends with its own checksum, which the loader ignores: loading a damaged one would
    kill the process, or change its results.
    """
    command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, *tuning]
    # The predefined macros name the compiler's version and every CPU feature that it will use.
    macros = _compile([*command, "-dM", "-E", "-x", "c", os.devnull])
    key = hashlib.sha256(repr((command, sorted(macros.splitlines()))).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        key.update(source.read_bytes())

    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "certify"
    target = folder / f"kernels-{key.hexdigest()[:24]}.so"
    if _is_whole(target):
        return target
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Concurrent builds each rename a whole file into place, so none needs a lock.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch) / target.name
            sources = sorted(map(str, SOURCES.glob("*.c")))
            _compile([*command, "-shared", *sources, "-o", str(built), "-lm"])
            code = built.read_bytes()
            built.write_bytes(code + _checksum(target, code))
            built.replace(target)
    except OSError as error:
        raise BuildError(
            f"Cannot write the CPU kernels to {folder}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return target


def _checksum(library: Path, code: bytes) -> bytes:
    return hashlib.sha256(library.name.encode() + code).digest()


def _is_whole(library: Path) -> bool:
    try:
        data = library.read_bytes()
    except OSError:
        return False
    return data[-32:] == _checksum(library, data[:-32])


def _compile(command: list[str]) -> str:
    try:
        # With SIGXFSZ still ignored, the compiler says that a file is too large, and does not die.
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", restore_signals=False
        )
    except OSError as error:
        raise BuildError(
            f"The CPU kernels need a C compiler, and {command[0]!r} cannot be run. {_ADVICE}"
        ) from error
    if result.returncode:
        for code in errno.ENOSPC, errno.EDQUOT, errno.EFBIG:
            if os.strerror(code) in result.stderr:
                raise BuildError(
                    f"Cannot compile the CPU kernels: {os.strerror(code)}. "
                    "Make room, or set XDG_CACHE_HOME and TMPDIR to folders that have some."
                )
        raise BuildError(
            f"{command[0]!r} could not compile the CPU kernels. {_ADVICE}\n{result.stderr[-2000:]}"
        )
    return result.stdout


@functools.cache
def load() -> ctypes.CDLL:
    return ctypes.CDLL(str(build()))


def call(name: str, *arguments: Any, bad_index: str = "") -> None:
    """Runs `certify_<name>` on torch's thread count. `bad_index` describes its range check."""
    converted = [
        convert(value)
        if (convert := _SCALARS.get(type(value)))
        else ctypes.c_void_p(value.data_ptr())
        for value in arguments
    ]
    status = getattr(load(), f"certify_{name}")(*converted, ctypes.c_int64(torch.get_num_threads()))
    if status == _BAD_INDEX:
        raise ValueError(bad_index)
    if status == _NO_MEMORY:
        raise MemoryError(f"The CPU kernel {name} ran out of memory.")
