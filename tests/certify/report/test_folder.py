import pytest

from certify.core.errors import UsageError
from certify.report.folder import publish, staging_folder


def test_nothing_appears_until_it_is_published(tmp_path):
    with staging_folder(tmp_path / "run") as staging:
        (staging / "report.json").write_text("new")
        assert not (tmp_path / "run").exists()
        assert publish(staging, tmp_path / "run") == tmp_path / "run"
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("kept", ["run", "run/notes.txt"])
def test_an_existing_file_or_folder_is_refused(tmp_path, kept):
    (tmp_path / kept).parent.mkdir(exist_ok=True)
    (tmp_path / kept).write_text("old")
    with pytest.raises(UsageError, match="never overwrites"), staging_folder(tmp_path / "run"):
        pass
    assert (tmp_path / kept).read_text() == "old"


def test_a_name_taken_during_the_run_loses_neither_folder(tmp_path):
    with staging_folder(tmp_path / "run") as first, staging_folder(tmp_path / "run") as second:
        for staging in first, second:
            (staging / "report.json").write_text(staging.name)
            publish(staging, tmp_path / "run")
    assert (tmp_path / "run/report.json").read_text() == first.name
    assert (tmp_path / "run-2/report.json").read_text() == second.name


def test_a_place_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Cannot write"), staging_folder(tmp_path / "file/run"):
        pass
