"""`bench.Server`, with its owner on a GPU too."""

import pytest
import torch

import bench
from tests.cuda.users_code import STATE, Distributional, Doubling

ONES = STATE + 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_updates_from_one_gpu_reach_graphs_on_the_other(precision):
    net = Doubling().cuda(0)
    settings = {"cuda_graphs": True, "overlap": True, "precision": precision, "record": "tl"}
    with bench.Server(net, example=STATE, device="cuda:1", **settings) as server:
        infer = server.client()
        for factor in range(1, 6):
            net.weight.data = factor * torch.eye(4, device="cuda:0")
            assert server.update(net) == factor
            assert infer(ONES).tolist() == [factor] * 4
    assert bench.load("tl")["benchmark_results"][0]["requests"] == 5


@pytest.mark.parametrize(
    ("owner", "served"),
    [("cuda:0", "cuda:0"), ("cuda:1", "cuda:0"), ("cuda:0", "cpu"), ("cpu", "cuda:1")],
)
def test_all_of_a_model_comes_along_to_the_server_s_device(owner, served):
    with bench.Server(Distributional(owner), example=STATE, device=served) as server:
        assert server.client()(ONES).tolist() == [1, 3, 5, 7]


def test_a_function_keeps_the_gpu_that_it_has_chosen():
    net = Doubling().to("cuda:1")

    def act(states):
        return net(torch.as_tensor(states, device="cuda:1")).detach().cpu().numpy()

    with pytest.warns(match="picks its own device"), bench.Server(act, example=STATE) as server:
        assert server.client()(ONES).tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_traced_model_s_constants_come_along():
    net = Distributional("cuda:0")
    traced = torch.jit.trace(net, torch.ones(2, 4, device="cuda:0"), check_trace=False)
    with bench.Server(traced, example=STATE, device="cuda:0") as server:
        assert server.client()(ONES).tolist() == [1, 3, 5, 7]


def test_aot_without_the_toolkit_is_refused():
    with pytest.raises(bench.BadInput, match=r'needs the CUDA toolkit.*compile="inductor"'):
        bench.Server(Doubling(), example=STATE, compile="aot")


@pytest.mark.parametrize("graphs", [False, True])
def test_two_gpus_serve_two_models_and_refuse_bad_weights_alike(graphs):
    net, settings = Doubling(), {"cuda_graphs": graphs, "overlap": True, "max_batch": 8}
    with bench.Server(net, example=STATE, device="cuda:0+cuda:1", **settings) as server:
        server.add("old", net)
        clients = [server.client() for _ in range(4)]
        assert server.update({"weight": 3 * torch.eye(4)}) == 1
        with pytest.raises(bench.BadInput, match="has NaN"):
            server.update({"weight": torch.full((4, 4), torch.inf)})  # times the example's zeros
        for infer in clients:
            assert (infer(ONES).tolist(), infer.using("old")(ONES).tolist()) == ([3] * 4, [2] * 4)
        server.remove("old")
        assert clients[0](ONES).tolist() == [3] * 4


def test_a_bad_state_on_a_gpu_fails_alone_and_so_does_a_model_that_cannot_be_captured():
    class Picky(Doubling):
        def forward(self, states):
            if states.min().item() < 0:
                raise ValueError("negative")
            return super().forward(states) + 0 * torch.rand_like(states)

    class Samples(Doubling):
        def forward(self, states):
            return super().forward(states) + 0 * torch.rand_like(states)

    with bench.Server(Picky(), example=STATE, overlap=True, max_batch=8) as server:
        server.add("graphed", Samples(), cuda_graphs=True)
        with pytest.raises(bench.BadInput, match=r"cannot be captured.*\.item\(\)"):
            server.add("refused", Picky(), cuda_graphs=True)
        clients = [server.client() for _ in range(4)]
        pending = [infer.submit(ONES * x) for x, infer in zip((1, 2, -1, 4), clients)]
        with pytest.raises(bench.ModelError, match="negative"):
            pending.pop(2).result()
        assert [each.result()[0] for each in pending] == [2, 4, 8]
        assert clients[0].using("graphed")(ONES).tolist() == [2] * 4
