"""How much of the budget a step has to itself."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tightfit.device.sizes import parse_size
from tightfit.runtime.residents import Residents
from tightfit.runtime.script import TO_THE_END, Hold, Leaf
from tightfit.runtime.wrappers import Wrapping


@dataclass(frozen=True)
class Budget:
    """As the user gave it. With none of these set, it is what the device has free."""

    nbytes: int | None = None
    share: float | None = None
    least: bool = False

    @staticmethod
    def parse(budget: object, argument: str = "budget") -> "Budget":
        text = budget.strip().lower() if isinstance(budget, str) else None
        if budget is None or (text == "min" and argument == "budget"):
            return Budget(least=text == "min")
        if text is None or not text.endswith("%"):
            return Budget(nbytes=parse_size(budget, f"fit: {argument}"))
        number = text[:-1].strip()
        if not number.replace(".", "", 1).isdecimal() or not 0 < float(number) <= 100:
            raise ValueError(
                f'fit: {argument}={budget!r} must be above 0% and at most 100% of the memory, as in "80%"'
            )
        return Budget(share=float(number) / 100)

    @property
    def given(self) -> bool:
        return self != Budget()


@dataclass(frozen=True)
class Room:
    budget: int
    residents: Residents
    loose_bytes: int  # outputs of earlier forwards that are still held
    rival_bytes: int  # what other forwards in flight keep for their backward
    pool_bytes: int  # of CUDA graphs
    margin_bytes: int
    wrapping: Wrapping
    host_bytes: int | None  # for all that is offloaded to host memory; None if nothing goes there
    out_of_memory: str  # the words by which other libraries know a shortage on this device

    @property
    def fixed_bytes(self) -> int:
        return self.residents.total + self.rival_bytes + self.pool_bytes + self.margin_bytes

    @property
    def free_bytes(self) -> int:
        return self.budget - self.fixed_bytes - self.loose_bytes

    def gradients(
        self, leaves: Collection[Leaf], detained: bool, waiting: Collection[int] = ()
    ) -> Iterator[Hold]:
        """`detained`: a whole gradient will not go into `.grad` at once.

        `waiting`: ids of those that exist.
        """
        yield from self.wrapping.holds
        leaving = set(self.wrapping.leaving)
        for footprint, ids in self.residents.sharded:
            yield Hold(footprint.backward_bytes, 0, TO_THE_END)
            leaving.update(ids if footprint.gradients_leave else ())
        for leaf in leaves:
            tensor = leaf.tensor()
            if tensor is None:  # an input that is new each step
                yield Hold(leaf.nbytes, 0, leaf.stop)
            elif id(tensor) not in waiting:
                stays = detained or (tensor.grad is None and id(tensor) not in leaving)
                yield Hold(leaf.nbytes, 0 if stays else leaf.start, leaf.stop)

    def step_bytes(self, leaves: Collection[Leaf]) -> int:
        """The peak during a sharded optimizer's step, which the budget covers too. 0 without one."""
        residents = self.residents
        if not residents.sharded:
            return 0
        leaving = {
            found for footprint, ids in residents.sharded if footprint.gradients_leave for found in ids
        }
        tensors = [(leaf.tensor(), leaf.nbytes) for leaf in leaves]
        new = sum(
            n
            for tensor, n in tensors
            if tensor is not None and tensor.grad is None and id(tensor) not in leaving
        )
        new += sum(footprint.new_shard_bytes for footprint, _ in residents.sharded)
        growth = sum(f.settled_bytes - f.resident_bytes + f.step_bytes for f, _ in residents.sharded)
        return residents.total - residents.foreseen + new + growth + self.pool_bytes + self.margin_bytes
