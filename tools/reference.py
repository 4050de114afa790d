"""A MkDocs hook that writes the reference page from the docstrings."""

import inspect
import re
from typing import Any

from tools.public_api import MODULES, members, signature

_EXAMPLE = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.DOTALL | re.MULTILINE)


def _entry(name: str, value: Any) -> str:
    documented = callable(value) or inspect.isdatadescriptor(value)
    text = inspect.cleandoc(value.__doc__ or "") if documented else f"`{value!r}`"
    text = _EXAMPLE.sub(lambda example: f"```pycon\n{example[0]}\n```", text)
    return f"### `{name}{signature(value)}`\n\n{text}"


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "reference.md":
        return markdown
    parts = [markdown]
    for module in MODULES:
        parts += [f"## {module or 'fx'}", *(_entry(*member) for member in members(module))]
    return "\n\n".join(parts)
