"""Turns a docstring in Google's style into Markdown."""

import re
import textwrap

_HEADINGS = re.compile(r"^(Args|Attributes|Returns|Raises|References|Example):\n", re.M)


def as_markdown(docstring: str) -> str:
    """Returns the text, and then each section as a list, a link or a block of code."""
    text, *sections = _HEADINGS.split(docstring)
    parts = [text.strip()]
    for heading, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if heading == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif heading == "References":
            citation, _, address = " ".join(body.split()).rpartition(", ")
            parts.append(f"[{citation}]({address})")
        elif heading == "Returns":
            parts.append(f"Returns: {body}")
        else:
            start = "Raises" if heading == "Raises" else "-"
            items = re.sub(r"\n +", " ", body)
            parts.append(re.sub(r"^(\*{0,2}\w+):", rf"{start} `\1`:", items, flags=re.M))
    return "\n\n".join(parts) + "\n"
