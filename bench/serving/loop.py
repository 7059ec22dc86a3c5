"""The one serving loop, for every transport and device."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.host.clock import Clock
from bench.serving.batcher import Batcher
from bench.serving.devices.protocol import Device
from bench.serving.layout import Buffer
from bench.serving.log import BatchLog
from bench.serving.transports.protocol import Request, Server

SendReplies = Callable[[list[int], list[Buffer]], list[int]]


@dataclass
class LoopControl:
    """Shared with another thread, which can see that the loop turns, and can end it."""

    turns: int = 0
    should_stop: bool = False


def serve(
    server: Server,
    batcher: Batcher,
    device: Device,
    log: BatchLog,
    clock: Clock,
    control: LoopControl,
) -> None:
    """Call it under `torch.inference_mode`, in the thread that made the device."""
    run = BatchRunner(device, log, clock).run
    timeout_ns, enough = 0, 1
    while not control.should_stop:
        control.turns += 1
        batcher.add(server.poll(timeout_ns, enough))
        now_ns = clock()
        if closed := batcher.close(now_ns):
            requests, reason = closed
            waited_ns, server.waited_ns = server.waited_ns, 0
            run(requests, reason, now_ns, waited_ns, server.reply)
            now_ns = clock()
        timeout_ns, enough = batcher.wait(now_ns)


class BatchRunner:
    """Gathers a closed batch, runs it, replies and logs it."""

    def __init__(self, device: Device, log: BatchLog, clock: Clock) -> None:
        self._device, self._log, self._clock = device, log, clock
        self._state_bytes = device.signature.state.nbytes
        self._reply_bytes = device.signature.reply.nbytes

    def run(
        self, requests: list[Request], reason: int, closed: int, waited: int, send: SendReplies
    ) -> None:
        device, state_bytes, reply_bytes = self._device, self._state_bytes, self._reply_bytes
        (inputs, outputs), count = device.buffers[0], 0
        rows: list[Buffer] = []
        served: list[int] = []
        for slot, states, size, read in requests:
            end = count + size
            inputs[count * state_bytes : end * state_bytes] = states
            rows.append(outputs[count * reply_bytes : end * reply_bytes])
            served += slot, read, size, 0
            count = end
        start, end = device.wait(device.submit(0, count))
        ready = self._clock()
        served[3::4] = send(served[::4], rows)
        done = self._clock()
        self._log.add(served, closed, start, end, ready, done, waited, len(rows), count, 0, reason)
