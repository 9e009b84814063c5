"""Runs torch's own samples of its operators and modules through `fit` at its floor, beside eager PyTorch.

    python -m fuzz.samples [--only NAME...] [--samples 2] [--jobs 2] [--compile]

Each sample runs with its inputs contiguous, with gaps, and with their last two dimensions swapped in memory.
Its results are flattened and go through dropout, so that wrong strides show too.
"""

import argparse
import collections
import copy
import functools
import gc
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map_only

import tightfit
from fuzz.check import Outcome
from fuzz.workers import outcomes

MATCHES, UNCAPTURED, REJECTED = "match eager in segments", "match eager, in part uncaptured", "eager rejects"
_TIMEOUT_SECONDS = 900
# Their results are whatever the memory held.
_UNINITIALISED = ("empty", "new_empty", "resize")


def _swapped(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor.clone()


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": torch.clone,
    "gaps": lambda tensor: noncontiguous_like(tensor.contiguous()),
    "swapped": _swapped,
}


@dataclass(frozen=True)
class Sample:
    function: Callable[..., Any]
    args: Any
    kwargs: Any


class _Around(nn.Module):
    """The sample, and then what depends on its results' strides and must be recomputed from them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, args: Any, kwargs: Any) -> list[Tensor]:
        results = [leaf for leaf in tree_leaves(self.function(*args, **kwargs)) if isinstance(leaf, Tensor)]
        return [self.after(result) for result in results]

    def after(self, result: Tensor) -> Tensor:
        result = result if result.layout is torch.strided else result.to_dense()
        if not result.is_floating_point():
            return result.reshape(-1) * 1
        return nn.functional.dropout(result, 0.25).reshape(-1).atan().atan()


def _spread(items: list[Any], count: int, size: Callable[[Any], int]) -> list[Any]:
    """The largest, since strides matter most there, and others from all over the list."""
    chosen = {max(range(len(items)), key=lambda index: size(items[index]))} if items else set()
    chosen.update(index * len(items) // count for index in range(1, count) if items)
    return [items[index] for index in sorted(chosen)]


def _size(sample: Sample) -> int:
    tensors = [leaf for leaf in tree_leaves((sample.args, sample.kwargs)) if isinstance(leaf, Tensor)]
    return sum(tensor.numel() * sum(n > 1 for n in tensor.shape) for tensor in tensors)


def _operator_samples(info: Any) -> Iterator[Sample]:
    for each in info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd):
        yield Sample(info.op, (each.input, *each.args), each.kwargs)


def _module_samples(info: Any) -> Iterator[Sample]:
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for each in info.module_inputs_func(info, "cpu", torch.float32, True, training):
            if each.forward_input is not None:
                module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
                if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # as docs/limits.md advises
                    module(*each.forward_input.args, **each.forward_input.kwargs)
                yield Sample(module.train(training), each.forward_input.args, each.forward_input.kwargs)


@functools.cache
def subjects() -> dict[str, Callable[[], Iterator[Sample]]]:
    operators = {
        ".".join(filter(None, (info.name, info.variant_test_name))): functools.partial(
            _operator_samples, info
        )
        for info in common_methods_invocations.op_db
        if torch.float32 in info.supported_dtypes("cpu") and not info.name.startswith(_UNINITIALISED)
    }
    return operators | {info.name: functools.partial(_module_samples, info) for info in module_db}


def _step(model: nn.Module, sample: Sample, layout: Callable[[Tensor], Tensor]) -> list[Any]:
    def own(tensor: Tensor) -> Tensor:
        plain = tensor.detach()
        plain = layout(plain) if plain.layout is torch.strided else plain.clone()
        return plain.requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(Tensor, own, (sample.args, sample.kwargs))
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    torch.manual_seed(0)
    results = model(args, kwargs)
    if ends := [result for result in results if result.requires_grad]:
        torch.autograd.backward(ends, [torch.linspace(1, 2, len(end)).to(end.dtype) for end in ends])
    gradients = [tensor.grad for tensor in (*inputs, *model.parameters())]
    return [*results, *gradients, *inputs, *model.buffers(), torch.get_rng_state()]


def _verdict(sample: Sample, layout: Callable[[Tensor], Tensor], compile: bool) -> str:
    """Raises if `fit` differs from eager."""
    model, twin = (_Around(copy.deepcopy(sample.function)) for _ in range(2))
    try:
        expected = _step(twin, sample, layout)
    except Exception:
        return REJECTED
    actual = _step(tightfit.fit(model, "min", compile=compile), sample, layout)
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours is None) == (theirs is None), f"item {position} is None on one side only"
        if theirs is not None:
            ours, theirs = ours.detach().to_dense(), theirs.detach().to_dense()
            sizes = theirs.to(torch.complex128).abs().nan_to_num(0, 0)
            scale = max(1, sizes.max().item()) if sizes.numel() else 1
            exact = not (theirs.is_floating_point() or theirs.is_complex())
            tolerance = 0 if exact else max(1e-4, 4 * torch.finfo(theirs.dtype).eps)
            limits = {"rtol": tolerance, "atol": tolerance * scale / 10}
            torch.testing.assert_close(
                ours, theirs, **limits, equal_nan=True, msg=f"item {position}: {{}}".format
            )
    stats = tightfit.stats_of(model)
    return MATCHES if stats.compiles and not stats.eager_regions else UNCAPTURED


def check(name: str, count: int, compile: bool = False) -> Outcome:
    """Its facts are `number layout: verdict`."""
    outcome = Outcome()
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for number, sample in enumerate(_spread(list(subjects()[name]()), count, _size)):
            for layout, laid_out in LAYOUTS.items():
                try:
                    verdict = _verdict(sample, laid_out, compile)
                except Exception as error:
                    verdict = outcome.failure = "wrong" if isinstance(error, AssertionError) else "crash"
                    outcome.details += f"sample {number}, {layout}:\n{traceback.format_exc(-2)}"
                outcome.facts.add(f"{number} {layout}: {verdict}")
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=subjects(),
        metavar="NAME",
        help="such as nn.functional.conv1d or nn.LSTM",
    )
    add("--samples", type=int, default=2, help="of each operator and module (%(default)s)")
    add("--jobs", type=int, default=2, help="processes (%(default)s)")
    add("--compile", action="store_true", help="run segments through Inductor")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # torch wraps its random operators in a function that sets the seed, and capture would stop at that.
    common_methods_invocations.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)
    logging.disable(logging.ERROR)  # tracing logs each operator that it cannot follow
    check("nn.Linear", 1)  # so that the workers inherit all that is imported late
    gc.freeze()
    names, counts, failed = options.only or list(subjects()), collections.Counter[str](), []
    work = functools.partial(check, count=options.samples, compile=options.compile)
    for number, (name, outcome) in enumerate(outcomes(work, names, options.jobs, _TIMEOUT_SECONDS), 1):
        counts.update(fact.partition(": ")[2] for fact in outcome.facts)
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
        if outcome.failure is not None:
            failed.append(name)
            print(f"== {name}: {outcome.failure}\n{outcome.details}", flush=True)
    print(f"{counts.total():6} runs of {len(names)} operators and modules, on torch {torch.__version__}")
    print("\n".join(f"{count:6} {verdict}" for verdict, count in counts.most_common()))
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
