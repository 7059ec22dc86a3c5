"""The one process that watches every keeper, and turns many failures into one message."""

import contextlib
import select
import subprocess
import time
from dataclasses import asdict

from bench.errors import BadInput, BenchError, Interrupted
from bench.host import process
from bench.host.machine import usable_cores
from bench.plan.settings import Options
from bench.processes import network, torchrun
from bench.processes.channel import SILENCE_S, Message
from bench.processes.failure import Blame, Failure
from bench.processes.messages import Seat
from bench.processes.supervisor import connections
from bench.processes.supervisor.connections import Link
from bench.processes.supervisor.preflight import Host

_TURN_S = 0.1
_GRACE_S = 1.5  # for a cause to surface after its consequence


class Supervisor:
    """A context manager. It stays outside torch RPC, so signals and failures always reach it."""

    def __init__(self) -> None:
        self.world = torchrun.world()
        self.when = "at start-up"  # completes a failure's message
        self._links: list[Link] = []
        self._addresses: list[str] = []
        self._keeper: subprocess.Popen[bytes] | None = None
        self._failures: list[Failure] = []
        self._failed_s: float | None = None
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> "Supervisor":
        self._signals = self._exits.enter_context(process.noting_signals())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._exits:
            if self.world and not self._keeper:
                # The other ranks are waiting to hear from us, even if only of bad input.
                with contextlib.suppress(BenchError):
                    self._connect(Options())
            self._dismiss(error)

    def survey(self, options: Options, files: list[str], cwd: str | None = None) -> list[Host]:
        """Start the keepers. Returns each rank's host, or for a local launch the only one."""
        if not self._keeper:
            self._connect(options)
        for link in self._links:
            link.channel.send("survey", files=files, cwd=cwd)
        hosts = [Host(**answer["host"]) for answer in self._from_all("surveyed")]
        for host in hosts:
            if host.problem:
                raise BadInput(f"host {host.name}: {host.problem}")
        return hosts

    def address_of(self, rank: int) -> str:
        return self._addresses[rank % len(self._addresses)]

    def start(self, seat: Seat) -> None:
        link = self._links[seat.rank % len(self._links)]
        link.members.append(seat.name)
        # torchrun gives each rank a session, and Linux may share the cores between sessions. The
        # shm wire's spinning threads then cannot yield, which makes a crowded host 4 times slower.
        if seat.shm_wire and len(seat.members) > usable_cores():
            link = self._links[0]
        link.channel.send("start", seat=asdict(seat))

    def expect(self, kind: str) -> Message:
        """The members' watchdogs and the keepers' beats bound this wait."""
        while True:
            for _, message in self._listen(_TURN_S):
                if message["kind"] == kind:
                    return message

    def end_group(self) -> None:
        for link in self._links:
            link.channel.send("end")
        self._from_all("ended", ignore_members=True)
        for link in self._links:
            link.members.clear()

    def forgive(self) -> None:
        """End a group whose failure the caller has dealt with, so that another can start."""
        self._failures, self._failed_s = [], None
        self.end_group()

    def _connect(self, options: Options) -> None:
        address = network.LOOPBACK if self.world else network.local_address(options.master_addr)
        if self.world:
            process.raise_file_limit()
        self._keeper, own = connections.start_keeper(minds_silence=bool(self.world))
        self._links, size = [own], self.world.size if self.world else 1
        limit_s = options.timeout_s + SILENCE_S
        door = connections.Door(self.world, limit_s) if self.world else None
        with contextlib.closing(door) if door else contextlib.nullcontext():
            deadline_s = time.monotonic() + limit_s
            while len(self._links) < size or own.host is None:
                self._links += door.admit() if door else []
                self._listen(_TURN_S / 10 if door else _TURN_S)
                if time.monotonic() > deadline_s:
                    present = {link.rank for link in self._links if link.host}
                    late = ", ".join(str(rank) for rank in range(size) if rank not in present)
                    text = f"rank {late} did not answer within {limit_s:g} s"
                    remedy = "if torch is only slow to import there, raise --timeout_s"
                    raise Failure(Blame.HANG, text, remedy).error(self.when)
        self._links.sort(key=lambda link: link.rank)
        self._addresses = connections.addresses(self._links) if self.world else [address]

    def _from_all(self, kind: str, ignore_members: bool = False) -> list[Message]:
        answers: dict[int, Message] = {}
        while len(answers) < len(self._links):
            for link, message in self._listen(_TURN_S, ignore_members):
                if message["kind"] == kind:
                    answers[link.rank] = message
        return [answers[rank] for rank in sorted(answers)]

    def _listen(self, timeout_s: float, ignore_members: bool = False) -> list[tuple[Link, Message]]:
        """One turn. Raises the failure that is most to blame, once that is clear."""
        live = [link for link in self._links if not link.is_lost]
        poller = select.poll()
        for link in live:
            poller.register(link.channel, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(timeout_s * 1000)}
        heard = []
        for link in live:
            for message in link.channel.read() if link.channel.fileno() in ready else []:
                kind = message.pop("kind")
                if kind == "hello":
                    link.host = message["host"]
                elif kind == "signalled":
                    self._lose(link, Blame.SIGNALLED, f"got {message['name']}")
                elif kind != "failed":
                    heard.append((link, {"kind": kind, **message}))
                elif not ignore_members:  # members that are being ended see their peers die
                    self._failures.append(Failure(**message))
            if not link.channel.is_open:
                self._lose(link, Blame.CAUSE, "died")
            elif link.host and link.channel.silent_s() > SILENCE_S:
                self._lose(link, Blame.CAUSE, f"was stopped or cut off for {SILENCE_S} s")
            elif link.host:
                link.channel.beat()
        if self._signals:
            text = f"interrupted by {self._signals.pop()}"
            self._failures.append(Failure(Blame.INTERRUPT, text, "", Interrupted.exit_code))
        return self._judge(heard)

    def _judge(self, heard: list[tuple[Link, Message]]) -> list[tuple[Link, Message]]:
        if not self._failures:
            return heard
        self._failed_s = self._failed_s or time.monotonic()
        worst = min(self._failures, key=lambda failure: failure.blame)
        # Only torchrun sends a signal as a consequence.
        is_clear = worst.blame <= (Blame.HANG if self.world else Blame.INTERRUPT)
        if is_clear or time.monotonic() - self._failed_s > _GRACE_S:
            raise worst.error(self.when)
        return []

    def _lose(self, link: Link, blame: Blame, what: str) -> None:
        if link.is_lost:
            return
        link.is_lost = True
        who = "the process that starts the others"
        if self.world:
            names = f" ({', '.join(link.members)})" if link.members else ""
            who = f"rank {link.rank}{names} on host {link.host}"
        self._failures.append(Failure(blame, f"{who} {what}"))

    def _dismiss(self, error: BaseException | None) -> None:
        code = getattr(error, "exit_code", 1) if error else 0
        for link in self._links:
            link.channel.send("exit", exit_code=code, message=str(error).partition("\n")[0])
        if self._keeper:
            is_listening = self._links[0].host and not self._links[0].is_lost
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.wait(SILENCE_S if is_listening else 0)
            self._keeper.kill()
            self._keeper.wait()
        for link in self._links:
            # Closing with a beat unread would reset the connection, and could lose the last word.
            if not link.is_lost and select.select([link.channel], [], [], 0)[0]:
                link.channel.read()
            link.channel.sock.close()
