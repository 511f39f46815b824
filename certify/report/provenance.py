"""Where a run came from: commits, input files, and the variables that bear on its bits."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlparse

from packaging.utils import canonicalize_name

from certify.core.jsontext import json_digest
from certify.core.schema import Config
from certify.core.textfile import MIB, read_text
from certify.precision.recipe import locate_recipe
from certify.protocol import Prompt
from certify.report import EVIDENCE_FILE, LOGS_FOLDER, REPORT_FILE, SIGNATURE_FILE
from certify.report.schema import Source

# Exact names, never prefixes: jobs hold secrets such as HF_TOKEN and VLLM_API_KEY.
ALLOWED_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLASLT_WORKSPACE_SIZE",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "MKL_CBWR",
    "MKL_NUM_THREADS",
    "NCCL_ALGO",
    "NCCL_COLLNET_ENABLE",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
    "NVTE_FLASH_ATTN",
    "NVTE_FUSED_ATTN",
    "NVTE_UNFUSED_ATTN",
    "OMP_NUM_THREADS",
    "ONEDNN_MAX_CPU_ISA",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCHDYNAMO_DISABLE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "TORCH_COMPILE_DISABLE",
    "TRITON_DEFAULT_FP_FUSION",
    "TRITON_F32_DEFAULT",
    "TRITON_INTERPRET",
    "VLLM_ATTENTION_BACKEND",
    "VLLM_BATCH_INVARIANT",
    "VLLM_ENABLE_V1_MULTIPROCESSING",
)


def allowed_environment(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in ALLOWED_VARIABLES if name in environ}


def repository_state(folder: Path) -> Source | None:
    """The commit of the repository around `folder`, or None if git cannot name one.

    Untracked files make it dirty, since code may import them, unless runs leave them behind.
    """
    commit = git(folder, "rev-parse", "--verify", "HEAD")
    if commit is None:
        return None
    status = git(
        folder, "status", "--porcelain", "-z", "--untracked-files=all", "--ignore-submodules=none"
    )
    dirty = status is None or not all(map(_left_by_a_run, filter(None, status.split("\0"))))
    return Source(commit=commit.strip(), dirty=dirty)


def editable_installs() -> dict[str, Source | None]:
    """The repository of each distribution that this interpreter imports as editable."""
    found: dict[str, Source | None] = {}
    firsts: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions():
        # Of two with one name, the first on the path is the one that is imported.
        name = canonicalize_name(distribution.name or "")
        first, folder = firsts.setdefault(name, distribution), _editable_folder(distribution)
        # The egg-info that setuptools leaves in a source tree is the same install, not another.
        home = Path(str(first.locate_file("")))
        if folder and (first is distribution or home.resolve().is_relative_to(folder)):
            found.setdefault(distribution.name, repository_state(folder))
    return dict(sorted(found.items()))


def input_digests(config: Config, prompts: Sequence[Prompt]) -> dict[str, str]:
    """What the config's files hold, by config key. Encoding and line ends do not count."""
    contents: dict[str, object] = {}
    if config.prompts is not None:
        contents["config.prompts"] = prompts
    if config.precision.recipe is not None:
        text = read_text(locate_recipe(config.precision.recipe), MIB)
        contents["config.precision.recipe"] = text.splitlines()
    return {key: json_digest(value) for key, value in contents.items()}


def _editable_folder(distribution: metadata.Distribution) -> Path | None:
    try:
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    except ValueError:
        return None
    if not origin.get("dir_info", {}).get("editable"):
        return None
    return Path(unquote(urlparse(origin["url"]).path)).resolve()


def _left_by_a_run(status_entry: str) -> bool:
    path = PurePosixPath(status_entry[3:])
    return status_entry.startswith("?? ") and (
        path.name in (REPORT_FILE, EVIDENCE_FILE, SIGNATURE_FILE)
        or path.match(f"{LOGS_FOLDER}/*.log")
        or path.match("divergence/*.safetensors")
        or "__pycache__" in path.parts
    )


def git(folder: Path, *arguments: str) -> str | None:
    """A command's output, or None if it fails."""
    # Hooks set these, and they would name one repository whatever the folder.
    local = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    try:
        output = subprocess.check_output(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            env={name: value for name, value in os.environ.items() if name not in local},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=120,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(output)
