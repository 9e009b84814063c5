"""Decides when a fitted model needs a fresh Dynamo, and warns when code is captured again and again."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import CodeType

from torch import Tensor, nn

from tightfit._torch.dynamo import Capture, Dynamo, unguarded_facts

_STORM_CALLS = 8


class Recaptures:
    """A fitted model's record of what Dynamo has captured."""

    def __init__(self) -> None:
        self._dynamos: dict[Hashable, Dynamo] = {}
        self._classes: set[type] = set()  # of modules; a fitted function's come to light as it is captured
        self._current: Dynamo | None = None
        self._new: list[Capture] = []
        self._calls: Counter[CodeType] = Counter()  # in how many each piece of code was captured
        self._first_shape: tuple[int, ...] | None = None
        self._sizes_have_changed = False

    def notice_sizes(self, dynamo: Dynamo, arguments: Sequence[Tensor]) -> None:
        """Where lengths change, an epoch's last batch is smaller too. One recapture can serve both."""
        if not self._sizes_have_changed:
            shape = next((tensor.shape for tensor in arguments if tensor.dim()), None)
            self._first_shape = first = self._first_shape or shape
            if first and shape and first != shape:
                dynamo.generalise(first[0])
                self._sizes_have_changed = True

    def dynamo_for(self, modules: Iterable[nn.Module], make: Callable[[], Dynamo]) -> Dynamo:
        self._classes.update(map(type, modules))
        facts = unguarded_facts(self._classes)
        if facts not in self._dynamos:
            self._dynamos[facts] = make()
        self._current = self._dynamos[facts]
        return self._current

    def note(self, capture: Capture) -> None:
        self._new.append(capture)

    def end_call(self) -> None:
        new, self._new = self._new, []
        classes = {kind for capture in new for kind in capture.module_classes} - self._classes
        if classes and self._current is not None:
            # Nothing is known of how these were when the other Dynamos ran.
            self._classes |= classes
            self._dynamos = {unguarded_facts(self._classes): self._current}
        for code, capture in {capture.code: capture for capture in new}.items():
            self._calls[code] += 1
            if self._calls[code] == _STORM_CALLS:
                warnings.warn(
                    f"fit: the forward pass has been captured anew in {_STORM_CALLS} calls, which is slow. "
                    f"The last time, this check failed: {capture.cause}. If that value changes in every "
                    "step, keep it in a tensor, or change it less often.",
                    stacklevel=1,
                )
