"""The releases of each engine that CI certifies. Any other runs if it has the seams that we use."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from types import ModuleType

from certify.protocol import UsageError

# By distribution. environments/ pins those that constraints.txt does not.
TESTED = {
    "megatron-core": ("0.18.2", "0.20.1", "0.21.0"),
    "sglang": ("1.0.1",),
    "transformers": ("5.5.3", "5.9.0", "5.25.1", "5.27.1"),
    "vllm": ("0.24.0", "0.26.0", "0.35.0", "0.36.0"),
}


def installed(distribution: str) -> str:
    return metadata.version(distribution).partition("+")[0]


def untested(*distributions: str) -> list[str]:
    """Notes for a report's scope."""
    return [
        f"{name} {installed(name)} is untested: certify is tested with {', '.join(TESTED[name])}"
        for name in distributions
        if name in TESTED and installed(name) not in TESTED[name]
    ]


def remedy(distribution: str) -> str:
    return f"Install a tested release: {', '.join(TESTED[distribution])}."


@contextmanager
def naming_seams(distribution: str) -> Iterator[None]:
    """A module or attribute that an untested release lacks is no crash of ours."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        owner = error.name if isinstance(error, ImportError) else _home(error.obj)
        if not untested(distribution) or not (owner or "").startswith(distribution.split("-")[0]):
            raise
        lack = f"{distribution} {installed(distribution)} lacks what certify relies on"
        raise UsageError(f"{lack}: {error}. {remedy(distribution)}") from error


def _home(owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__
    return (owner if isinstance(owner, type) else type(owner)).__module__
