"""`verify --commit` vouches for the code that ran, and not only for the working directory."""

import json
import sys

import pytest

from certify.report.schema import Import, Provenance, Source
from tests.certify.samples import COMMIT, certify, commit_all, sample_config, write_run
from tests.inline import run_inline

KERNEL = "from harnesses import kernels\ndef linear(*a):\n    return kernels.linear(*a)\n"


def imported(name="mine", in_commit="same", compared_with=COMMIT, **fields):
    return Import(
        name=name, path=f"/site/{name}", compared_with=compared_with, in_commit=in_commit, **fields
    )


def ran(folder, *imports):
    provenance = Provenance(source=Source(commit=COMMIT, dirty=False), imports=list(imports))
    config = sample_config(training={"kernels": {"linear": "mine.fast:linear"}})
    return write_run(folder, provenance=provenance, config=config)


def test_an_installed_copy_of_an_earlier_commit_is_refused_by_name(tmp_path, capsys, monkeypatch):
    site, repository = tmp_path / "site", tmp_path / "repository"
    for folder, source in (site, KERNEL), (repository, KERNEL.replace("return", "return 2 *")):
        folder.mkdir()
        (folder / "stale_kernel.py").write_text(source)
    commit = commit_all(repository)
    monkeypatch.chdir(repository)
    monkeypatch.syspath_prepend(site)
    kernel = "generation.kernels.linear=stale_kernel:linear"
    report = run_inline(tmp_path / "run", kernel, "model.layers=1", "accuracy=false")
    del sys.modules["stale_kernel"]

    imports = {it.name: it for it in report.provenance.imports}
    assert imports["certify"].imported_by == ["controller", "generation", "training"]
    assert {imports[it].in_commit for it in ("certify", "harnesses", "transformers")} == {"absent"}
    code, out, _ = certify(capsys, "verify", tmp_path / "run", "--commit", commit)
    assert code == 1 and "another version of stale_kernel" in out and "site/stale_kernel.py" in out

    # What a pass is of, and what it is not.
    code, out, _ = certify(capsys, "verify", tmp_path / "run")
    assert code == 0
    assert {
        "model: tiny-dense",
        f"suite: quick (version {report.scope.suite_version})",
        f"device: {report.scope.device}",
        "substituted: only the first 1 layers",
        "not covered: accuracy: switched off in the config",
        "code from it: stale_kernel (another version ran)",
    } <= set(map(str.strip, out.splitlines()))
    assert certify(capsys, "keygen", tmp_path / "key")[0] == 0
    assert certify(capsys, "sign", tmp_path / "run", "--key", tmp_path / "key")[0] == 0


@pytest.mark.parametrize(
    ("imports", "code", "said"),
    [
        ([imported(), imported("vllm", "absent")], 0, []),
        ([imported("vllm", "absent")], 0, ["none of the code that ran came from the commit"]),
        ([imported("vllm"), imported(in_commit="absent")], 0, ["does not hold mine"]),
        ([imported(not_compared=["mine._C"])], 0, ["no source to compare with mine._C"]),
        ([imported(), imported("vllm", "absent", None)], 0, ["vllm at /site/vllm was not"]),
        ([imported(compared_with="f" * 40)], 1, ["at commit ffff", "was not compared"]),
        ([imported("vllm", "differs", differing=["vllm.a"])], 1, ["another version of vllm.a"]),
    ],
)
def test_a_commit_accounts_for_what_it_holds(tmp_path, capsys, imports, code, said):
    folder = ran(tmp_path / "run", *imports)
    found, out, _ = certify(capsys, "verify", folder, "--commit", COMMIT, "--json")
    result = json.loads(out)
    lines = result["problems"] + result["caveats"]
    assert found == code
    assert all(words in line for words, line in zip(said, lines, strict=True))
    assert certify(capsys, "compare", folder, folder, "--base-commit", COMMIT)[0] == code


def test_a_report_without_imports_passes_and_says_so(tmp_path, capsys):
    code, out, _ = certify(capsys, "verify", write_run(tmp_path / "run"), "--commit", COMMIT)
    assert code == 0 and "does not record where its code was imported from" in out
