"""One call of NVIDIA's grouped API, forward or backward, through its wrapper or its class."""

from dataclasses import dataclass

import oracle
import torch
from gemm_calls import Call, Case
from oracle import BF16, E4M3, E5M2, FORMATS, FP32, ceil_div

import cudnn_srelu
from cudnn_srelu.dispatch.observers import dry_run


@dataclass(frozen=True)
class GroupedCase(Case):
    """With `backward`, C is the saved pre-activation."""

    size: tuple = (45, 72, 96, 4)
    offsets: tuple = (0, 18, 18, 40)
    dbias: bool = True
    pointers: bool = False
    by_expert: bool = False  # discrete_col_sfd
    alpha_dtype: torch.dtype = FP32


class GroupedCall(Call):
    def __init__(self, case, device):
        super().__init__(case, device)
        self.quantized, self.d_name = case.d_dtype in (E4M3, E5M2), "d_row_tensor" if case.backward else "d_tensor"
        self.inputs["alpha_tensor"] = self.inputs["alpha_tensor"].to(case.alpha_dtype)
        if case.backward:
            saved = (3 * oracle.normal(1, *case.size[:2], seed=5 * case.seed + 4)).where(self.routing.valid, torch.nan)
            self.inputs["c_tensor"] = oracle.matrix(saved.float().to(case.c_dtype), device, view=case.view)
        self.options = {"sf_vec_size": self.block, "discrete_col_sfd": case.by_expert, "tanh_clamp_scale": case.clamp}
        if case.pointers:
            self._scatter_weights()

    def _scatter_weights(self):
        """An allocation for each expert, every other one unaligned, and a null pointer for an idle expert."""
        case, b, _ = self.case, self.inputs.pop("b_tensor"), self.inputs.pop("sfb_tensor")
        self.options |= {"b_dtype": b.dtype, "b_major": case.majors[1]}
        self.experts, addresses = [], []
        for expert in range(case.size[3]):
            own = oracle.Operand(self.b.format, self.b.codes[expert, None], self.b.scale_codes[expert, None])
            data = oracle.bits(own.data(self.device, case.majors[1] == "n"))
            moved = oracle.poisoned(data.shape, data.stride(), data.dtype, self.device, expert % 2).copy_(data)
            self.experts.append((moved, own.scales(self.device, "offset" if expert % 2 else "swizzled")))
            is_idle = not (self.routing.experts == expert).any()
            addresses.append([0 if is_idle else each.data_ptr() for each in self.experts[-1]])
        self.inputs["b_ptrs"], self.inputs["sfb_ptrs"] = torch.tensor(addresses, device=self.device).T

    def problem(self):
        """What an engine is given."""
        with dry_run() as gemms:
            self.wrapper()
        return gemms[0][0]

    def wrapper(self, **changes):
        case = self.case
        options = {**self.inputs, **self.options, "d_dtype": case.d_dtype, "n": case.size[1]}
        if case.backward:
            return cudnn_srelu.grouped_gemm_dsrelu_wrapper_sm100(**options | {"generate_dbias": case.dbias} | changes)
        return cudnn_srelu.grouped_gemm_srelu_wrapper_sm100(**options | {"c_dtype": case.c_dtype} | changes)

    def allocate(self):
        case, device, (m, n, _, l) = self.case, self.device, self.case.size
        matrices = {self.d_name: case.d_dtype}
        matrices |= {"d_srelu_tensor": case.d_dtype} if case.backward else {"c_tensor": case.c_dtype}
        matrices |= {"d_col_tensor": case.d_dtype} if self.quantized else {}
        self.outputs = {
            name: oracle.poisoned_matrix(m, n, 1, dtype, device, view=case.view) for name, dtype in matrices.items()
        }
        if case.backward:
            self.outputs["dprob_tensor"] = oracle.poisoned_matrix(m, 1, 1, FP32, device, True, case.view)
        if case.backward and case.dbias:
            self.outputs["dbias_tensor"] = oracle.poisoned_matrix(l, n, 1, BF16, device, view=case.view)
        if case.amax:
            self.outputs["amax_tensor"] = oracle.poisoned((l, 1), (1, 1), FP32, device)
        extents = {"row": (m, n), "col": (n, m)} | ({"col_d_srelu": (n, m)} if case.backward else {})
        for name, (rows, columns) in extents.items() if self.quantized else ():
            layout, blocks = "swizzled" if case.by_expert else case.scale_layout, ceil_div(columns, self.block)
            scales = oracle.poisoned_scales(rows, blocks, 1, FORMATS[case.format].scale, device, layout)
            self.outputs[f"sfd_{name}_tensor"] = scales
        return self

    def op(self, **changes):
        tensors = {name: each for name, each in (self.inputs | self.outputs).items() if not name.endswith("ptrs")}
        options = {f"sample_{name.removesuffix('_tensor')}": each for name, each in tensors.items()} | self.options
        if self.case.pointers:
            options |= {"num_experts": self.case.size[3], "b_shape": self.case.size[1:3]}
        kind = cudnn_srelu.GroupedGemmDsreluSm100 if self.case.backward else cudnn_srelu.GroupedGemmSreluSm100
        return kind(**options | changes)

    def execute(self, op=None, **options):
        return super().execute(op, **({} if self.quantized else {"d_col_tensor": None}) | options)

    def run(self):
        return self.execute()

    def expected(self, engine):
        if not self.case.backward:
            return super().expected(engine)
        case, inputs = self.case, self.inputs
        sums = self.routing.sums(self.a.values, self.b.values, fp8_cores=False)
        alpha = self.routing.by_row(oracle.decode(inputs["alpha_tensor"])[:, None, None])
        saved, prob = oracle.read(inputs["c_tensor"]), oracle.read(inputs["prob_tensor"])
        d, dprob, recomputed = oracle.backward_from_saved(sums, saved, prob, alpha, case.clamp)
        return {"d_row_tensor": d, "dprob_tensor": dprob, "d_srelu_tensor": recomputed}

    def check(self, engine):
        case, outputs, valid, expected = self.case, self.outputs, self.routing.valid, self.expected(engine)
        d, owned = expected[self.d_name], self.routing.experts == torch.arange(case.size[3])[:, None]
        assert outputs[self.d_name].dtype == case.d_dtype
        if case.backward:
            dprob = expected.pop("dprob_tensor").map(lambda end: end.where(valid, 0.0))
            oracle.assert_stored("dprob", outputs["dprob_tensor"], dprob)
        if case.backward and case.dbias:
            by_expert = d.map(lambda end: end.where(owned[..., None], 0.0))
            oracle.assert_stored(
                "dbias", outputs["dbias_tensor"], oracle.summed(by_expert, 1).map(lambda e: e.transpose(0, 1))
            )
        if self.quantized:
            scales = outputs["sfd_row_tensor"]
            oracle.assert_quantized("D", outputs[self.d_name], scales, self.block, d, case.norm_const, valid)
            self._check_by_columns("d_col_tensor", "sfd_col_tensor", expected.pop(self.d_name))
        if self.quantized and case.backward:
            self._check_by_columns("d_srelu_tensor", "sfd_col_d_srelu_tensor", expected.pop("d_srelu_tensor"))
        for name, wanted in expected.items():
            oracle.assert_stored(name, outputs[name], wanted, valid)
        for amax, rows in zip(outputs["amax_tensor"].cpu(), owned, strict=True) if "amax_tensor" in outputs else ():
            oracle.assert_amax(amax, d, rows[:, None])
        return self

    def _check_by_columns(self, name, scales_name, wanted):
        case, valid, scales = self.case, self.routing.valid, self.outputs[scales_name]
        if any(end % (128 if case.by_expert else self.block) and end != case.size[0] for end in self.routing.ends):
            return  # nothing is promised
        if case.by_expert:
            scales = oracle.joined_scales(scales, self.routing.ends.tolist())
        wanted = wanted.map(lambda end: end.where(valid, 0.0).mT)
        columns = self.outputs[name].transpose(0, 1)
        oracle.assert_quantized(f"{name}.T", columns, scales, self.block, wanted, case.norm_const, valid.mT)
