"""torchrl 0.15.0's InferenceServer, with process slots, on the same work as bare_loop.py."""

import multiprocessing
from typing import Any

import torch
from bare_loop import STRAGGLER_S, WIDTH, Load, Policy, load_flags
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules.inference_server import ProcessInferenceServer, ProcessSlotTransport


def make_policy() -> Any:
    torch.set_num_threads(1)
    return TensorDictModule(Policy().eval(), in_keys=["observation"], out_keys=["action"])


def observe(client: Any, load: Load) -> None:
    torch.set_num_threads(1)
    state = TensorDict({"observation": torch.rand(WIDTH)})
    load.drive(lambda: client(state))


def main() -> None:
    args, context = load_flags(__doc__).parse_args(), multiprocessing.get_context("spawn")
    load, count = Load.of(args, context), args.observers
    request = TensorDict({"observation": torch.zeros(WIDTH)})
    response = TensorDict({"action": torch.tensor(0), "policy_version": torch.tensor(0)})
    server = ProcessInferenceServer(
        policy_factory=make_policy,
        transport=ProcessSlotTransport(request, response, num_slots=count, ctx=context),
        request_spec=request,
        max_batch_size=count,
        min_batch_size=count,
        timeout=STRAGGLER_S,
        mp_context=context,
    )
    clients = server.clients(count)
    with server:
        for client in clients:
            context.Process(target=observe, args=(client, load), daemon=True).start()
        load.report()


if __name__ == "__main__":
    main()
