"""Load the kernels that a config names, and say which source they came from."""

import hashlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch

from certify.core.spec import Attention
from certify.protocol import Setup, UsageError
from harnesses import operators
from harnesses.kernels import stack
from harnesses.kernels.cpu import library
from harnesses.limits.replacements import check_replacements

NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")


def load_kernels(setup: Setup, device: torch.device) -> stack.Kernels:
    if device.type == "cpu" and (setup.side.stack == "invariant" or setup.side.kernels):
        try:
            library.load()
        except library.BuildError as error:
            raise UsageError(str(error)) from None
    check_replacements(setup)
    replacements = {}
    for operator, target in setup.side.kernels.items():
        key = f"{setup.role}.kernels.{operator}"
        try:
            replacements[operator] = pkgutil.resolve_name(target)
        except Exception as error:  # Importing runs the user's code, which may raise anything.
            raise UsageError(
                f"{key}={target} does not load ({type(error).__name__}: {error}). Its module "
                "must be installed, on PYTHONPATH, or in the working directory."
            ) from None
        if not callable(replacements[operator]):
            raise UsageError(f"{key}={target} is not a function.")
        _check_keywords(f"{key}={target}", replacements[operator], _keywords(setup, operator))
    return stack.Kernels(replacements)


def _keywords(setup: Setup, operator: str) -> list[str]:
    """Those that an engine passes only for the models that need them."""
    if not setup.model.config:  # A saved call is repeated with no model.
        return []
    spec = setup.model.spec
    moe, sinks = spec.moe, any(block.sinks for block in spec.blocks(Attention))
    biased, clamped = moe and moe.bias, moe and moe.limit
    needs: dict[str, dict[str, object]] = {
        "attention": {"window": spec.windows, "sinks": sinks},
        "route": {**(moe.grouping if moe else {}), "bias": biased},
        "grouped_linear": {"bias": biased},
        "experts": {"b1": biased, "b2": biased, "limit": clamped, "interleaved": clamped},
        "gated_rms_norm": {"gate_after": spec.delta},
    }
    return [keyword for keyword, needed in needs.get(operator, {}).items() if needed]


def _check_keywords(where: str, function: Callable[..., object], keywords: list[str]) -> None:
    try:
        if keywords:
            inspect.signature(function).bind_partial(**dict.fromkeys(keywords))
    except TypeError:
        raise UsageError(
            f"{where} does not take {' and '.join(keywords)}, which this model needs. "
            "Give it the arguments that docs/kernels.md lists."
        ) from None
    except ValueError:  # A compiled function may have no signature.
        pass


def kernel_sources(replaced: Mapping[str, str]) -> dict[str, str]:
    """Digests of the built-in kernels' files, and of the files that hold each replacement."""
    folder = Path(stack.__file__).parent
    built_in = (path for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h"))
    digests = {f"built-in/{path.relative_to(folder)}": _digest([path]) for path in sorted(built_in)}
    digests["built-in/operators.py"] = _digest([Path(operators.__file__)])
    for operator, target in replaced.items():
        names = target.partition(":")[0], pkgutil.resolve_name(target).__module__
        files = {name: file for name in names if (file := _file(name))}
        digests[operator] = _digest(set(files.values()))
        for name, file in files.items():
            root = file.parents[name.count(".") + (file.stem == "__init__")]
            digests |= {f"replaced/{it.relative_to(root)}": _digest([it]) for it in _beside(file)}
    return digests


def _file(module: str) -> Path | None:
    # A lazy module would import more to answer an ordinary `getattr`.
    file = inspect.getattr_static(sys.modules.get(module), "__file__", None)
    return Path(file) if isinstance(file, str) else None


def _beside(file: Path) -> Iterator[Path]:
    """A kernel's file and its likely helpers: its folder's loaded modules and native sources."""
    loaded = set(map(_file, list(sys.modules)))
    for path in sorted(file.parent.iterdir()):
        if (path in loaded or path.suffix in NATIVE_SOURCES) and path.is_file():
            yield path


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
