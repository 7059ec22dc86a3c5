"""A span as a decorator: it times the function's work, whenever that is done."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any

NewSpan = Callable[[], AbstractContextManager[None]]


def decorate(function: Any, new_span: NewSpan) -> Any:
    """The result is of the function's own kind, since frameworks ask which that is."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(function.__func__, new_span))
    if not callable(function):
        return function
    wrap = _plain
    for is_of_kind, own_wrap in _KINDS:
        if is_of_kind(function) or is_of_kind(type(function).__call__):
            wrap = own_wrap
    return functools.update_wrapper(wrap(function, new_span), function)


def _plain(function: Any, new_span: NewSpan) -> Any:
    def timed(*args: Any, **kwargs: Any) -> Any:
        with new_span():
            return function(*args, **kwargs)

    return timed


def _coroutine(function: Any, new_span: NewSpan) -> Any:
    async def timed(*args: Any, **kwargs: Any) -> Any:
        with new_span():
            return await function(*args, **kwargs)

    return timed


def _generator(function: Any, new_span: NewSpan) -> Any:
    """Each step is a span. The time between two steps is the consumer's."""

    def timed(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume, value = generator.send, None
        while True:
            try:
                with new_span():
                    # In a list, so that no variable here keeps the item alive past its use.
                    item = [resume(value)]
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = generator.send, (yield item.pop())
            except BaseException as error:  # GeneratorExit too
                resume, value = generator.throw, error

    return timed


def _async_generator(function: Any, new_span: NewSpan) -> Any:
    async def timed(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        resume, value = generator.asend, None
        while True:
            try:
                with new_span():
                    item = [await resume(value)]
            except StopAsyncIteration:
                return
            try:
                resume, value = generator.asend, (yield item.pop())
            except BaseException as error:
                resume, value = generator.athrow, error

    return timed


_KINDS: list[tuple[Callable[[Any], bool], Any]] = [
    (inspect.iscoroutinefunction, _coroutine),
    (inspect.isgeneratorfunction, _generator),
    (inspect.isasyncgenfunction, _async_generator),
]
