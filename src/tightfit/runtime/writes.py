"""Refuses a backward that would recompute from a weight, buffer or input that changed after forward.

Autograd's version counters miss some writes, so the tensors are fingerprinted. On a GPU the answer arrives
later than the question. The host waits for it in the first steps, and then looks at it when it can.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from tightfit import _torch
from tightfit.device.fingerprints import Flags, fingerprints
from tightfit.runtime.cells import Cell


def name_of(tensor: Tensor, module: nn.Module | None) -> str:
    named = () if module is None else (*module.named_parameters(), *module.named_buffers())
    plain = ((name, each) for name, each in named if _torch.has_plain_storage(each))
    same = (name for name, each in plain if _torch.address(each) == _torch.address(tensor))
    return next(same, f"a tensor of shape {list(tensor.shape)}")


class Comparison:
    """Which of some tensors have changed, and which of them backward has recomputed from."""

    def __init__(self, changed: Tensor, tensors: Sequence[Tensor], module: nn.Module | None) -> None:
        self._flags, self._module = Flags(changed), module
        self._tensors = [weakref.ref(tensor) for tensor in tensors]
        self._changed: list[bool] | None = None
        self.readers: dict[int, str] = {}  # by the tensor's position, what was recomputed from it

    def verify(self, wait: bool, late: bool = False) -> bool:
        """Raises if one of those has changed. Returns whether the answer is known."""
        self._changed = self._changed or self._flags.read(wait)
        if self._changed is None:
            return False
        readers, self.readers = self.readers, {}
        for position, reader in readers.items():
            if self._changed[position]:
                tensor = self._tensors[position]()
                name = "an input" if tensor is None else name_of(tensor, self._module)
                raise RuntimeError(
                    f"fit: backward recomputes {reader} from {name}, which was changed after forward, as by "
                    "a fused optimizer's step, a BatchNorm in training mode, or a write through .data or "
                    "NumPy; change it after backward"
                    + (". That was in an earlier backward, whose gradients are wrong" if late else "")
                )
        return True


class Audit:
    """A fitted model's comparisons whose answers are yet to come."""

    def __init__(self) -> None:
        self._open: list[Comparison] = []

    def add(self, comparison: Comparison) -> None:
        self._open.append(comparison)

    def look(self) -> None:
        while self._open:
            comparison = self._open.pop(0)
            if not comparison.verify(wait=False, late=True):
                self._open.insert(0, comparison)
                return


class Fingerprints:
    """Of the tensors that one forward has read, as they were at its end."""

    def __init__(self, cells: Iterable[Cell], device: torch.device) -> None:
        self._device = device
        self._cells: list[list[weakref.ref[Cell]]] = []  # those that show each tensor
        tensors: dict[int, tuple[int, Tensor]] = {}
        for cell in cells:
            assert cell.tensor is not None and cell.watch is not None
            position, _ = tensors.setdefault(id(cell.tensor), (len(tensors), cell.tensor))
            if position == len(self._cells):
                self._cells.append([])
            self._cells[position].append(weakref.ref(cell))
            cell.watch.position = position
        self._addresses = [tensor.data_ptr() for _, tensor in tensors.values()]
        self._before = fingerprints([tensor for _, tensor in tensors.values()], device) if tensors else None
        self._comparison: Comparison | None = None
        self._absent: set[int] = set()  # when they were to be compared
        self._pass_id: int | None = None

    def has_moved(self, cell: Cell) -> bool:
        """As after `weight.data = other`, when eager's backward may still read the old data."""
        if cell.watch is None or cell.watch.position is None or type(cell.tensor) is not nn.Parameter:
            return False
        return cell.tensor.data_ptr() != self._addresses[cell.watch.position]

    def rely_on(
        self,
        cells: Iterable[Cell],
        reader: str,
        begin: Callable[[Tensor, list[Tensor]], Comparison],
        wait: bool,
    ) -> None:
        found = (cell.watch.position for cell in cells if cell.watch is not None and not cell.copied)
        positions = [position for position in found if position is not None]
        if not positions:
            return
        if self._comparison is None or self._pass_id != _torch.backward_pass_id():
            self._comparison, self._pass_id = begin(*self._changes()), _torch.backward_pass_id()
        self._comparison.readers.update(dict.fromkeys(set(positions) - self._absent, reader))
        self._comparison.verify(wait)

    def _changes(self) -> tuple[Tensor, list[Tensor]]:
        assert self._before is not None
        stand_in, tensors, self._absent = self._before[:0], [], set()
        for position, refs in enumerate(self._cells):
            cells = (cell for ref in refs if (cell := ref()) is not None and not cell.copied)
            tensor = next((cell.tensor for cell in cells), None)
            # Libraries that shard weights empty a storage until its next use.
            if tensor is None or not tensor.numel() or not tensor.untyped_storage().nbytes():
                self._absent.add(position)
                tensor = stand_in
            tensors.append(tensor)
        with _torch.without_dispatch_modes(), _torch.without_autocast(), torch.no_grad():
            return fingerprints(tensors, self._device) != self._before, tensors
