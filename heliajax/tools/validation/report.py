"""Renders a validation as one HTML page that has no script and loads no other file."""

from importlib import metadata, resources

import jinja2

from heliajax.tools.formatting import format_percent, truncate_name


def render_report(result: object, title: str) -> str:
    """Returns the page for `result`, a `Validation`. Only the template reads its attributes."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["percent"] = format_percent
    environment.filters["truncate_name"] = truncate_name
    environment.filters["thousands"] = "{:,}".format
    template_source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    template = environment.from_string(template_source)
    return template.render(result=result, title=title, version=metadata.version("heliajax"))
