"""Other people's servers and clients on two NumPy models. Each job runs in its peer's own venv.

    peers.py triton|kserve|mlserver --port P    serve /v2/models/policy on loopback, until SIGTERM
    peers.py torchrl                            torchrl's server and 8 workers; prints one JSON line
    peers.py inturn --port P                    serve the robot model as openpi does, one at a time
    peers.py tritonclient|openpiclient --port P 8 workers with that client; prints one JSON line

A server also takes the next two ports. `other_servers.py` sets all of this up.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np

HOST, WIDTH, ACTIONS, WORKERS, WAIT_S, WARM_UP_S = "127.0.0.1", 2000, 10, 8, 0.01, 0.7
Call = Callable[[], object]


def make_policy() -> tuple[Callable[[np.ndarray], dict[str, np.ndarray]], dict[str, np.ndarray]]:
    """A network of the default point's size, and its example."""
    rng = np.random.default_rng(0)
    shapes = [(WIDTH, ACTIONS), *[(ACTIONS, ACTIONS)] * 5]
    first, *others = (rng.standard_normal(shape, np.float32) / 3 for shape in shapes)

    def policy(state: np.ndarray) -> dict[str, np.ndarray]:
        values = state @ first
        for weights in others:
            values = values.clip(0) @ weights
        return {"logits": values}

    return policy, {"state": np.zeros(WIDTH, np.float32)}


def _observation(rng: np.random.Generator) -> dict[str, Any]:
    """301 kB, as a robot with two cameras sends."""
    images = {
        name: rng.integers(256, size=(224, 224, 3), dtype=np.uint8) for name in ("top", "wrist")
    }
    return {"images": images, "state": rng.random(8, np.float32), "prompt": "fold the towel"}


def make_robot() -> tuple[Callable[..., dict[str, np.ndarray]], dict[str, Any]]:
    """A model that only waits, for as long as GR00T takes on an L40S (configs/devices/)."""

    def policy(images: Any, state: np.ndarray, prompt: list[str]) -> dict[str, np.ndarray]:
        time.sleep(
            np.interp(len(state), (1, 2, 4, 8, 9, 20), (71.8, 76.5, 91.8, 136.6, 153.5, 385.7))
            / 1e3
        )
        return {"actions": state[:, None].repeat(50, 1)}

    return policy, _observation(np.random.default_rng(0))


def inturn(args: argparse.Namespace) -> None:
    import asyncio
    import contextlib

    from openpi_client import msgpack_numpy
    from websockets.asyncio.server import serve
    from websockets.exceptions import ConnectionClosed

    policy, _ = make_robot()

    async def talk(socket: Any) -> None:
        with contextlib.suppress(ConnectionClosed):
            await socket.send(msgpack_numpy.packb({}))
            async for frame in socket:
                sent = msgpack_numpy.unpackb(frame)
                reply = policy(sent["images"], sent["state"][None], [sent["prompt"]])
                await socket.send(msgpack_numpy.packb({"actions": reply["actions"][0]}))

    def health(socket: Any, request: Any) -> Any:
        return socket.respond(200, "OK") if request.path == "/healthz" else None

    async def run() -> None:
        how: dict[str, Any] = {"compression": None, "max_size": None, "process_request": health}
        async with serve(talk, HOST, args.port, **how) as server:
            await server.serve_forever()

    asyncio.run(run())


def triton(args: argparse.Namespace) -> None:
    from pytriton.decorators import batch
    from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig

    where: dict[str, Any] = {}
    for offset, service in enumerate(("http", "grpc", "metrics")):
        where |= {f"{service}_address": HOST, f"{service}_port": args.port + offset}
    batcher = DynamicBatcher(int(WAIT_S * 1e6), preferred_batch_size=[WORKERS])
    with Triton(config=TritonConfig(**where)) as server:
        server.bind(
            model_name="policy",
            infer_func=batch(make_policy()[0]),
            inputs=[Tensor(name="state", dtype=np.float32, shape=(WIDTH,))],
            outputs=[Tensor(name="logits", dtype=np.float32, shape=(ACTIONS,))],
            config=ModelConfig(max_batch_size=WORKERS, batcher=batcher),
        )
        server.serve()


def kserve(args: argparse.Namespace) -> None:
    """Its batcher is a sidecar in Kubernetes, so the server itself takes requests one by one."""
    sys.argv[1:] = []  # it reads them as it is imported
    import uvicorn
    from kserve import InferOutput, InferResponse, Model, ModelServer

    policy, _ = make_policy()

    class Policy(Model):
        async def predict(self, request: Any, *_: Any, **__: Any) -> Any:
            logits = policy(request.inputs[0].as_numpy())["logits"]
            output = InferOutput("logits", list(logits.shape), "FP32", logits)
            is_binary = request.use_binary_outputs
            return InferResponse(
                request.id or "0", self.name, [output], use_binary_outputs=is_binary
            )

    # It has no setting for its address, and would listen on every interface.
    config = uvicorn.Config
    uvicorn.Config = lambda app, **how: config(app, **how | {"host": HOST, "access_log": False})
    model = Policy("policy")
    model.ready = True
    ModelServer(http_port=args.port, enable_grpc=False, enable_latency_logging=False).start([model])


_MLSERVER_MODEL = """
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
from peers import make_policy

policy, _ = make_policy()


class Policy(MLModel):
    async def predict(self, request):
        logits = policy(NumpyCodec.decode_input(request.inputs[0]))["logits"]
        return InferenceResponse(
            model_name=self.name, outputs=[NumpyCodec.encode_output("logits", logits)]
        )
"""


def mlserver(args: argparse.Namespace) -> None:
    from mlserver.cli import main

    ports = dict(zip(("http_port", "grpc_port", "metrics_port"), range(args.port, args.port + 3)))
    model = {"name": "policy", "implementation": "served.Policy"}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("served.py").write_text(_MLSERVER_MODEL)
        Path("settings.json").write_text(
            json.dumps({"host": HOST, "debug": False, "parallel_workers": 0, **ports})
        )
        Path("model-settings.json").write_text(
            json.dumps(model | {"max_batch_size": WORKERS, "max_batch_time": WAIT_S})
        )
        sys.argv[1:] = ["start", "."]
        main()


def _work(connect: Callable[[], Call], seconds: float, gate: Any, results: Any) -> None:
    call = connect()
    gate.wait()
    start, latencies = time.perf_counter() + WARM_UP_S, []
    while (sent := time.perf_counter()) < start + seconds:
        call()
        if sent >= start:
            latencies.append(time.perf_counter() - sent)
    results.put(latencies)


def _drive(connects: list[Callable[[], Call]], seconds: float, context: Any) -> None:
    """A closed loop in a process for each of these. Prints the rate and the latency."""
    gate, results = context.Barrier(len(connects)), context.Queue()
    for connect in connects:
        context.Process(target=_work, args=(connect, seconds, gate, results), daemon=True).start()
    latencies = np.concatenate([results.get(timeout=seconds + 120) for _ in connects])
    p50, p95 = np.percentile(latencies, (50, 95))
    print(json.dumps({"requests_per_s": len(latencies) / seconds, "p50": p50, "p95": p95}))


def tritonclient(args: argparse.Namespace) -> None:
    from tritonclient.http import InferenceServerClient, InferInput

    def connect() -> Call:
        client = InferenceServerClient(f"{HOST}:{args.port}")
        state = np.random.rand(1, WIDTH).astype(np.float32)

        def call() -> np.ndarray:
            tensor = InferInput("state", [1, WIDTH], "FP32").set_data_from_numpy(state)
            return np.asarray(client.infer("policy", [tensor]).as_numpy("logits"))

        np.testing.assert_allclose(call(), make_policy()[0](state)["logits"], 1e-3, 1e-3)
        return call

    _drive([connect] * WORKERS, args.seconds, multiprocessing.get_context("fork"))


def openpiclient(args: argparse.Namespace) -> None:
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    def connect() -> Call:
        sent = _observation(np.random.default_rng(os.getpid()))
        call = partial(WebsocketClientPolicy(HOST, args.port).infer, sent)
        np.testing.assert_array_equal(call()["actions"], [sent["state"]] * 50)
        return call

    _drive([connect] * WORKERS, args.seconds, multiprocessing.get_context("fork"))


def _torchrl_policy() -> Any:
    import torch
    from tensordict.nn import TensorDictModule

    policy, _ = make_policy()
    return TensorDictModule(
        lambda state: torch.from_numpy(policy(state.numpy())["logits"]), ["state"], ["logits"]
    )


def _torchrl_call(client: Any) -> Call:
    import torch
    from tensordict import TensorDict

    return partial(client, TensorDict({"state": torch.rand(WIDTH)}))


def torchrl(args: argparse.Namespace) -> None:
    import torch
    from tensordict import TensorDict
    from torchrl.modules.inference_server import ProcessInferenceServer, ProcessSlotTransport

    context = multiprocessing.get_context("spawn")
    request = TensorDict({"state": torch.zeros(WIDTH)})
    reply = TensorDict({"logits": torch.zeros(ACTIONS), "policy_version": torch.tensor(0)})
    server = ProcessInferenceServer(
        policy_factory=_torchrl_policy,
        transport=ProcessSlotTransport(request, reply, num_slots=WORKERS, ctx=context),
        request_spec=request,
        max_batch_size=WORKERS,
        min_batch_size=WORKERS,
        timeout=WAIT_S,
        mp_context=context,
    )
    clients = server.clients(WORKERS)
    with server:
        _drive([partial(_torchrl_call, client) for client in clients], args.seconds, context)


if __name__ == "__main__":
    jobs = {
        job.__name__: job
        for job in (triton, kserve, mlserver, inturn, tritonclient, openpiclient, torchrl)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--port", type=int, default=18000)
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
