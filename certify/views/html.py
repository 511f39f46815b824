"""A page as one HTML file, with no script and nothing to fetch."""

from importlib import resources

from jinja2 import Environment, StrictUndefined

from certify.core.wording import printable
from certify.views.page import Grid, Page


def html(page: Page) -> str:
    """The result is ASCII, so it survives any locale and any redirection."""
    # Only the template's own macros return markup. Every other value is text.
    environment = Environment(
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.tests["grid"] = lambda figure: isinstance(figure, Grid)
    template = resources.files("certify.views").joinpath("page.html").read_text("utf-8")
    text = environment.from_string(template).render(page=page)
    return text.encode("ascii", "xmlcharrefreplace").decode()
