"""What a cell's result can depend on, so that a sweep knows when it may reuse one.

A report records what ran, but only a run can tell what would run now. So this looks at all the code
that a worker could import, and errs towards running a cell again.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from certify.core.jsontext import json_digest
from certify.core.maps import leaves
from certify.core.resolved import Resolved
from certify.core.schema import ROLES, Config
from certify.inputs.model import is_from_hub, resolve_model
from certify.inputs.prompts import load_prompts
from certify.report.imports import NATIVE_SOURCES
from certify.report.provenance import ALLOWED_VARIABLES, git, input_digests, repository_state

Stamp = dict[str, str]  # A digest of each kind of thing, by a name that a message can use.

CODE = (".py", ".pth", ".so", *NATIVE_SOURCES)
MAX_BARE = 3  # Levels of folders with no code, below which lies data.
# Every variable that starts like one that a report records, such as VLLM_ and NCCL_.
VARIABLES = (*{it.partition("_")[0] for it in ALLOWED_VARIABLES}, "CERTIFY_", "SGLANG_", "LD_")
SECRETS = ("_KEY", "_TOKEN")
# An editable install may be found by an import hook, and so be on no path.
IMPORT_ROOTS = """
import importlib.metadata as metadata, json, sys, urllib.parse as url
origins = [json.loads(it.read_text("direct_url.json") or "{}") for it in metadata.distributions()]
editable = [it["url"] for it in origins if it.get("dir_info", {}).get("editable")]
print(json.dumps(sys.path + [url.unquote(url.urlparse(it).path) for it in editable]))
"""


class Stamper:
    """Code is looked at once, before it runs, so the next sweep sees an edit during this one."""

    def __init__(self) -> None:
        source = repository_state(Path.cwd())
        edits = git(Path.cwd(), "diff", "--binary", "--no-ext-diff", "HEAD")
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(VARIABLES) and not name.endswith(SECRETS)
        }
        self._shared = {
            "checkout": source and [source.model_dump(), edits],
            "environment": variables,
            "hardware": _hardware(),
        }
        self._code = cache(_code)
        self._code(sys.executable, None)

    def stamp(self, resolved: Resolved) -> Stamp:
        config = resolved.config
        workers = [
            (side.python or sys.executable, side.environment.get("PYTHONPATH"))
            for side in map(config.side, ROLES)
        ]
        parts = self._shared | {
            "config": [config.model_dump(mode="json"), resolved.notes],
            "inputs": _inputs(config),
            "code": [self._code(*it) for it in [(sys.executable, None), *workers]],
        }
        return {name: json_digest(part) for name, part in parts.items()}


def _inputs(config: Config) -> list[object]:
    model = resolve_model(config.model)
    # A hub snapshot's folder is named after its revision, and a run may add files to it.
    files = [] if model.folder is None or is_from_hub(model) else sorted(model.folder.iterdir())
    options = (it for role in ROLES for _, it in leaves(config.side(role).options))
    named = [it for it in options if isinstance(it, str)]
    digests = input_digests(config, load_prompts(config.prompts))
    return [str(model.folder), digests, _versions([*map(str, files), *named])]


def _code(python: str, path: str | None) -> str:
    variables = os.environ | ({} if path is None else {"PYTHONPATH": path})
    asked = subprocess.run([python, "-Pc", IMPORT_ROOTS], env=variables, capture_output=True)
    if asked.returncode:
        return os.urandom(16).hex()  # Code that cannot be seen is never the same.
    roots = [*json.loads(asked.stdout.splitlines()[-1]), os.getcwd()]
    return json_digest([_versions(_sources(it, set())) for it in dict.fromkeys(roots)])


def _sources(folder: str, seen: set[str], bare: int = 0) -> Iterator[str]:
    """Only a folder whose name is an identifier can be a package."""
    if bare > MAX_BARE or (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda it: it.name)
    except OSError:
        yield folder  # Such as a zip file.
        return
    bare = 0 if any(it.name.endswith(CODE) for it in entries) else bare + 1
    for entry in entries:
        if entry.name.endswith(CODE):
            yield entry.path
        elif entry.name.endswith(".dist-info"):
            yield os.path.join(entry.path, "METADATA")
        elif entry.name.isidentifier() and entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path, seen, bare)


def _versions(paths: Iterable[str]) -> list[tuple[str, int, int]]:
    """Of those that are files: the size and time, as Python's own bytecode cache goes by."""
    statuses = ((path, os.stat(path)) for path in paths if os.path.isfile(path))
    return [(path, status.st_size, status.st_mtime_ns) for path, status in statuses]


def _hardware() -> list[str]:
    """Not the host's name: a pre-empted job resumes on another node of the same kind."""
    found = [platform.platform()]
    if (cpus := Path("/proc/cpuinfo")).exists():
        lines = cpus.read_text().splitlines()
        found += sorted({it for it in lines if it.startswith(("model name", "CPU part"))})
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"]
        found.append(subprocess.run(query, capture_output=True, text=True).stdout)
    return found
