import typer

from certify.cli.common import JsonOption, console, print_json, print_text
from certify.cli.run import ConfigArguments, split_arguments


def kernels(arguments: ConfigArguments = None, as_json: JsonOption = False) -> None:
    """Check each operator at the model's shapes: invariance, error and speed."""
    from certify.commands.kernels import check_kernels
    from certify.loading import load_config
    from certify.running.display import Display
    from certify.views.kernels import kernels_page

    gate = check_kernels(load_config(*split_arguments(arguments)), Display(console(stderr=True)))
    print_text(kernels_page(gate), stderr=as_json)
    if as_json:
        print_json(gate.model_dump(mode="json"))
    raise typer.Exit(0 if gate.passed else 1)
