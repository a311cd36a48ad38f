"""Graphs as users write them for Blackwell, run by `plan_graph`."""

import ctypes
import sys
from pathlib import Path

import cudnn
import numpy
import oracle
import pytest
import torch
from cudnn import data_type
from graph_problems import Case
from stand_in_driver import run_beside_stand_in

from cudnn_srelu import plan_graph
from cudnn_srelu.graph.builder import build_graph
from cudnn_srelu.planning import pinned

M, N, K, L = SHAPE = 37, 136, 320, 2
ALPHA = 0.75


class UserGraph:
    """An NVFP4 product with its buffers, for a test to go on from."""

    def __init__(self, device="cpu", **options):
        self.case, self.pack = Case(shape=SHAPE, device=device), {}
        self.graph = graph = cudnn.pygraph(**{"compute_data_type": data_type.FLOAT, **options})
        tensors, swizzled = self.case.tensors, {"reordering_type": cudnn.tensor_reordering.F8_128x4}
        a = self.input("x", tensors["a"], [L, M, K], [M * K, K, 1], data_type.FP4_E2M1)
        b = self.input("weight", tensors["b"], [L, K, N], [N * K, 1, K], data_type.FP4_E2M1)
        sfa = self.input("x_scale", tensors["sfa"], [L, 128, 20], [2560, 20, 1], data_type.FP8_E4M3, **swizzled)
        sfb = self.input("weight_scale", tensors["sfb"], [L, 20, 256], [5120, 1, 20], data_type.FP8_E4M3, **swizzled)
        a_hat = graph.block_scale_dequantize(a, sfa, block_size=[1, 16])
        self.product = graph.matmul(a_hat, graph.block_scale_dequantize(b, sfb, block_size=[16, 1]), name="gemm")
        self.sums = oracle.product(self.case.a.values, self.case.b.values)

    def input(self, name, buffer, dim=(1, 1, 1), stride=None, dtype=data_type.FLOAT, **options):
        tensor = self.graph.tensor(dim, stride, dtype, name=name, **options)
        self.pack[tensor] = buffer
        return tensor

    def by_value(self, name, value):
        return self.input(name, torch.full((1, 1, 1), value), is_pass_by_value=True)

    def prob(self):
        return self.input("gate", self.case.tensors["prob"], [L, M, 1])

    def output(self, value, name="d"):
        self.pack[value.set_output(True).set_data_type(data_type.BFLOAT16)] = self.case.tensors[name]

    def amax(self, value, name="peak"):
        amax = self.graph.reduction(value, mode=cudnn.reduction_mode.AMAX, name=name)
        self.pack[amax.set_output(True).set_data_type(data_type.FLOAT).set_dim([1, 1, 1])] = self.case.tensors["amax"]

    def fusion(self, gated=lambda user, g, r, c: g.mul(g.mul(r, r), user.prob())):
        graph = self.graph
        c = graph.mul(self.by_value("scale", ALPHA), self.product)
        d = gated(self, graph, graph.relu(c), c)
        self.amax(d)
        self.output(graph.identity(d))
        self.output(graph.identity(c), "c")
        return self

    def run(self, pack=None, **options):
        plan = plan_graph(self.graph)
        workspace = torch.empty(plan.get_workspace_size(), dtype=torch.uint8, device=self.case.device)
        plan.execute(pack or self.pack, workspace, **options)
        return self.case


@pytest.fixture(autouse=True)
def plan_for_the_cpu(request, monkeypatch):
    """Addresses are taken to be the current GPU's, where there is one."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


SPELLINGS = {
    "r * r": lambda user, g, r, c: g.mul(g.mul(r, r), user.prob()),
    "c * r": lambda user, g, r, c: g.mul(user.prob(), g.mul(c, r)),
    "r * prob * c": lambda user, g, r, c: g.mul(g.mul(r, user.prob()), c),
    "identities": lambda user, g, r, c: g.scale(g.mul(g.identity(r), r), g.identity(user.prob())),
    "two relus": lambda user, g, r, c: g.mul(g.mul(r, g.relu(c)), user.prob()),
    "pow": lambda user, g, r, c: g.mul(g.pow(r, user.by_value("two", 2.0)), user.prob()),
    "pow of a constant": lambda user, g, r, c: g.mul(
        g.pow(r, g.tensor_scalar(2.0, cudnn.scalar_type.COMPILE_TIME_CONST)), user.prob()
    ),
    "pow of a bound tensor": lambda user, g, r, c: g.mul(g.pow(r, torch.full((1, 1, 1), 2.0)), user.prob()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_fusion_however_it_is_spelt(spelling):
    UserGraph().fusion(SPELLINGS[spelling]).run().check()


@pytest.mark.parametrize("part", ["matmul", "alpha", "relu", "square"])
def test_a_leading_part(part):
    user = UserGraph(io_data_type=data_type.HALF, intermediate_data_type=data_type.FLOAT)
    value, wanted = user.product, user.sums
    if part != "matmul":
        value = user.graph.mul(value, user.input("global_scale", torch.tensor([ALPHA])))
        wanted = oracle.affine(wanted, ALPHA)
    if part in ("relu", "square"):
        value, wanted = user.graph.relu(value), wanted.map(torch.relu)
    if part == "square":
        value, wanted = user.graph.mul(value, value), wanted.map(torch.square).after(1)
    user.output(value)
    oracle.assert_stored("D", user.run().tensors["d"], wanted)


@pytest.mark.parametrize("key", [lambda tensor: tensor.uid, lambda tensor: tensor.name], ids=["uid", "name"])
@pytest.mark.parametrize("value", [lambda buffer: buffer, torch.Tensor.data_ptr], ids=["tensor", "address"])
def test_variant_packs_as_the_frontend_takes_them(key, value):
    user = UserGraph().fusion()
    user.graph.find_tensor("x").set_uid(0)
    user.run({key(tensor): value(buffer) for tensor, buffer in user.pack.items()}).check()


def test_a_list_of_buffers_with_their_uids():
    user = UserGraph().fusion()
    user.run(list(user.pack.values()), tensor_uids=[numpy.int64(tensor.uid) for tensor in user.pack]).check()


@pytest.mark.parametrize(
    ("pack", "options", "message"),
    [
        ([0], {}, "the variant pack is a list"),
        ([0, 0], {"tensor_uids": [1, 1]}, "a different uid for each"),
        ({1.5: 0}, {}, "a key of the variant pack is a float"),
        (None, {"handle": 1234}, "handle is 1234"),
    ],
)
def test_what_is_no_variant_pack_or_handle(pack, options, message):
    with pytest.raises(ValueError, match=message):
        UserGraph().fusion().run(pack, **options)


def test_scales_declared_with_padding_on_one_axis_only():
    user = UserGraph()
    user.case = Case(shape=(M, N, 96, 1))
    tensors, graph = user.case.tensors, cudnn.pygraph(compute_data_type=data_type.FLOAT)
    user.graph, user.pack, swizzled = graph, {}, {"reordering_type": cudnn.tensor_reordering.F8_128x4}
    a = user.input("x", tensors["a"], [1, M, 96], [M * 96, 96, 1], data_type.FP4_E2M1)
    b = user.input("weight", tensors["b"], [1, 96, N], [N * 96, 1, 96], data_type.FP4_E2M1)
    sfa = user.input("x_scale", tensors["sfa"], [1, 128, 6], [768, 6, 1], data_type.FP8_E4M3, **swizzled)
    sfb = user.input("weight_scale", tensors["sfb"], [1, 8, N], [8 * N, 1, 8], data_type.FP8_E4M3, **swizzled)
    a_hat = graph.block_scale_dequantize(a, sfa, block_size=[1, 16])
    user.product = graph.matmul(a_hat, graph.block_scale_dequantize(b, sfb, block_size=[16, 1]))
    user.output(user.product)
    oracle.assert_stored("D", user.run().tensors["d"], oracle.product(user.case.a.values, user.case.b.values))


ALREADY_OFFERED_TO_CUDNN = """
import cudnn, torch
from test_plan_graph import UserGraph
from cudnn_srelu.problem import KNOWN_GPUS
from cudnn_srelu.engines.cudnn.backend import _as_json

torch.cuda.is_available = lambda: False
for arch in (90, 100):
    properties = cudnn.create_device_properties(_as_json(KNOWN_GPUS[arch]))
    user = UserGraph(intermediate_data_type=cudnn.data_type.FLOAT, device_property=properties, sm_version=arch).fusion()
    user.graph.validate()
    try:
        user.graph.build_operation_graph()
        user.graph.create_execution_plans([cudnn.heur_mode.A])
        user.graph.check_support()
        print("accepted")
    except cudnn.cudnnGraphNotSupportedError:
        print("refused")
    user.run().check()
"""


def test_a_graph_that_cudnn_has_already_refused_or_planned():
    done = run_beside_stand_in([sys.executable, "-c", ALREADY_OFFERED_TO_CUDNN], cwd=Path(__file__).parent)
    assert done.stdout.split() == ["refused", "accepted"] and done.returncode == 0, done.stderr


def test_a_value_can_come_from_numpy_or_ctypes():
    for alpha in (numpy.full((1, 1, 1), 0.5, numpy.float32), ctypes.addressof(held := ctypes.c_float(0.5))):
        user = UserGraph().fusion()
        user.case.alpha = held.value
        user.run({**user.pack, user.graph.find_tensor("scale"): alpha}).check()


@pytest.mark.parametrize(
    "options",
    [
        {"format": "mxfp8", "majors": "mnm", "view": "padded", "c": oracle.E4M3, "d": torch.float32},
        {"format": "mxfp8", "d_format": "mxfp8", "extras": ("prob", "norm_const", "amax")},
        {"scales": "rows", "d_format": "nvfp4", "view": "interleaved", "extras": ("prob", "bias", "alpha", "a_scale")},
    ],
    ids=["transposed", "fp8 d", "row-major scales"],
)
def test_other_formats_and_layouts(options):
    case = Case(shape=(48, 160, 320, 2), **options)
    plan_graph(build_graph(case.problem)).execute({**case.tensors, "host_alpha": torch.tensor(case.alpha)})
    case.check()


MISFITS = {
    "no such operation": lambda user, g, x: g.gelu(x, name="culprit"),
    "leaky": lambda user, g, x: g.relu(x, negative_slope=0.1, name="culprit"),
    "clipped": lambda user, g, x: g.relu(x, upper_clip=6.0, name="culprit"),
    "square of the ReLU": lambda user, g, x: g.mul(x, x, name="culprit"),
    "two computed tensors": lambda user, g, x: g.mul(g.mul(r := g.relu(x), r), r, name="culprit"),
    "no term like 'residual'": lambda user, g, x: g.add(x, user.input("residual", None, [L, M, N]), name="culprit"),
    "no term like 'late'": lambda user, g, x: g.add(g.relu(x), user.input("late", None, [1, 1, N]), name="culprit"),
    "not 2": lambda user, g, x: g.pow(
        g.relu(x), g.tensor_scalar(3.0, cudnn.scalar_type.COMPILE_TIME_CONST), name="culprit"
    ),
    "is rounded": lambda user, g, x: g.relu(x.set_output(True).set_data_type(data_type.BFLOAT16), name="culprit"),
    "compute in fp32": lambda user, g, x: g.relu(x, compute_data_type=data_type.HALF, name="culprit"),
    "one matmul": lambda user, g, x: g.matmul(x, user.input("down", None, [L, N, 8]), name="culprit"),
}


@pytest.mark.parametrize("reason", MISFITS)
def test_another_graph_is_refused_at_its_first_misfit(reason):
    user = UserGraph()
    user.output(user.graph.tanh(MISFITS[reason](user, user.graph, user.product)))
    with pytest.raises(ValueError, match=f"^node 'culprit' .*{reason}"):
        plan_graph(user.graph)


def test_an_amax_of_something_else_is_refused():
    user = UserGraph()
    user.amax(user.product, name="culprit")
    user.output(user.graph.mul(r := user.graph.relu(user.product), r))
    with pytest.raises(ValueError, match=r"^node 'culprit' .*not the amax of D"):
        plan_graph(user.graph)


@pytest.mark.parametrize("graph", [cudnn.pygraph(), "graph.yaml"])
def test_what_holds_no_product_is_refused(graph):
    with pytest.raises(ValueError, match=r"no matmul|must be a cudnn\.pygraph"):
        plan_graph(graph)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("gate", lambda user: None, "no buffer for 'gate'"),
        ("gate", lambda user: torch.ones(M), f"'gate' holds {4 * M} bytes; it needs {4 * M * L}"),
        ("gate", lambda user: torch.ones(L, M, 1, device="meta"), "must share a device"),
        ("gate", lambda user: user.case.tensors["d"].data_ptr() + 64, "overlaps 'gate'"),
        ("weight", lambda user: user.case.tensors["b"].data_ptr() + 1, "aligned to 16 bytes"),
        ("two", lambda user: torch.tensor(3.0), "'two' is 3.0; it must be 2"),
    ],
)
def test_a_bad_variant_pack_is_refused_and_nothing_is_written(name, spoil, message):
    user = UserGraph().fusion(SPELLINGS["pow"])
    with pytest.raises(ValueError, match=message):
        user.run({**user.pack, user.graph.find_tensor(name): spoil(user)})
    assert user.case.tensors["d"].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("engine_name", ["triton", "cudnn_expanded"])
def test_on_the_gpu_from_addresses(engine_name):
    user = UserGraph("cuda").fusion()
    with pinned(engine_name):
        plan = plan_graph(user.graph)
        assert plan.engine == engine_name
        workspace = torch.empty(plan.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")
        if engine_name == "cudnn_expanded":
            with pytest.raises(ValueError, match="the workspace"):
                plan.execute(user.pack, workspace[:1].clone())
        plan.execute({tensor.uid: buffer.data_ptr() for tensor, buffer in user.pack.items()}, workspace.data_ptr() + 1)
    user.case.check()


@pytest.mark.gpu
def test_the_best_engine_runs_on_the_handles_stream():
    user, stream, handle = UserGraph("cuda").fusion(), torch.cuda.Stream(), cudnn.create_handle()
    plan = plan_graph(user.graph)
    assert plan.engine != "reference"
    workspace = torch.empty(plan.get_workspace_size(handle), dtype=torch.uint8, device="cuda")
    cudnn.set_stream(handle, stream.cuda_stream)
    torch.cuda.synchronize()
    plan.execute(user.pack, workspace, handle=handle)

    # Work on any other stream would read the gate before it is restored.
    prob = user.case.tensors["prob"]
    torch.cuda.synchronize()
    saved = prob.clone()
    prob.fill_(7.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        prob.copy_(saved)
    plan.execute(user.pack, workspace, handle=handle)
    torch.cuda.synchronize()
    user.case.check()
