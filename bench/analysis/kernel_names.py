"""Kernels' names, which may run to a thousand characters, in a form that fits a table."""

import re
from collections import Counter

WIDTH = 44
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|\b(?:at|c10|std|native|detail|cuda)::")
_WORD = re.compile(r"\w+")


def short_name(name: str) -> str:
    return _cut(_strip_noise(name), WIDTH)


def short_names(names: list[str]) -> list[str]:
    """Different names stay different. Those that begin alike show a word that only they have."""
    stripped = [_strip_noise(name) for name in names]
    heads = [name[: WIDTH // 2] for name in stripped]
    shown = []
    for index, name in enumerate(stripped):
        similar = [
            other for n, other in enumerate(stripped) if n != index and heads[n] == heads[index]
        ]
        shown.append(
            _distinguish(name, similar) if similar and len(name) > WIDTH else _cut(name, WIDTH)
        )
    uses = Counter(shown)
    return [
        f"{_cut(name, WIDTH - 4)} #{row + 1}" if uses[name] > 1 else name
        for row, name in enumerate(shown)
    ]


def _strip_noise(name: str) -> str:
    return " ".join(_NOISE.sub("", name).split())


def _distinguish(name: str, similar: list[str]) -> str:
    others = [set(_WORD.findall(other)) for other in similar]
    # The word that the fewest of them have. On a tie, a real word before a number, then the first.
    word = min(
        _WORD.finditer(name),
        key=lambda word: (sum(word[0] in own for own in others), word[0].isdigit()),
        default=None,
    )
    if word is None or word.end() <= WIDTH - 3:
        return _cut(name, WIDTH)
    end = word[0][-(WIDTH - 18) :]
    return f"{name[: WIDTH - 3 - len(end)]}...{end}"


def _cut(name: str, width: int) -> str:
    return name if len(name) <= width else f"{name[: width - 3]}..."
