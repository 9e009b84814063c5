"""The tensors on a tape, and how one that was dropped is computed again.

References point only upstream: from what backward will read, to the operation that made it, to that one's
inputs. So whatever no backward can reach is freed at once.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from tightfit import _torch
from tightfit.executor.cells import VersionWatch
from tightfit.memory.ledger import Block


class Layout(NamedTuple):
    """How a tensor shows its storage."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    conjugate: bool
    negative: bool

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        place = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return Layout(tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.stride)
        tensor = tensor.conj() if self.conjugate else tensor
        return _torch.negative_view(tensor) if self.negative else tensor


@dataclass(eq=False, slots=True)
class Life:
    """When an activation was made and used, in positions of the step. It outlives the activation."""

    nbytes: int  # on the step's device
    born: int
    last_use: int  # by an operation that may be replayed, or that saved it
    activation: "weakref.ref[Activation]"
    droppable: bool
    is_weight: bool = False  # it is a dequantized weight, which is never held
    released: int | None = None  # from here on the user's code could not reach it
    first_saver: int | None = None  # of the eager operations that saved it
    first_read: int | None = None  # by an operation that may be replayed
    is_read_before_function: bool = False  # and then given to an `autograd.Function`
    feeds_a_program: bool = False
    serves_its_program: bool = False  # the one that made it may hold it too

    @property
    def is_for_backward(self) -> bool:
        """Backward reads it, and not only a replay."""
        return self.feeds_a_program or self.first_saver is not None

    @property
    def is_for_replay(self) -> bool:
        """Nothing else reads it, so it can go once its first reader has been replayed."""
        return self.first_read is not None and not (self.is_for_backward or self.serves_its_program)


Storages = Mapping["Activation", UntypedStorage]


class Maker(Protocol):
    """Something on the tape that can run again."""

    position: int

    @property
    def inputs(self) -> Collection["Activation"]: ...

    def replay(self, given: Storages, spare: Collection["Activation"]) -> Storages:
        """Returns those of its results that are still alive. It may write over the `spare` inputs."""


class Activation:
    """What one storage holds from one write to the next. Without a maker it cannot be dropped."""

    __slots__ = ("__weakref__", "block", "held", "life", "maker", "shown", "watches")

    def __init__(self, storage: UntypedStorage, nbytes: int, born: int, maker: Maker | None) -> None:
        self.life = Life(nbytes, born, born, weakref.ref(self), maker is not None)
        self.maker = maker
        self.held: UntypedStorage | None = None if maker else storage
        self.shown: weakref.ref[UntypedStorage] | None = weakref.ref(storage)  # others may keep it alive
        self.watches: Collection[VersionWatch] = ()  # if the caller could still reach it after forward
        self.block: Block | None = None  # once it has been offloaded

    def present(self) -> UntypedStorage | None:
        """Its storage, which may be offloaded."""
        return None if self.shown is None else self.shown()

    def hold(self, storage: UntypedStorage | None = None) -> None:
        """Hold it where it is, or in another storage that has the same bytes."""
        if storage is not None:
            self.shown, self.watches, self.block = weakref.ref(storage), (), None
        self.held = self.present()

    def pin(self) -> None:
        self.hold()
        self.maker, self.life.droppable, self.life.is_weight = None, False, False

    def drop(self) -> None:
        if self.maker is not None:
            self.held = None

    @property
    def is_changed(self) -> bool:
        return any(watch.changed for watch in self.watches)

    def at_hand(self) -> UntypedStorage | None:
        """None if it must be computed again."""
        if self.is_changed and self.maker is None:
            raise RuntimeError(
                "fit: backward recomputes uncaptured code from a tensor that forward handed out, which was "
                "modified by an inplace operation after forward; change it after backward, or change a copy"
            )
        storage = None if self.is_changed else self.present()
        if storage is not None and self.block is not None:
            self.block.fetch()
        return storage


class View(NamedTuple):
    """A tensor on the tape."""

    activation: Activation
    layout: Layout

    def __call__(self) -> Tensor:
        with _torch.without_dispatch_modes(), _torch.uninfluenced():
            return self.layout.on(rebuilt([self.activation])[self.activation])


def rebuilt(targets: Collection[Activation]) -> Storages:
    """Their storages. What is missing is computed again from whatever is at hand, in forward's order."""
    found, makers = _sources(targets)
    given, wanted = set(found), set(targets)
    uses = Counter(activation for maker in makers for activation in maker.inputs)
    for maker in sorted(makers, key=lambda maker: maker.position):
        inputs = maker.inputs
        uses.subtract(inputs)
        spent = [each for each in inputs if not uses[each] and each not in wanted]
        made = maker.replay(found, [each for each in spent if each not in given])
        found.update(
            (each, made[each]) for each in made if each not in found and (uses[each] or each in wanted)
        )
        del made
        for activation in spent:
            del found[activation]
    return found


def _sources(targets: Iterable[Activation]) -> tuple[dict[Activation, UntypedStorage], set[Maker]]:
    found: dict[Activation, UntypedStorage] = {}
    makers: set[Maker] = set()
    waiting = list(targets)
    while waiting:
        activation = waiting.pop()
        if (storage := activation.at_hand()) is not None:
            found[activation] = storage
        elif activation.maker not in makers:
            assert activation.maker is not None
            makers.add(activation.maker)
            waiting += activation.maker.inputs
    return found, makers
