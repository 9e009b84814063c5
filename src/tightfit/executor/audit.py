"""Refuses a backward that would recompute from a weight, buffer or input that changed after forward.

Autograd's version counters miss some writes, so the tensors are fingerprinted. On a GPU the answer arrives
later than the question. The host waits for it in the first step, and then looks at it when it can.
"""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from tightfit import _torch
from tightfit.device.fingerprints import Flags, fingerprints
from tightfit.executor.cells import Cell


class Comparison:
    """Which of some tensors have changed, and which of them backward has recomputed from."""

    def __init__(self, changed: Tensor, tensors: Sequence[Tensor]) -> None:
        self.flags, self.tensors = Flags(changed), [weakref.ref(tensor) for tensor in tensors]
        self.changed: list[bool] | None = None
        self.readers: dict[int, str] = {}  # by the tensor's position, what was recomputed from it


class Audit:
    """Judges a fitted model's comparisons, as their answers arrive."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self.open: list[Comparison] = []

    def name_of(self, tensor: Tensor) -> str:
        module = self._module
        named = () if module is None else (*module.named_parameters(), *module.named_buffers())
        plain = ((name, each) for name, each in named if _torch.has_plain_storage(each))
        same = (name for name, each in plain if _torch.address(each) == _torch.address(tensor))
        return next(same, f"a tensor of shape {list(tensor.shape)}")

    def verify(self, comparison: Comparison, wait: bool, late: bool = False) -> bool:
        """Raises if backward has read a tensor that changed. Returns whether the answer is known."""
        changed = comparison.changed = comparison.changed or comparison.flags.read(wait)
        if changed is None:
            return False
        readers, comparison.readers = comparison.readers, {}
        for position, reader in readers.items():
            if changed[position]:
                tensor = comparison.tensors[position]()
                name = "an input" if tensor is None else self.name_of(tensor)
                raise RuntimeError(
                    f"fit: backward recomputes {reader} from {name}, which was changed after forward, as by "
                    "a fused optimizer's step, a BatchNorm in training mode, or a write through .data or "
                    "NumPy; change it after backward"
                    + (". That was in an earlier backward, whose gradients are wrong" if late else "")
                )
        return True

    def look(self) -> None:
        """Before a forward: verify what has arrived since."""
        while self.open:
            comparison = self.open.pop(0)
            if not self.verify(comparison, wait=False, late=True):
                self.open.insert(0, comparison)
                return


class InputFingerprints:
    """Fingerprints of the tensors that one forward has read, as they were at its end."""

    def __init__(self, cells: Sequence[Cell], device: torch.device, audit: Audit, wait: bool) -> None:
        self._device, self._audit, self._wait = device, audit, wait
        tensors = {id(cell.tensor): cell.tensor for cell in cells if cell.tensor is not None}
        positions = {key: position for position, key in enumerate(tensors)}
        self._cells: list[list[weakref.ref[Cell]]] = [[] for _ in tensors]  # those that show each tensor
        for cell in cells:
            assert cell.watch is not None
            cell.watch.position = position = positions[id(cell.tensor)]
            self._cells[position].append(weakref.ref(cell))
        self._addresses = [tensor.data_ptr() for tensor in tensors.values()]
        self._before = fingerprints(list(tensors.values()), device) if tensors else None
        for watch in (cell.watch for cell in cells if cell.watch and cell.watch.first_print is not None):
            self._before[watch.position] = watch.first_print[0]  # type: ignore[index]
        self._comparison: Comparison | None = None
        self._absent: set[int] = set()  # when they were to be compared
        self._pass_id: int | None = None

    def has_moved(self, cell: Cell) -> bool:
        """As after `weight.data = other`, when eager's backward may still read the old data."""
        if cell.watch is None or cell.watch.position is None or type(cell.tensor) is not nn.Parameter:
            return False
        return cell.tensor.data_ptr() != self._addresses[cell.watch.position]

    def rely_on(self, cells: Iterable[Cell], reader: str) -> None:
        """`reader` is about to be recomputed from these. Raises if they are known to have changed."""
        found = (cell.watch.position for cell in cells if cell.watch is not None and not cell.copied)
        positions = [position for position in found if position is not None]
        if not positions:
            return
        if self._comparison is None or self._pass_id != _torch.backward_pass_id():
            self._comparison, self._pass_id = self._compare(), _torch.backward_pass_id()
            self._audit.open.append(self._comparison)
        self._comparison.readers.update(dict.fromkeys(set(positions) - self._absent, reader))
        self._audit.verify(self._comparison, self._wait)

    def _compare(self) -> Comparison:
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
            changed = fingerprints(tensors, self._device) != self._before
        return Comparison(changed, tensors)
