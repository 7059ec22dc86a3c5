"""Control calls on a plain socket. A method's annotations say what its call may carry."""

import functools
import itertools
import typing
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from bench.errors import BenchError, PeerLost
from bench.host.waiting import readable
from bench.processes.channel import Channel, convert
from bench.processes.failure import from_exception, to_error
from bench.processes.messages import Answer, Blame, Call, Failure, Message
from bench.roles.callee import Callee
from bench.wire.handshake import Acceptor, Address, Listener, join

Method = Callable[..., Any]


class Caller:
    """Calls the methods of one other process. Its answers arrive during `receive`."""

    def __init__(self, name: str, channel: Channel) -> None:
        self.name, self.channel = name, channel
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Method, Future[Any]]] = {}

    def call(self, method: Method, *args: Any) -> Future[Any]:
        number, future = next(self._numbers), Future[Any]()
        self._open[number] = method, future
        if not (self.channel.send(Call(number, method.__name__, args)) and self.channel.is_open):
            self._fail(number)
        return future

    def receive(self) -> None:
        """Call this when the channel is readable."""
        for answer in self.channel.read():
            if isinstance(answer, Answer):
                method, future = self._open.pop(answer.number)
                if answer.failure:
                    future.set_exception(to_error(answer.failure, ""))
                else:
                    future.set_result(convert(answer.value, _types_of(method)[1]))
        if not self.channel.is_open:
            for number in list(self._open):
                self._fail(number)

    def _fail(self, number: int) -> None:
        if found := self._open.pop(number, None):
            text = f"{self.name} did not answer `{found[0].__name__}`: it closed its connection"
            found[1].set_exception(PeerLost(text))


def answer_calls(channel: Channel, callee: Callee) -> None:
    """For a thread of its own. Returns when the caller hangs up."""

    def send_answer(number: int, done: Future[Any]) -> None:
        error = done.exception()
        if isinstance(error, BenchError):
            channel.send(
                Answer(number, None, Failure(Blame.CAUSE, str(error), "", error.exit_code))
            )
        elif error:
            channel.send(Answer(number, None, from_exception("the model", error)))
        else:
            channel.send(Answer(number, done.result()))

    def submit(calls: list[Message]) -> None:
        """A function of its own, so that no file of a call stays open until the next."""
        for call in calls:
            if isinstance(call, Call):
                args = convert(call.args, _types_of(getattr(type(callee), call.method))[0])
                answer = callee.submit(call.method, args)
                answer.add_done_callback(functools.partial(send_answer, call.number))

    while channel.is_open:
        submit(channel.read())


@functools.cache
def _types_of(method: Method) -> tuple[Any, Any]:
    """Of its arguments, as a tuple, and of its answer."""
    hints = typing.get_type_hints(method)
    answer = hints.pop("return")
    if typing.get_origin(answer) is Future:
        (answer,) = typing.get_args(answer)
    return tuple[*hints.values()], answer  # type: ignore[misc]


class SocketControl:
    """The coordinator's side. It is made once each of `names` has joined with the token."""

    def __init__(self, listener: Listener, names: list[str]) -> None:
        acceptor = Acceptor(listener, len(names))
        while len(acceptor.accepted) < len(names):
            acceptor.accept_next(None)
        acceptor.close()
        self._callers = {
            names[index]: Caller(names[index], Channel(sock, None))
            for index, sock in acceptor.accepted.items()
        }

    def call(self, name: str, method: Method, *args: Any) -> Future[Any]:
        return self._callers[name].call(method, *args)

    def receive_answers(self) -> None:
        """For a thread of its own."""
        receive_answers(self._callers.values())


def receive_answers(callers: Iterable[Caller]) -> None:
    """Returns when all their peers have hung up."""
    by_channel = {caller.channel: caller for caller in callers}
    while channels := [channel for channel in by_channel if channel.is_open]:
        for channel in readable(channels, -1):
            by_channel[channel].receive()


def join_coordinator(address: Address, index: int) -> Channel:
    try:
        return Channel(join(address, index, None).sock, None)
    except PeerLost as error:
        raise PeerLost(f"cannot join the group: {error.__cause__ or error}") from None
