"""The recorder for your own program."""

from bench.timeline.recorder import batch, flush, mark, received, request, span, start, stop

__all__ = ["batch", "flush", "mark", "received", "request", "span", "start", "stop"]
