"""Servers that tests share, since starting one takes seconds and adding a model does not."""

import contextlib
import itertools

import pytest

import bench
from tests.server.clients import STAMPED

_names = (f"model {n}" for n in itertools.count())
SETTINGS = {"shm": {}, "tcp": {"overlap": True, "agents": 2}}


@pytest.fixture(scope="session")
def shared_servers():
    """By transport. Each starts when it is first asked for."""
    with contextlib.ExitStack() as stack:

        class Servers(dict):
            def __missing__(self, transport):
                server = bench.Server(STAMPED, transport=transport, **SETTINGS[transport])
                return self.setdefault(transport, stack.enter_context(server))

        yield Servers()


@pytest.fixture
def shared(request, shared_servers):
    """A test may parametrise it with a transport. The models that the test adds are removed."""
    server = shared_servers[getattr(request, "param", "shm")]
    yield server
    for name in server.stats()["models"].keys() - {"default"}:
        server.remove(name)


@pytest.fixture
def serve(shared):
    """Adds a model under a new name. Returns its client, which has that name as `name`."""

    def add(model, **how):
        shared.add(name := next(_names), model, **how)
        infer = shared.client(name)
        infer.name = name
        return infer

    return add
