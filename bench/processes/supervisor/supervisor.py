"""The one process that watches every fork server, and turns many failures into one message."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from bench.errors import BadInput, BenchError, Interrupted
from bench.host import network, process
from bench.host.machine import usable_cores
from bench.host.streams import say_on_stderr
from bench.host.waiting import readable
from bench.plan.settings import Options
from bench.processes import torchrun
from bench.processes.channel import SILENCE_S
from bench.processes.failure import Failures, to_error
from bench.processes.messages import (
    AllJoined,
    AnySpec,
    Blame,
    Digest,
    Digested,
    Done,
    EndGroup,
    Exit,
    Failure,
    FilesRead,
    FollowerSpec,
    GroupEnded,
    Hello,
    Host,
    Inspect,
    Inspected,
    Message,
    Notice,
    Signalled,
    Start,
)
from bench.processes.supervisor import connections
from bench.processes.supervisor.connections import Connection

T = TypeVar("T")
Expected = TypeVar("Expected", bound=Message)
_TURN_S = 0.1
_SHORTEST_JOINING_S = 30  # whatever --timeout_s says, which is meant for the user's code
_FORKED_BY_RANK_0 = (
    "this host has more processes than cores, so for RPC over shared memory rank 0 forks all of "
    "them, and torchrun's other ranks idle; what you set for those ranks alone has no effect"
)


class Supervisor:
    """A context manager. It stays outside torch RPC, so signals and failures always reach it."""

    def __init__(self) -> None:
        self.world = torchrun.world()
        self.when = "at start-up"  # completes a failure's message
        self.say: Callable[[str], None] = say_on_stderr
        self._connections: list[Connection] = []
        self._addresses: list[str] = []
        self._fork_server: subprocess.Popen[bytes] | None = None
        self._failures = Failures(under_torchrun=bool(self.world))
        self._exits = contextlib.ExitStack()
        self._warned_of: set[str] = set()
        self.files_read: set[str] = set()  # the user's, by the last group's members
        self.files_written: set[str] = set()

    def __enter__(self) -> "Supervisor":
        self._signals = self._exits.enter_context(process.noting_signals())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._exits:
            if self.world and not self._fork_server:
                # The other ranks are waiting to hear from us, even if only of bad input.
                with contextlib.suppress(BenchError):
                    self._connect(Options())
            self._dismiss(error)

    def inspect(self, options: Options, files: list[str], cwd: str | None = None) -> list[Host]:
        """Start the fork servers. Returns each rank's host, or for a local launch the only one."""
        if not self._fork_server:
            self._connect(options)
        hosts = [answer.host for answer in self._ask_all(Inspect(files, cwd), Inspected)]
        for host in hosts:
            if host.torch_problem:
                raise BadInput(f"host {host.name}: {host.torch_problem}")
        return hosts

    def digests(self, paths: list[str]) -> dict[str, str]:
        """Of those files that any host has. Where hosts differ, their digests are joined."""
        answers = self._ask_all(Digest(paths), Digested) if paths else []
        found: dict[str, set[str]] = {}
        for path, digest in (item for answer in answers for item in answer.digests.items()):
            found.setdefault(path, set()).add(digest)
        return {path: " ".join(sorted(digests)) for path, digests in sorted(found.items())}

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self.say(f"warning: {text}")

    def address_of(self, rank: int) -> str:
        return self._addresses[rank % len(self._addresses)]

    def start(self, spec: AnySpec) -> None:
        connection = self._connections[spec.rank % len(self._connections)]
        connection.members.append(spec.name)
        # torchrun gives each rank a session, and Linux may share the cores between sessions. The
        # shm wire's spinning threads then cannot yield, which makes a crowded host 4 times slower.
        # So there, all members are forked from rank 0's session.
        if (
            isinstance(spec, FollowerSpec)
            and spec.transport == "rpc_shm"
            and len(spec.members) > usable_cores()
        ):
            if connection is not self._connections[0]:
                self.warn_once("forking", _FORKED_BY_RANK_0)
            connection = self._connections[0]
        connection.channel.send(Start(spec))

    def expect(self, kind: type[Expected]) -> Expected:
        """The members' watchdogs and the fork servers' beats bound this wait."""
        while True:
            for _, message in self._listen(_TURN_S):
                if isinstance(message, kind):
                    return message

    def expect_measurement(self, timeout_s: float) -> None:
        """A large group may take any time to meet, for as long as its members make connections.

        Once it has met, its members' watchdogs bound this wait.
        """
        limit_s, heard_s = max(timeout_s, _SHORTEST_JOINING_S), time.monotonic()
        has_met = False
        while has_met or time.monotonic() - heard_s < limit_s:
            for _, message in self._listen(_TURN_S):
                if isinstance(message, Done):
                    return
                has_met, heard_s = has_met or isinstance(message, AllJoined), time.monotonic()
        text = f"the group hung for {limit_s:g} s while its members were joining it"
        raise to_error(
            Failure(Blame.HANG, text, "If it is only slow, raise --timeout_s."), self.when
        )

    def end_group(self, went_well: bool = True) -> None:
        self._ask_all(EndGroup(went_well), GroupEnded, ignore_members=True)
        for connection in self._connections:
            connection.members.clear()

    def abort_group(self) -> None:
        """End a group whose failure the caller has dealt with, so that another can start."""
        self._failures.clear()
        self.end_group(went_well=False)

    def while_watching(self, work: Callable[[], T]) -> T:
        """Do long work in a thread, while heartbeats go on and signals and failures are heard."""
        outcome: Future[T] = Future()

        def do() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=do, daemon=True)
        thread.start()
        while not outcome.done():
            self._listen(0)
            thread.join(_TURN_S)
        return outcome.result()

    def _connect(self, options: Options) -> None:
        address = network.LOOPBACK if self.world else network.local_address(options.master_addr)
        if self.world:
            process.raise_file_limit()
        self._fork_server, own = connections.start_fork_server(needs_beats=bool(self.world))
        self._connections, size = [own], self.world.size if self.world else 1
        limit_s = options.timeout_s + SILENCE_S
        ranks = connections.RankListener(self.world, limit_s) if self.world else None
        with contextlib.closing(ranks) if ranks else contextlib.nullcontext():
            deadline_s = time.monotonic() + limit_s
            while sum(bool(each.host) for each in self._connections) < size:
                self._connections += ranks.accept() if ranks else []
                self._listen(_TURN_S / 10 if ranks else _TURN_S)
                if time.monotonic() > deadline_s:
                    present = {each.rank for each in self._connections if each.host}
                    late = ", ".join(str(rank) for rank in range(size) if rank not in present)
                    text = f"rank {late} did not answer within {limit_s:g} s"
                    remedy = "if torch is only slow to import there, raise --timeout_s"
                    raise to_error(Failure(Blame.HANG, text, remedy), self.when)
        self._connections.sort(key=lambda each: each.rank)
        self._addresses = connections.addresses(self._connections) if self.world else [address]

    def _ask_all(
        self, question: Message, kind: type[Expected], ignore_members: bool = False
    ) -> list[Expected]:
        for connection in self._connections:
            connection.channel.send(question)
        answers: dict[int, Expected] = {}
        while len(answers) < len(self._connections):
            for rank, message in self._listen(_TURN_S, ignore_members):
                if isinstance(message, kind):
                    answers[rank] = message
        return [answers[rank] for rank in sorted(answers)]

    def _listen(self, timeout_s: float, ignore_members: bool = False) -> list[tuple[int, Message]]:
        """Returns what has arrived, with the senders' ranks, or nothing once anything has failed.

        `ignore_members` is for a group that is being ended, whose members see their peers die.
        """
        live = [each for each in self._connections if not each.is_lost]
        ready = readable([each.channel for each in live], timeout_s)
        heard = []
        for connection in live:
            channel = connection.channel
            for message in channel.read() if channel in ready else []:
                if isinstance(message, Hello):
                    connection.host = message.host
                elif isinstance(message, Notice) and message.topic:
                    self.warn_once(message.topic, message.text)
                elif isinstance(message, Notice):
                    self.say(message.text)
                elif isinstance(message, FilesRead):
                    self.files_read.update(message.paths)
                    self.files_written.update(message.written)
                elif isinstance(message, Signalled):
                    self._lose(connection, Blame.SIGNALLED, f"got {message.name}")
                elif not isinstance(message, Failure):
                    heard.append((connection.rank, message))
                elif not ignore_members:
                    self._failures.add(message)
            if not channel.is_open:
                self._lose(connection, Blame.CAUSE, "died")
            elif connection.host and channel.silent_s() > SILENCE_S:
                self._lose(connection, Blame.CAUSE, f"was stopped or cut off for {SILENCE_S} s")
            elif connection.host:
                channel.beat()
        if self._signals:
            text = f"interrupted by {self._signals.pop()}"
            self._failures.add(Failure(Blame.INTERRUPT, text, "", Interrupted.exit_code))
        if failure := self._failures.to_report():
            raise to_error(failure, self.when)
        return [] if self._failures else heard

    def _lose(self, connection: Connection, blame: Blame, what: str) -> None:
        if connection.is_lost:
            return
        connection.is_lost = True
        who = "the process that starts the others"
        if self.world:
            names = f" ({', '.join(connection.members)})" if connection.members else ""
            who = f"rank {connection.rank}{names} on host {connection.host}"
        self._failures.add(Failure(blame, f"{who} {what}"))

    def _dismiss(self, error: BaseException | None) -> None:
        code = getattr(error, "exit_code", 1) if error else 0
        for connection in self._connections:
            connection.channel.send(Exit(code, str(error).partition("\n")[0]))
        if self._fork_server:
            own = self._connections[0]
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._fork_server.wait(SILENCE_S if own.host and not own.is_lost else 0)
            self._fork_server.kill()
            self._fork_server.wait()
        for connection in self._connections:
            # Closing with a beat unread would reset the connection, and could lose the `Exit`.
            if not connection.is_lost and readable([connection.channel], 0):
                connection.channel.read()
            connection.channel.sock.close()
