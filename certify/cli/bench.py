from certify.cli import common
from certify.cli.common import Format, FormatOption, JsonOption
from certify.cli.run import ConfigArguments, split_arguments
from certify.core.errors import UsageError


def bench(
    arguments: ConfigArguments = None, form: FormatOption = Format.TEXT, as_json: JsonOption = False
) -> None:
    """Time a stack against the same engine's stock and native stacks."""
    from certify.commands.bench.alone import bench_config
    from certify.loading import resolve, runnable
    from certify.views.bench import bench_page

    common.require_one_format(form, as_json)
    if form == Format.JUNIT:
        raise UsageError("bench passes and fails nothing. Use `verify --max-tax` for JUnit.")
    resolved = runnable(resolve(*split_arguments(arguments)))
    try:
        result = bench_config(resolved.config, common.console(stderr=True))
    except UsageError as error:
        raise UsageError(f"{error}{resolved.origins(str(error))}") from None
    if as_json:
        common.print_json(result.model_dump() | {"config": resolved.config.model_dump(mode="json")})
    else:
        common.print_formatted(bench_page(result, resolved.config.model), form, "bench")
