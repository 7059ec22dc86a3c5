import gc
import socket
import threading
import time

from bench.processes.channel import Channel
from bench.processes.fork_server import server
from bench.processes.messages import Beat, Digest, Digested, Exit


def test_a_long_task_is_not_taken_for_the_supervisor_s_silence(monkeypatch):
    monkeypatch.setattr(server, "SILENCE_S", 0.5)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(server.Digests, "of", lambda self, paths: time.sleep(1) or {})
    ours, theirs = map(Channel, socket.socketpair())
    fork_server = server.ForkServer(theirs, needs_beats=True)

    def supervise():
        ours.send(Digest(["best.pt"]))
        while ours.is_open and Digested({}) not in ours.read():
            ours.send(Beat())
        time.sleep(0.05)
        ours.send(Exit(0, "done"))

    threading.Thread(target=supervise, daemon=True).start()
    threading.Timer(0.9, ours.send, [Beat()]).start()
    assert fork_server.serve() == Exit(0, "done")
