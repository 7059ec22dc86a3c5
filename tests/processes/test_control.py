"""Control calls on a plain socket, and the messages that carry them."""

import collections
import enum
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

from bench.errors import BadInput, PeerLost
from bench.processes.channel import Channel
from bench.processes.control import SocketControl, answer_calls, join_coordinator
from bench.roles.callee import Callee
from bench.wire.handshake import Listener
from bench.wire.layout import Layout, Signature

Pair = collections.namedtuple("Pair", "left right")


class Echo(Callee):
    INSTANT: ClassVar = {"signature", "parts"}

    def signature(self, signature: Signature) -> Signature:
        return signature

    def parts(self, name: str, parts: list[bytes]) -> tuple[str, list[bytes]]:
        return name, parts[::-1]


def in_thread(work, *args):
    threading.Thread(target=work, args=args, daemon=True).start()


@pytest.fixture
def joined():
    """A member, after a connection with another token has been refused."""
    listener = Listener.on_port("127.0.0.1")
    address = listener.address
    with ThreadPoolExecutor() as threads:
        control = threads.submit(SocketControl, listener, ["echo"])
        with pytest.raises(PeerLost, match="token is wrong"):
            join_coordinator(address._replace(token=bytes(32)), 0)
        channel = join_coordinator(address, 0)
    in_thread(control.result().receive_answers)
    return control.result(), channel


def test_values_arrive_with_their_types(joined):
    control, channel = joined
    in_thread(answer_calls, channel, Echo())
    state = {(0, "a"): Pair(np.zeros(2), np.int8(0)), 7: None, np.str_("b"): (np.zeros(1),)}
    layout = Layout.of(state)
    signature = Signature(layout, layout, layout.encode([state]), carried=((0, 1),))
    signature.check_plain_keys()
    assert control.call("echo", Echo.signature, signature).result(10) == signature
    name, parts = "not \udce9 UTF-8", [b"", np.random.default_rng(0).bytes(3 << 20), b"\n"]
    assert control.call("echo", Echo.parts, name, parts).result(10) == (name, parts[::-1])


def test_a_key_that_would_change_on_the_way_is_refused():
    layout = Layout.of({enum.Enum("Side", "LEFT").LEFT: np.zeros(1)})
    with pytest.raises(BadInput, match="use an IntEnum"):
        Signature(layout, layout, None).check_plain_keys()


def test_a_member_that_hangs_up_fails_its_open_and_later_calls(joined):
    control, channel = joined
    waiting = control.call("echo", Echo.parts, "", [])
    channel.sock.close()
    for call in (lambda: waiting, lambda: control.call("echo", Echo.parts, "", [])):
        with pytest.raises(PeerLost, match="echo did not answer `parts`"):
            call().result(10)


def test_a_pickle_is_no_message():
    class Touches:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    ours, theirs = socket.socketpair()
    data, channel = pickle.dumps(Touches()), Channel(ours)
    theirs.sendall(len(data).to_bytes(8, "little") + bytes(8) + data)
    assert channel.read() == [] and not channel.is_open and not Path("unpickled").exists()
