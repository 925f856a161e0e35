"""Formats numbers and names for the terminal and the HTML report."""


def format_percent(fraction: float | None) -> str:
    """Formats `fraction` with two decimals. Only exactly 0 and 1 are shown as 0% and 100%."""
    if fraction is None:
        return "-"
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    if fraction < 0.0001:
        return "<0.01%"
    if fraction > 0.9999:
        return ">99.99%"
    return f"{fraction:.2%}"


def truncate_name(name: str, width: int = 36) -> str:
    """Truncates a layer name to `width` characters."""
    if len(name) <= width:
        return name
    # Converters join the names of fused layers with semicolons, and the first name identifies the layer.
    first_name, separator, _ = name.partition(";")
    if separator:
        first_name += "…"
    if len(first_name) <= width:
        return first_name
    return "…" + first_name[1 - width :]
