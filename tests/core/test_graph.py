import pytest
import torch
from torch import nn

from etude.backends.adam import Adam
from etude.core import compiler
from etude.core.graph import Graph, NotCompilable
from etude.core.interfaces import AlgorithmConfig

pytestmark = pytest.mark.extras  # for the C++ compiler


def products(_, x, w):
    return {
        "plain": x[0] @ w[0],
        "transposed": x[0].T @ w[1].T,
        "with gaps": x[1, :, :150] @ w[0, 10:160, :190],
        "broadcast": x[0, :1].expand(200, -1) @ w[0, :, :1].expand(-1, 200),
        "stacked": torch.bmm(x[0].expand(2, -1, -1), w).relu() @ w.mT,
        "with a bias": torch.addmm(w[0, 0], x[0], w[1]),
        "few terms": x[..., :3].sin() @ w[:, :3],
        "few columns": x.cos() @ w[..., :2],
        "few rows": x[:, :1].exp() @ w.mT,
    }


def test_products_of_every_shape_and_layout_equal_those_in_double_precision(monkeypatch):
    monkeypatch.setattr(compiler, "blas_is_slow", torch.backends.mkldnn.is_available)
    torch.manual_seed(0)
    x, w = torch.randn(2, 2, 200, 200).unbind()
    graph = Graph(products, nn.Module(), {}, [x, w])
    for _ in range(2):
        expected = products({}, x.double(), w.normal_().double())
        found = dict(zip(expected, graph(x, w), strict=True))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, check_dtype=False)


def test_binding_follows_tensors_that_were_replaced_moved_or_written_to():
    module = nn.Module()
    module.register_buffer("scale", torch.ones(2))
    fixed = {"batch": (torch.arange(4.0)[::2],)}
    graph = Graph(lambda given: {"y": given["batch"][0] * module.scale}, module, fixed, [])

    def result():
        graph.bind(fixed)
        return graph()[0].tolist()

    assert result() == [0, 2]
    fixed["batch"][0].add_(1)  # the graph has a contiguous copy
    assert result() == [1, 3]
    module.scale = torch.full((2,), 2.0)
    assert result() == [2, 6]
    module.scale.data = torch.full((2,), 3.0)
    assert result() == [3, 9]
    for later, reason in [((), "missing"), ((1.5,), "missing"), ((torch.ones(3),), "shape")]:
        with pytest.raises(NotCompilable, match=reason):
            graph.bind({"batch": later})


def test_a_traced_step_leaves_no_subnormal_moment_where_gradients_have_stopped():
    parameters = {"w": torch.ones(2)}
    adam = Adam(parameters, AlgorithmConfig(name="any", adam_beta2=0.9, max_grad_norm=None))
    for step in range(1200):
        gradient = torch.tensor([step == 0, 1e-10])
        adam.traced_step(parameters, [gradient], adam.moments, adam.next_rates(1e-3))
    assert adam.moments["mean"]["w"].tolist() == pytest.approx([0, 1e-10], rel=1e-4, abs=0)
    assert adam.moments["square"]["w"].tolist() == pytest.approx([0, 1e-20], rel=1e-4, abs=0)
