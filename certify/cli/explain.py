from typing import Annotated

import typer

from certify.cli.common import FolderArgument, JsonOption, console, print_json, print_text
from certify.core.errors import Inconclusive, UsageError
from certify.report import REPORT_FILE

ReproduceOption = Annotated[
    bool,
    typer.Option(
        "--reproduce",
        help="Show the fault again with today's code, and exit 1 if it is still there. "
        "This runs whatever code the folder's config names.",
    ),
]


def explain(
    folder: FolderArgument, reproduce: ReproduceOption = False, as_json: JsonOption = False
) -> None:
    """Say where and when the two sides part."""
    from certify.commands.run.signed import run_config
    from certify.localising.reproduce import named_code, recall, recorded_config
    from certify.report.read import parse_report, read_file, require_folder
    from certify.report.schema import EXIT_CODES
    from certify.running.display import Display
    from certify.views.divergence import explain_page

    require_folder(folder)
    report, progress = parse_report(read_file(folder, REPORT_FILE)), console(stderr=True)
    recalled = None
    if reproduce or (report.divergence is None and report.tokens.differ):
        config = recorded_config(report, folder)
        if not reproduce and (code := named_code(config)):
            raise UsageError(
                f"{folder} was not localised, and running it again would follow its {code[0]}. "
                "If you trust the folder, pass --reproduce."
            )
        if report.divergence:
            recalled = recall(config, report.divergence, folder, Display(progress))
        if recalled is None:
            report, folder = run_config(config, None, None, progress)
            if report.verdict == "INCONCLUSIVE":
                raise Inconclusive(f"the new run in {folder} ended: {'; '.join(report.reasons)}")
    print_text(explain_page(report, folder, recalled), stderr=as_json)
    if as_json:
        document = report.model_dump(mode="json", include={"verdict", "divergence"})
        print_json(document | {"folder": str(folder), "recalled": recalled})
    raise typer.Exit(EXIT_CODES[report.verdict] if reproduce else 0)
