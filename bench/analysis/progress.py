"""How a long analysis tells its caller where it is."""

from collections.abc import Callable

OnProgress = Callable[[str, float], None]  # takes a stage, and the share of it that is done


def unobserved(stage: str, share: float) -> None:
    pass
