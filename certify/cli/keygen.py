from pathlib import Path
from typing import Annotated

import typer

from certify.cli.common import JsonOption, print_json
from certify.core.wording import printable


def keygen(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="Where the private key goes.")],
    as_json: JsonOption = False,
) -> None:
    """Make an Ed25519 key: PATH is private, and PATH.pub goes into a trust file."""
    from certify.signing.keys import create_key, fingerprint, public_path

    made = {
        "key_id": fingerprint(create_key(path).public_key()),
        "private_key": str(path),
        "public_key": str(public_path(path)),
    }
    if as_json:
        print_json(made)
    else:
        print(printable("Wrote {private_key} and {public_key} ({key_id})".format(**made)))
