"""Reading paths: `data.pattern`, which says what their parts mean, and the patterns of `data.leave_out`."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

_TOKEN = re.compile(r"\{(\w+)\}|(\*\*/?|[*?]|\[[^]]+\])|(.)", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@lru_cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Turns a glob with {fields} into a regular expression. One with no slash matches a name in any folder."""
    parts, seen = [] if "/" in pattern else [_WILDCARDS["**/"]], set()
    for name, wildcard, letter in _TOKEN.findall(pattern.removeprefix("./")):
        if name:
            parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+?)")
            seen.add(name)
        else:
            letters = re.escape(wildcard[1:-1]).replace(r"\-", "-")
            parts.append(_WILDCARDS.get(wildcard, f"[{re.sub('^!', '^', letters)}]") if wildcard else re.escape(letter))
    return re.compile("".join(parts), re.DOTALL)


def leaves_out(entries: Sequence[str]) -> Callable[[str], bool]:
    """Returns a test of whether a path has a file or folder that one of these globs matches."""
    globs = (re.sub("[{}]", "?", entry).strip("/") for entry in entries)
    either = re.compile("|".join(f"{compile_pattern(f'**/{glob}').pattern}(?:/.*)?" for glob in globs) or "(?!)")
    return lambda path: bool(either.fullmatch(path))
