"""The QNN target: a context binary for each size of each graph, compiled for one Snapdragon.

In int8, projections have 8-bit weights and 16-bit activations over calibrated ranges (QDQ).
Everything else runs in half precision, as all of it does in fp16.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.onnx import ops

from voxrt.backends import qnn
from voxrt.errors import ExportError
from voxrt_exporters import quantized
from voxrt_exporters.layers import frozen
from voxrt_exporters.rounding import Scheme
from voxrt_exporters.spec import ExportOptions, Graphs, Lowered, Target
from voxrt_exporters.targets import fixed
from voxrt_exporters.targets.onnx import to_onnx
from voxrt_exporters.targets.tracing import Forms, use_forms

SOCS = {
    "SM8450": (36, 69),
    "SM8550": (43, 73),
    "SM8650": (57, 75),
    "SM8750": (69, 79),
    "SC8380XP": (60, 73),
}
"""Qualcomm's number for each, and the version of its Hexagon processor."""
DEFAULT_SOC = "SM8650"


def _rounded(x: Tensor, grid: tuple[float, int]) -> Tensor:
    settings = torch.tensor(grid[0]), torch.tensor(grid[1], dtype=torch.uint16)
    levels = ops.symbolic("QuantizeLinear", [x, *settings], dtype=torch.uint16, shape=x.shape)
    return ops.symbolic("DequantizeLinear", [levels, *settings], dtype=x.dtype, shape=x.shape)


class QuantizedLinear(quantized.QuantizedLinear):
    def pack(self) -> None:
        self.columns = frozen(self.levels.T.contiguous())
        self.steps = frozen(self.scale[:, 0] / self.output_scale)

    def forward(self, x: Tensor) -> Tensor:
        assert self.grids
        inputs, shape = [self.columns, self.steps], self.columns.shape
        weight = ops.symbolic("DequantizeLinear", inputs, {"axis": 1}, dtype=x.dtype, shape=shape)
        product = _rounded(_rounded(self.prepare(x), self.grids[0]) @ weight, self.grids[1])
        product = product * self.output_scale
        return product if self.bias is None else product + self.bias


class QuantizedVocabulary(QuantizedLinear, quantized.QuantizedVocabulary):
    def rows(self, tokens: Tensor) -> Tensor:
        table = self.levels.float() * self.scale
        return nn.functional.embedding(tokens, table)


FORMS: Forms = {
    **fixed.FORMS,
    quantized.QuantizedLinear: QuantizedLinear,
    quantized.QuantizedVocabulary: QuantizedVocabulary,
}


def lower(
    graphs: Graphs, folder: Path, scheme: Scheme, settings: dict[str, str]
) -> dict[str, Lowered]:
    provider = dict(settings)
    provider["backend_path"] = qnn.back_ends()[provider.pop("back_end")]
    lowered = {}
    for form in fixed.fixed_forms(graphs):
        use_forms(form.module, FORMS)
        path = folder / qnn.file_of(form.graph, form.size)
        model = to_onnx(
            form.module, (), form.examples, list(form.examples), form.module.output_names
        )
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            ir.save(model, source := Path(work) / path.name, external_data="weights")
            _compile(source, path, provider)
        lowered[form.graph] = Lowered(path.name, sized=True)
    return lowered


def _compile(source: Path, out: Path, provider: dict[str, str]) -> None:
    config = {"ep.context_enable": "1", "ep.context_embed_mode": "0"}
    try:
        qnn.open_session(source, provider, config | {"ep.context_file_path": str(out)})
    except Exception as error:
        if "fallback" not in str(error):
            raise
        # It does not say which operators it refused, but leaves them in a model that may have them.
        trial = source.with_name("trial.onnx")
        config |= {"ep.context_file_path": str(trial), "session.disable_cpu_ep_fallback": "0"}
        qnn.open_session(source, provider, config)
        refused = ", ".join(sorted({node.op_type for node in ir.load(trial).graph} - {"EPContext"}))
        raise ExportError(
            f"QNN cannot run {refused} in {out.stem}; choose another target"
        ) from error


def configured(options: ExportOptions) -> Target:
    back_end, soc = options.qnn_back_end or "htp", (options.soc or DEFAULT_SOC).upper()
    if back_end not in qnn.back_ends():
        raise ExportError(
            f"QNN has no {back_end!r} back end here, only {', '.join(qnn.back_ends())}"
        )
    if soc not in SOCS:
        raise ExportError(f"unknown SoC {options.soc!r}; choose from {', '.join(SOCS)}")
    settings = {"back_end": back_end}
    if back_end == "htp":
        settings |= {"soc_model": str(SOCS[soc][0]), "htp_arch": str(SOCS[soc][1])}
    return replace(TARGET, lower=partial(lower, settings=settings), settings=settings)


TARGET = Target(
    {"int8": Scheme(bits=8, activations="calibrated"), "fp16": Scheme(floats=torch.float16)},
    partial(lower, settings={}),
    options=("soc", "qnn_back_end"),
    configured=configured,
    fixed_shapes=True,
    only_half=True,
)
