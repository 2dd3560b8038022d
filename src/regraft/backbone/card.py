"""The model card that is saved with every model."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

USE = """
## Use

```python
import regraft

model = regraft.load(".")  # This folder.
{}
```
"""


def model_card(manifest: Mapping[str, Any], what: str, pipeline: str | None, use: str) -> str:
    training = manifest.get("training") or {}
    bases = training.get("bases") or [manifest[key]["name"] for key in ("base",) if key in manifest]
    on_hub = [name for name in bases if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)]
    front = {"tags": ["regraft"], "pipeline_tag": pipeline, "base_model": on_hub}
    facts = {"Base": ", ".join(bases), **{key.capitalize(): training.get(key) for key in ("task", "data", "step")}}
    lines = ["---", yaml.safe_dump({key: value for key, value in front.items() if value}).strip(), "---", ""]
    lines += [f"# {what} made with regraft", "", *(f"- {key}: {_code(value)}" for key, value in facts.items() if value)]
    if metrics := training.get("metrics"):
        lines += ["", "## On held-out data", ""]
        lines += [f"- {_code(name)}: {value:.4g}" for name, value in metrics.items() if value is not None]
    return "\n".join([*lines, USE.format(use)])


def _code(value: Any) -> str:
    """As a code span, in which nothing is markup."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
