"""An `infer` whose requests a plain function answers."""

from bench.client.codec import Codec
from bench.client.infer import Infer


class FunctionExchange:
    def __init__(self, codec, function):
        self.codec, self._function = codec, function

    def send(self, request, deadline_ns):
        request.outcome = bytearray(self._function(bytes(request.states))), 0


def infer_from(function, signature, max_states, adapter=None):
    return Infer(FunctionExchange(Codec(signature, max_states, adapter), function))
