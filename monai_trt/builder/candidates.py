"""The engines to try for one call. Each but the first answers the way in which the last one failed.

A miss of the tolerance is answered by the repairs of `repair`. If those fail or are skipped, or the build fails, these
other forms of the graph are tried in turn:

1. The graph without rewrites.
2. The graph with this call's shapes and floats fixed and with attention spelled out, in opset 21.
3. The engine in tf32, if the backend refused it in half precision.
4. The operators that the backend refuses run in PyTorch: first with the widest shapes, and then with this call's.
5. All operators run in PyTorch, but for the common layers and plain arithmetic.
6. The engine in fp32, if the repairs were skipped.

An automatic range gets only the repairs, since a plan for the call's own sizes is better than any other form.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir
from torch import nn

from monai_trt.backends import Backend
from monai_trt.errors import BuildError, CoarseError, ExportError, RunError, ToleranceError, TrtCompileError
from monai_trt.export.translation import Steps, has_unusual_operators
from monai_trt.graph.checks import Check, drop_checks, spell_out_checks
from monai_trt.graph.naming import name_nodes
from monai_trt.graph.precision import LOW, Precision
from monai_trt.graph.rewrites import PLAIN, Rewrites, apply_rewrites
from monai_trt.plan.export import Export

Repairs = Callable[[ir.Graph, str, float], Iterator[Precision]]  # from a graph, its precision and its error

_MISSED, _COARSE = "missed the tolerance", "erred over four times as much as autocast"


@dataclass(frozen=True)
class Candidate:
    """A graph with its weights and its precision, which is ready to be built."""

    export: Export
    model: ir.Model  # a clone of the export's, with the weights, and rewritten
    checks: tuple[Check, ...]
    is_rewritten: bool  # beyond the folding of constants
    precision: Precision
    note: str = ""  # how it differs from the first
    is_slower: bool = False  # for its form, so that the user should know

    @classmethod
    def of(
        cls, module: nn.Module, export: Export, rewrites: Rewrites, precision: Precision, is_checked: bool = True
    ) -> "Candidate":
        """Puts the module's weights into an export, and rewrites it. Unless `is_checked`, its checks are dropped."""
        model = export.with_weights_of(module)
        if not is_checked:
            drop_checks(model)
        changes = apply_rewrites(model, rewrites)
        checks = tuple(spell_out_checks(model))
        name_nodes(model.graph)
        return cls(export, model, checks, any(changes[name] for name in changes.keys() - PLAIN.keys()), precision)


@dataclass(frozen=True)
class Exports:
    """A call's export, and the makers of others that may serve where it does not."""

    widest: Export
    fixed: Callable[[TrtCompileError], Export] | None  # for its own shapes and floats, in the opset that all take
    with_steps: Callable[[Steps, bool], Export] | None  # and with the widest's shapes, or else with its own


class Candidates:
    """The asked engine, at most four repairs of its precision, and at most seven other forms of it.

    `earlier` is what other weights needed. Its layers in fp32 cost little, so they are in the first candidate. A finer
    precision for the whole engine is tried only after a miss.
    """

    def __init__(
        self,
        exports: Exports,
        of: Callable[[Export, Rewrites, Precision], Candidate],
        backend: Backend,
        asked: str,
        earlier: Precision,
        repairs: Repairs,
        rejected: Callable[[Candidate], frozenset[str]],
    ) -> None:
        self._exports, self._of, self._backend, self._asked = exports, of, backend, asked
        self._find_repairs, self._find_rejected = repairs, rejected
        self.first = self._form = self._made(exports.widest, earlier if earlier.name == asked else Precision(asked))
        self.why_finer = _MISSED
        self._finer = None if earlier.name == asked else earlier
        self._repairs: Iterator[Precision] | None = None
        self._forms = iter(()) if exports.widest.conditions.is_automatic else self._other_forms()

    def after(self, failure: TrtCompileError) -> Candidate | None:
        """Returns the candidate to try after this failure, or None if there is none left."""
        if isinstance(failure, ToleranceError) and (repair := self._repair(failure.error)):
            self.why_finer = _COARSE if isinstance(failure, CoarseError) else _MISSED
            if repair.name == "fp32":
                return replace(self._made(self._form.export, repair), note="in fp32")
            return replace(self._form, precision=repair, note=f"in {repair}")
        if isinstance(failure, CoarseError):
            return None
        self._failure = failure
        if form := next(self._forms, None):
            self._form = form
        return form

    def _made(self, export: Export, precision: Precision) -> Candidate:
        return self._of(export, self._backend.target(precision.name).rewrites, precision)

    def _other_forms(self) -> Iterator[Candidate]:
        exports, asked = self._exports, Precision(self._asked)
        if self.first.is_rewritten:  # rewrites are exact, but a backend may refuse or miscompile their unusual forms
            yield replace(self._of(exports.widest, PLAIN, asked), note="without rewrites", is_slower=True)
        if exports.fixed:
            yield replace(self._made(exports.fixed(self._failure), asked), note="for this call alone")
        failed = self._form
        if self._is_refused() and not self._repairs and self._asked in LOW:  # it may lack a layer in half precision
            why_finer, self.why_finer = self.why_finer, "did not run in the backend"
            yield replace(self._made(failed.export, Precision("tf32")), note="in tf32")
            self.why_finer = why_finer
        if rejected := exports.with_steps and self._is_refused() and self._find_rejected(failed):
            note = f"with {', '.join(sorted(rejected))} in PyTorch"
            for is_widest in dict.fromkeys([bool(exports.widest.conditions.profiles), False]):
                yield from self._with_steps(Steps(rejected), is_widest, note)
        if has_unusual_operators(exports.widest.model):
            yield from self._with_steps(
                Steps(rejected or frozenset(), True), False, "with unusual operators in PyTorch"
            )
        if isinstance(self._failure, ToleranceError) and not self._repairs and self._asked != "fp32":
            # An operator such as a matrix inverse can amplify rounding without bound.
            yield replace(self._made(failed.export, Precision("fp32")), note="in fp32")

    def _is_refused(self) -> bool:
        return isinstance(self._failure, BuildError | RunError)

    def _with_steps(self, steps: Steps, is_widest: bool, note: str) -> list[Candidate]:
        """Returns the candidate with these steps in PyTorch, or nothing if it cannot be exported."""
        with suppress(ExportError):
            if self._exports.with_steps:
                made = self._made(self._exports.with_steps(steps, is_widest), Precision(self._asked))
                return [replace(made, note=note, is_slower=True)]
        return []

    def _repair(self, error: float) -> Precision | None:
        """The repairs start at the first miss that rounding can explain, and never start again."""
        if self._finer and not self._repairs:
            self._repairs = iter(dict.fromkeys([self._finer, Precision("fp32")]))
        form = self._form
        repairs = self._repairs or self._find_repairs(form.model.graph, form.precision.name, error)
        if repair := next((each for each in repairs if each != self.first.precision), None):
            self._repairs = repairs
        return repair
