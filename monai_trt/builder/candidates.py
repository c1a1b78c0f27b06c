"""The engines to try for one call, as a flat list. Each but the first answers the way in which the last one failed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir
from torch import nn

from monai_trt.backends import Backend
from monai_trt.errors import RunError, ToleranceError, TrtCompileError
from monai_trt.graph.naming import name_nodes
from monai_trt.graph.precision import LOW, Precision
from monai_trt.graph.rewrites import PLAIN, Rewrites, apply_rewrites
from monai_trt.plan.export import Export

Repairs = Callable[[ir.Graph, str, float], Iterator[Precision]]  # from a graph, its precision and its error


@dataclass(frozen=True)
class Candidate:
    export: Export
    model: ir.Model  # a clone of the export's, with the weights, and rewritten
    is_rewritten: bool  # beyond the folding of constants
    precision: Precision
    note: str = ""  # how it differs from the first

    @classmethod
    def of(
        cls, module: nn.Module, export: Export, rewrites: Rewrites, precision: Precision, note: str = ""
    ) -> "Candidate":
        model = export.with_weights_of(module)
        changes = apply_rewrites(model, rewrites)
        name_nodes(model.graph)
        return cls(export, model, any(changes[name] for name in changes.keys() - PLAIN.keys()), precision, note)


class Candidates:
    """The asked engine, at most four repairs of its precision, and at most two other forms of its graph.

    All are clones of one export, but for the last form: `fixed` exports the call for its own shapes and floats,
    in the opset that every backend takes.
    `earlier` is what other weights needed. Its layers in fp32 cost little, so they are in the first candidate. A finer
    precision for the whole engine is tried only after a miss.
    """

    def __init__(
        self,
        export: Export,
        module: nn.Module,
        fixed: Callable[[TrtCompileError], Export] | None,
        backend: Backend,
        asked: str,
        earlier: Precision,
        repairs: Repairs,
    ) -> None:
        self._backend, self._asked, self._find_repairs = backend, asked, repairs
        self._of = of = partial(Candidate.of, module)
        rewrites, precision = backend.target(asked).rewrites, Precision(asked)
        self.first = self._form = of(export, rewrites, earlier if earlier.name == asked else precision)
        self.why_finer = "missed the tolerance"
        self._finer = None if earlier.name == asked else earlier
        self._repairs: Iterator[Precision] | None = None
        self._forms: list[Callable[[TrtCompileError], Candidate]] = []
        if self.first.is_rewritten:  # rewrites are exact, but a backend may refuse or miscompile their unusual forms
            self._forms.append(lambda _: of(export, PLAIN, precision, "without rewrites"))
        if fixed:
            self._forms.append(lambda cause: of(fixed(cause), rewrites, precision, "for this call alone"))

    def after(self, failure: TrtCompileError) -> Candidate | None:
        if isinstance(failure, ToleranceError) and (repair := self._repair(failure.error)):
            if repair.name == "fp32":
                return self._of(self._form.export, self._backend.target("fp32").rewrites, repair, "in fp32")
            return replace(self._form, precision=repair, note=f"in {repair}")
        if not self._forms:
            return self._without_halves() if isinstance(failure, RunError) else None
        self._form = self._forms.pop(0)(failure)
        return self._form

    def _without_halves(self) -> Candidate | None:
        """TensorRT may find only on loading an engine that it has no kernel for a layer in half precision."""
        if self._repairs or self._asked not in LOW:
            return None
        self._repairs, self.why_finer = iter(()), "did not run in the backend"
        return self._of(self._form.export, self._backend.target("tf32").rewrites, Precision("tf32"), "in tf32")

    def _repair(self, error: float) -> Precision | None:
        """The repairs start at the first miss that rounding can explain, and never start again."""
        if self._finer and not self._repairs:
            self._repairs = iter(dict.fromkeys([self._finer, Precision("fp32")]))
        repairs = self._repairs or self._find_repairs(self._form.model.graph, self._asked, error)
        if repair := next((each for each in repairs if each != self.first.precision), None):
            self._repairs = repairs
        return repair
