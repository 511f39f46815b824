from pathlib import Path
from typing import Annotated

import typer

from certify.cli.common import FolderArgument, JsonOption, once, print_json
from certify.core.errors import UsageError
from certify.core.wording import printable
from certify.report import SIGNATURE_FILE


def sign(
    folder: FolderArgument,
    key: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="The private key. Without it, CERTIFY_SIGNING_KEY."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Sign a run's folder again, so that the job that ran it need not hold the key."""
    from certify.report.read import require_folder
    from certify.signing.bundle import sign_folder
    from certify.signing.keys import KEY_VARIABLE, fingerprint, given_key

    require_folder(folder)
    private = given_key(once("--key", key))
    if private is None:
        raise UsageError(f"no key to sign with. Pass --key FILE, or set {KEY_VARIABLE}.")
    signed = {
        "verdict": sign_folder(folder, private, received=True).verdict,
        "key_id": fingerprint(private.public_key()),
        "signature": str(folder / SIGNATURE_FILE),
    }
    if as_json:
        print_json(signed)
    else:
        print(printable("Signed the {verdict} report with {key_id}: {signature}".format(**signed)))
