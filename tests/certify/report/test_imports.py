"""Installed copies of code, held against a commit's."""

import shutil
import sys

import pytest

from certify.report.checkout import Checkout
from certify.report.imports import loaded_modules, merge_imports, trace_imports
from tests.certify.samples import commit_all, git

PACKAGE = {"mine/__init__.py": "", "mine/fast.py": "A = 1\n", "mine/tiles.py": "B = 1\n"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def modules(site):
    names = {file: file.relative_to(site).parts for file in site.rglob("*") if file.is_file()}
    return {
        ".".join(parts).rsplit(".", 1)[0].removesuffix(".__init__"): file
        for file, parts in names.items()
        if file.suffix in (".py", ".so") and ".git" not in parts
    }


def under(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


@pytest.fixture
def trace(tmp_path):
    def trace(installed, committed, named=(), site="site"):
        commit_all(write(tmp_path / "repository", committed | {".gitignore": ".venv"}))
        ran = modules(write(tmp_path / site, installed))
        return trace_imports(ran, Checkout.around(tmp_path / "repository"), (), named)

    return trace


@pytest.mark.parametrize("root", [".", "src", "3rdparty/engine/python"])
@pytest.mark.parametrize("site", ["site", "repository/.venv/lib"])
def test_a_changed_module_is_named_wherever_either_copy_lies(trace, root, site):
    found = trace(PACKAGE, under(root, PACKAGE | {"mine/tiles.py": "B = 2\n"}), site=site)["mine"]
    assert (found.in_commit, found.differing) == ("differs", ["mine.tiles"])
    assert found.path.endswith(site.removeprefix("repository/") + "/mine")


@pytest.mark.parametrize(
    ("installed", "committed", "differing"),
    [
        ({"mine.py": "1", "helper.py": "1"}, {"k/mine.py": "1", "k/helper.py": "2"}, ["helper"]),
        ({"mine.py": "1"}, {"mine/__init__.py": "2"}, ["mine"]),
        ({"mine.py": "1"}, {"mine.py": "2", "backup/mine.py": "1"}, ["mine"]),
        ({"mine.py": "1"}, {"mine.py": "1", "backup/mine.py": "2"}, []),
        ({"mine.py": "1"}, {"a/mine.py": "1", "b/mine.py": "2"}, ["mine"]),
        ({"mine.py": "1\r\n"}, {"mine.py": "1\n"}, []),
        ({"space/core/__init__.py": "1"}, {"space/core/__init__.py": "2"}, ["space.core"]),
        (PACKAGE | {"mine/c/a.cu": "1"}, PACKAGE | {"mine/c/a.cu": "2"}, ["mine/c/a.cu"]),
        (PACKAGE, {"mine/__init__.py": "", "mine/tiles.py": "B = 1\n"}, ["mine.fast"]),
        (PACKAGE, PACKAGE | {"mine/never_imported.py": "2"}, []),
        (PACKAGE | {"mine/_version.py": "1"}, PACKAGE | {"mine/_version.py": "2"}, []),
    ],
)
def test_what_counts_as_another_version(trace, installed, committed, differing):
    found = trace(installed, committed, named={"mine", "mine.fast"}).values()
    assert {it.in_commit for it in found} <= {"same", "differs"} and found
    assert [name for it in found for name in it.differing] == differing


@pytest.mark.parametrize(
    ("installed", "committed"),
    [
        (PACKAGE, {"tests/mine/__init__.py": "other"}),
        (PACKAGE, {"ours/__init__.py": "", **under("ours", PACKAGE)}),
        ({"decorator.py": "1"}, {"tools/decorator.py": "2"}),
    ],
)
def test_a_chance_likeness_of_names_is_no_copy(trace, installed, committed):
    assert trace(installed, committed) == {}


def test_code_that_the_commit_lacks_is_still_recorded(trace):
    found = trace(PACKAGE | {"mine/_C.so": "", "far.py": ""}, PACKAGE, named={"far"})
    assert (found["mine"].in_commit, found["mine"].not_compared) == ("same", ["mine._C"])
    assert found["far"].in_commit == "absent"


def test_a_submodule_is_part_of_the_commit(tmp_path):
    commit_all(write(tmp_path / "engine", PACKAGE))
    repository = write(tmp_path / "repository", {"README": ""})
    commit_all(repository)
    git(repository, "-c", "protocol.file.allow=always", "submodule", "add", "-q", "../engine")
    commit_all(repository)
    site = write(tmp_path / "site", PACKAGE | {"mine/fast.py": "old"})
    found = trace_imports(modules(site), Checkout.around(repository), (), ())
    assert found["mine"].differing == ["mine.fast"]


def test_the_checkouts_own_files_are_the_commits_until_they_are_edited(tmp_path):
    repository = write(tmp_path / "repository", PACKAGE)
    commit = commit_all(repository)

    def trace():
        return trace_imports(modules(repository), Checkout.around(repository / "mine"), (), ())

    found = trace()["mine"]
    assert (found.path, found.in_commit, found.compared_with) == ("./mine", "same", commit)
    write(repository, {"mine/fast.py": "edited"})
    assert trace()["mine"].differing == ["mine.fast"]


def test_the_users_folder_goes_unnamed_and_ranks_merge(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(write(tmp_path / "a", PACKAGE), tmp_path / "b")
    a, b = (trace_imports(modules(tmp_path / it), None, ["mine"], ())["mine"] for it in "ab")
    merged = merge_imports([("training", a), ("training", b), ("generation", a)])
    assert [(it.path, it.imported_by) for it in merged] == [
        ("~/a/mine", ["generation", "training"]),
        ("~/b/mine", ["training"]),
    ]


def test_listing_the_modules_wakes_no_lazy_one(monkeypatch):
    class Lazy:
        def __getattr__(self, name):
            raise AssertionError(name)

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy", Lazy())
        found = loaded_modules()
    assert found["certify.report.imports"].name == "imports.py" and "json" not in found
