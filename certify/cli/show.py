import sys
from dataclasses import replace

from certify.cli import common
from certify.cli.common import FolderArgument, Format, FormatOption, JsonOption
from certify.report import REPORT_FILE


def show(
    folder: FolderArgument, form: FormatOption = Format.TEXT, as_json: JsonOption = False
) -> None:
    """Print a run's report, whatever its verdict, without checking its signature."""
    from certify.report.read import parse_report, read_evidence, read_file, require_folder
    from certify.views.run import run_page

    common.require_one_format(form, as_json)
    require_folder(folder)
    report = parse_report(read_file(folder, REPORT_FILE))
    page = run_page(report, folder)
    if form == Format.HTML:
        from certify.views.figures import run_figures

        page = replace(page, figures=run_figures(report, read_evidence(folder, report)))
    elif form == Format.CSV:
        from certify.views.tables import token_table

        page = replace(page, table=token_table(report, read_evidence(folder, report)))
    if as_json:
        common.print_json(report.model_dump())
    else:
        common.print_formatted(page, form, "show")
    if as_json or form == Format.CSV:
        print(page.note, file=sys.stderr)
