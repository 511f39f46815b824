"""Small run folders, put together the way a run does it."""

import json
import subprocess
from dataclasses import replace
from functools import reduce
from operator import getitem

import numpy as np
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from certify.cli import execute
from certify.comparison.build import build_report
from certify.core.schema import ROLES, Config
from certify.protocol import Completion
from certify.report import EVIDENCE_FILE, REPORT_FILE
from certify.report.evidence import Evidence, Pair
from certify.report.schema import Accuracy, Control, Provenance, Scope, SideRecord, Source
from certify.signing.bundle import sign_folder
from certify.signing.keys import signing_key

COMMIT = "0123456789abcdef0123456789abcdef01234567"
SCENARIOS = ("batched", "alone")


def sample_config(**settings):
    settings = {"model": {"name": "tiny-dense", "weights": "synthetic"}} | settings
    return Config.model_validate(settings).model_dump(mode="json")


def sample_evidence(ulps=0, requests=3, length=8):
    """With `ulps`, training is that far off at the third new token of the last sequence."""
    pairs = []
    for scenario in range(len(SCENARIOS)):
        for request in range(requests):
            random = np.random.default_rng(request)
            logprobs = -random.uniform(0.1, 8, length).astype(np.float32)
            tokens, digests = random.integers(1000, size=(2, length))
            result = Completion(tokens, logprobs, logprobs, digests)
            pairs.append(Pair(scenario, 0, request, (1, 2, request), result, result))
    last = pairs.pop()
    moved = last.training.logprobs.copy()
    moved.view(np.int32)[2] += ulps
    training = replace(last.training, logprobs=moved, processed=moved)
    return Evidence.from_pairs([*pairs, replace(last, training=training)])


def nudged(evidence, index, *names, by=1):
    """A copy in which the bits of these arrays are `by` higher at `index`."""
    arrays = {name: getattr(evidence, name).copy() for name in names}
    for array in arrays.values():
        array.view(f"<i{array.itemsize}")[index] += by
    return replace(evidence, **arrays)


def sample_report(evidence, **fields):
    side = SideRecord(
        device="cpu",
        device_name="x86_64",
        versions={"torch": "2.11.0"},
        kernel_sources={"linear": "ab" * 32},
        kernel_calls={"linear": 1200, "rms_norm": 340},
        uncovered_reductions=[],
    )
    defaults = {
        "kind": "run",
        "scenarios": [{"name": name} for name in SCENARIOS],
        "scope": Scope(device="cpu", substitutions=["synthetic weights"], weights_digest="cd" * 32),
        "control": Control(compared=24, mismatched=23, rows_mismatched=24),
        "accuracy": [
            Accuracy(logprobs="raw", tokens=512, error=0.01, stock_error=0.02, limit=0.03)
        ],
        "sides": dict.fromkeys(ROLES, side),
        "config": sample_config(),
        "provenance": Provenance(source=Source(commit=COMMIT, dirty=False)),
    }
    return build_report(evidence, **defaults | fields)


def write_run(folder, *, ulps=0, evidence=None, key=None, **fields):
    """A folder signed with `key`, or the user's own. It is CERTIFIED unless told otherwise."""
    evidence = evidence or sample_evidence(ulps)
    folder.mkdir(parents=True)
    (folder / REPORT_FILE).write_text(sample_report(evidence, **fields).model_dump_json(indent=2))
    (folder / EVIDENCE_FILE).write_bytes(evidence.to_bytes())
    sign_folder(folder, key or signing_key(None))
    return folder


def certify(capsys, *arguments):
    """Run a command in this process. Return its exit code, stdout and stderr."""
    code = execute([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


def git(folder, *arguments):
    settings = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", folder, *settings, *arguments], text=True).strip()


def commit_all(folder):
    """Commit everything in a folder, which need not be a repository yet. Return the commit."""
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Change")
    return git(folder, "rev-parse", "HEAD")


def private_text(key, form=PrivateFormat.PKCS8, encryption=None):
    return key.private_bytes(Encoding.PEM, form, encryption or NoEncryption()).decode()


def public_pem(key):
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def public_ssh(key):
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def edit_json(path, dotted, value):
    document = json.loads(path.read_text())
    *parents, last = (int(name) if name.isdigit() else name for name in dotted.split("."))
    reduce(getitem, parents, document)[last] = value
    path.write_text(json.dumps(document))
