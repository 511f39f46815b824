import pytest

from certify.core.errors import UsageError
from certify.core.textfile import MIB, read_text

TEXT = "first line\nsecond café 晴\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_do_not_matter(tmp_path, encoding, newline):
    path = tmp_path / "file"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path, MIB) == TEXT


def test_joined_files_lose_every_mark(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(TEXT.encode("utf-8-sig") * 2)
    assert read_text(path, MIB) == TEXT * 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\r\ncafé\r\n".encode("cp1252"), "line 2: byte 0xE9 is not valid UTF-8"),
        (TEXT.encode("utf-16")[:-1], "line 2: .* not valid UTF-16"),
        ("one\ncafé".encode("utf-8-sig")[:-1], "line 2: byte 0xC3 is not valid UTF-8"),
        ("一个\n".encode("utf-16-le"), "line 1: found a NUL"),  # It starts as big-endian would.
        (b"```csv\nprompt\na\n```\n", "Markdown code fence"),
        (b"one\ntwo\nthree\0", "line 3: found a NUL"),
        pytest.param(b"x" * (MIB + 1), "limit of 1 MiB", id="large"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, data, message):
    path = tmp_path / "file"
    path.write_bytes(data)
    with pytest.raises(UsageError, match=message):
        read_text(path, MIB)


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(UsageError, match="is a folder"):
        read_text(tmp_path, MIB)
    with pytest.raises(UsageError, match="does not exist"):
        read_text(tmp_path / "nowhere", MIB)
