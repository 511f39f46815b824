"""What a report is of, and what it leaves out. Every page that shows a pass has these rows."""

from collections.abc import Iterator, Mapping

from pydantic import JsonValue

from certify.core.maps import find
from certify.core.schema import ROLES, Layout
from certify.report.schema import Scope
from certify.views import words
from certify.views.page import Row

Settings = Mapping[str, JsonValue]


def setup_rows(config: Settings, scope: Scope) -> Iterator[Row]:
    if model := setting(config, "model", "name"):
        yield "model", model
        recipe = setting(config, "precision", "recipe")
        yield "precision", setting(config, "precision", "dtype") + (recipe and f", {recipe}")
    for role in ROLES:
        if url := setting(config, role, "url"):
            yield role, words.listing([f"the server at {url}", *_layout(config, role)])
        elif engine := setting(config, role, "engine"):
            stack = f"{setting(config, role, 'stack')} stack"
            yield role, words.listing([engine, stack, *_layout(config, role)])
    if isinstance(lora := config.get("lora"), dict):
        yield "LoRA", words.pairs(lora)
    if config.get("placement") == "colocated":
        yield "placement", "colocated"
    if suite := config.get("suite"):
        yield "suite", f"{suite} (version {scope.suite_version})"
    if isinstance(tolerance := config.get("tolerance"), dict):
        yield "tolerance", words.pairs(tolerance)


def scope_rows(scope: Scope) -> Iterator[Row]:
    yield from (("substituted", substitution) for substitution in scope.substitutions)
    yield from (("unlike a job", difference) for difference in scope.unlike_a_job)
    yield from (("not covered", f"{name}: {why}") for name, why in scope.not_covered.items())


def setting(config: Settings, group: str, key: str) -> str:
    """A report of recorded logprobs has no model or engine in its config."""
    return str(find(config, (group, key)) or "")


def _layout(config: Settings, role: str) -> Iterator[str]:
    for name, default in Layout():
        if (value := find(config, (role, "layout", name), default)) != default:
            yield f"{name}={words.value(value)}"
