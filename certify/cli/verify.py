from pathlib import Path
from typing import Annotated, Any

import typer

from certify.cli.common import FolderArgument, JsonOption, print_json
from certify.errors import UsageError
from certify.report.printable import printable


def verify(
    folder: FolderArgument,
    trust: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Public keys to trust. Without it, this user's own."),
    ] = None,
    commit: Annotated[
        str | None, typer.Option(metavar="SHA", help="The commit that ran, with a clean tree.")
    ] = None,
    config: Annotated[
        str | None, typer.Option("--config", metavar="CONFIG", help="The config that ran.")
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A value in the report, such as device=cuda."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a run's signature, recount its evidence, and exit 0 only if it passed."""
    from certify.report.read import InvalidReport, require_folder
    from certify.signing.authenticate import authenticate
    from certify.signing.requirements import Gate, Requirement
    from certify.signing.trust import trusted_keys

    require_folder(folder)
    asked = None
    if config == "":
        raise UsageError("--config is empty. Name a file, or one of the ready configs.")
    if config is not None:
        from certify.config.load import load_config

        asked = load_config(config)
    gate = Gate(commit, asked, tuple(map(Requirement.parse, require or ())))
    trusted = trusted_keys(trust)

    # Nothing is repeated from a report until it is known to be authentic.
    result: dict[str, Any] = dict.fromkeys(
        ("verified", "problems", "verdict", "kind", "tokens", "source", "bits_digest", "key_id")
    )
    try:
        run = authenticate(folder, trusted)
    except InvalidReport as error:
        result["problems"] = [str(error)]
    else:
        report = run.report.model_dump()
        result |= {name: report[name] for name in result.keys() & report.keys()}
        result["source"] = report["provenance"]["source"]
        result["key_id"] = run.signer.key_id
        result["problems"] = gate.objections(run.report)
    result["verified"] = not result["problems"]
    result["self_signed"] = trust is None and result["key_id"] is not None

    if as_json:
        print_json(result)
    else:
        print(*map(printable, _lines(folder, result)), sep="\n")
    raise typer.Exit(0 if result["verified"] else 1)


def _lines(folder: Path, result: dict[str, Any]) -> list[str]:
    if not result["verified"]:
        return [f"NOT VERIFIED: {folder}", *(f"  {problem}" for problem in result["problems"])]
    trust = "self-signed, with this user's own key" if result["self_signed"] else "trusted"
    return [
        f"VERIFIED: {folder}",
        f"  verdict: {result['verdict']}, over {result['tokens']['compared']:,} tokens",
        f"  signer: {result['key_id']} ({trust})",
    ]
