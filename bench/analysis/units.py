"""Numbers as people read them. Plain ASCII, so that any locale can print them."""

import math

MISSING = "-"


def number(value: float | None) -> str:
    """At least three significant digits."""
    if value is None:
        return MISSING
    rounded = abs(float(f"{value:.3g}"))  # 9.9999 has as many decimals as 10
    digits = 2 - math.floor(math.log10(rounded)) if value else 0
    return f"{value:,.{min(max(digits, 0), 6)}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if not seconds:
        return "0"
    for scale, unit in ((1, "s"), (1e3, "ms")):
        if abs(seconds) * scale >= 0.9995:
            return f"{number(seconds * scale)} {unit}"
    return f"{number(round(seconds * 1e6, 3))} us"


def percent(share: float | None) -> str:
    if share is None:
        return MISSING
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share:.0%}"
