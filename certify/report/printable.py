"""Text from a report, a prompt or an engine stays text on a terminal."""


def printable(text: str) -> str:
    """Spell out control characters, line breaks and direction overrides as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
