"""The small language that statements and steps are written in.

`{{a|b}}` is one of the alternatives, `@name` is one of a rule's alternatives, and `$name` is a value that
is the same throughout a template.
"""

import random
import re
import string
import textwrap
from collections.abc import Mapping, Sequence

_CHOICE = re.compile(r"\{\{((?:(?!\{\{).)*?)\}\}")
_RULE = re.compile(r"@([a-z_]+)")


def listed(text: str) -> list[str]:
    """One template a line. An indented line, or one that follows a line ending in `;`, continues it."""
    templates = re.split(r"(?<!;)\n(?! )", textwrap.dedent(text).strip())
    return [template.replace(";\n", "\n") for template in templates]


def expand(
    template: str, rng: random.Random, rules: Mapping[str, Sequence[str]], values: Mapping[str, object]
) -> str:
    while True:
        expanded = _CHOICE.sub(lambda found: rng.choice(found[1].split("|")), template)
        expanded = _RULE.sub(lambda found: rng.choice(rules[found[1]]), expanded)
        if expanded == template:
            return string.Template(template).substitute(values)
        template = expanded
