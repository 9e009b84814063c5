"""Follows a forward's storages: which operation made each, who has read it, and who has written to it."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.device.backends import backend_of, is_host
from tightfit.executor.program import SizedProgram
from tightfit.executor.run import ProgramRun
from tightfit.memory.ledger import Account
from tightfit.tape.activations import Activation, Layout, Life, Maker, View
from tightfit.tape.holding import Holding
from tightfit.tape.operations import SegmentOutputs
from tightfit.tape.roots import Roots
from tightfit.tape.saved import NewNodes, SavedTensor
from tightfit.tape.storages import LiveStorage


class Tape:
    """Counts the step's positions: one for each uncaptured operator, and one for each call of a segment."""

    def __init__(self, account: Account, holding: Holding, replays: bool) -> None:
        """Unless it `replays`, all that it sees stays for backward, and can only be spilled."""
        self.holding, self.replays, self.position = holding, replays, 0
        self.nodes, self.roots = NewNodes(), Roots(account.ledger.device)
        self.reach: Callable[[int], None] | None = (
            None  # is told where backward is; None once forward has ended
        )
        self.in_function = False  # an `autograd.Function` is running
        self.is_hidden = self.has_effects = False  # it has done what the tape cannot follow, or not repeat
        self.touched: dict[LiveStorage, Activation] = {}  # by the kernels of that, and what each held before
        self.returned: dict[int, dict[int, Life]] = {}  # by each program's first position, and then by slot
        self._account, self._backend = account, backend_of(account.ledger.device)
        self._live: dict[int, LiveStorage] = {}
        self._stream = self._current_stream()

    def _current_stream(self) -> torch.Stream | None:
        return self._backend.current_stream() if self._backend.has_streams and self.replays else None

    @property
    def may_replay(self) -> bool:
        """What runs now. Backward would replay it on the wrong stream if that is not forward's own."""
        return self.replays and (self._stream is None or self._current_stream() == self._stream)

    def live(self, tensor: Tensor) -> LiveStorage | None:
        return self._live.get(_torch.storage_id(tensor)) if _torch.has_plain_storage(tensor) else None

    def born_since(self, position: int) -> list[LiveStorage]:
        return [each for each in self._live.values() if each.activation.life.born >= position]

    # Between operators

    def sweep(self) -> None:
        """Take over what the last operator saved, and let go of what the user's code has let go of."""
        for tensor, register, in_python in self.nodes.saved():
            if (live := self.live(tensor)) is not None:
                self._take_over(live, tensor, register, in_python)
        tensor = register = None  # type: ignore[assignment]
        for key in [key for key, live in self._live.items() if live.is_released()]:
            live = self._live.pop(key)
            self.unmark(live)
            live.activation.life.released = self.position
            self.holding.released(live.activation)

    def _take_over(self, live: LiveStorage, tensor: Tensor, register: Any, in_python: bool) -> None:
        assert self.reach is not None
        if not _torch.is_ordinary(tensor) or (in_python and _torch.is_more_than_its_values(tensor)):
            return  # with hooks, its backward would get another object
        self.unmark(live)
        saved = SavedTensor(tensor, live.activation, self.nodes.position, in_python, self.reach)
        register(_HandOver(saved), SavedTensor.unpack)
        live.savers.append(weakref.ref(saved))
        live.notice(tensor)
        self._saved(live.activation, saved.position)
        if not self.may_replay:
            live.activation.pin()
        live.mark()

    def _saved(self, activation: Activation, position: int) -> None:
        life = activation.life
        life.first_saver = position if life.first_saver is None else min(position, life.first_saver)
        self.holding.used(activation, position)

    def close(self) -> None:
        """Forward has ended, or failed."""
        live, self._live, self.reach = list(self._live.values()), {}, None
        self.nodes.skip()
        self.touched.clear()
        for each in live:
            self.unmark(each)
            each.hand_out()
            # A function's backward may write over it, and a replay of earlier code is yet to read it.
            if each.activation.life.is_read_before_function:
                self.make_way(each, is_read=True)
                self.succeed(each, None)
        self.holding.begin_call(sys.maxsize)

    # Around an operator or a program

    @contextlib.contextmanager
    def seeing(self, tensors: Sequence[Tensor]) -> Iterator[list[LiveStorage]]:
        """Around work that declares its writes. What it makes can be added to the list."""
        found = []
        for tensor in tensors:
            if (live := self.live(tensor)) is not None:
                live.notice(tensor)
                self.unmark(live)
                found.append(live)
        try:
            yield found
        finally:
            for live in found:
                live.unmark()
                live.mark(keep_old_bytes=self.in_function)

    def unmark(self, live: LiveStorage) -> None:
        """If its pointer was taken meanwhile, it may hold anything."""
        touched, old_bytes = live.was_touched, live.unmark()
        if touched:
            old = live.activation
            old.held = old.shown = None
            if old_bytes is not None:
                self.holding.hold(old, old_bytes)
            live.volatile = not (self.in_function and live.storage.resizable())
            self.succeed(live, None, for_savers=not self.in_function)
            if self.in_function:
                self.touched.setdefault(live, old)

    def make_way(self, live: LiveStorage, is_read: bool) -> None:
        """Before a write. `is_read`: the writer may be replayed, from the old bytes."""
        old = live.activation
        needed = old.held is not None and (is_read or old.life.first_read is not None)
        old.held = old.shown = None
        if needed:
            self.holding.hold(old, live.copy())

    def succeed(self, live: LiveStorage, maker: Maker | None, for_savers: bool = True) -> Activation:
        """After a write. Plain PyTorch's backward reads the new bytes, or refuses."""
        live.activation.life.released = self.position
        live.activation = self._new(live.storage, maker)
        if for_savers:
            self.redirect_savers(live)
        return live.activation

    def redirect_savers(self, live: LiveStorage) -> None:
        for saved in live.saved():
            if saved.activation is not None:
                saved.activation.life.first_saver, saved.activation = None, live.activation
                self._saved(live.activation, saved.position)

    def _new(self, storage: torch.UntypedStorage, maker: Maker | None) -> Activation:
        nbytes = storage.nbytes() if _torch.device_of(storage) == self._account.ledger.device else 0
        nbytes += self._backend.rounding_bytes([nbytes]) if nbytes else 0
        activation = Activation(storage, nbytes, self.position, maker if nbytes else None)
        self.holding.lives.append(activation.life)
        return activation

    def add(self, tensor: Tensor, maker: Maker | None) -> LiveStorage:
        """A new storage."""
        storage = _torch.storage_of(tensor)
        live = self._live[_torch.id_of_storage(storage)] = LiveStorage(tensor, self._new(storage, maker))
        live.mark()
        if live.volatile or not _torch.is_ordinary(tensor):
            live.activation.pin()
        return live

    # What a replay will read

    def view(self, live: LiveStorage, tensor: Tensor, last_use: int) -> View:
        activation = self._snapshot(live) if live.volatile else live.activation
        if activation.life.first_read is None:
            activation.life.first_read = self.position
        self.holding.used(activation, last_use)
        return View(activation, Layout.of(tensor))

    def _snapshot(self, live: LiveStorage) -> Activation:
        old = None if live.snapshot is None else live.snapshot.held
        # Comparing would make the host wait for a GPU.
        if old is None or not is_host(old.device) or not _torch.same_bytes(old, live.storage):
            live.snapshot = self._new(copy := live.copy(), None)
            live.snapshot.life.released = self.position
            self._account.adopt(copy, self.position)
        assert live.snapshot is not None
        return live.snapshot

    # Programs

    @contextlib.contextmanager
    def around_program(self, program: SizedProgram, inputs: Sequence[Tensor]) -> Iterator[None]:
        with self.seeing(inputs) as seen:
            # A choice could flip if its input came back with other rounding.
            for live in seen if program.needs_bitwise_replay or not self.may_replay else ():
                live.activation.pin()
            for live in filter(
                None, (self.live(inputs[slot]) for slot in program.updated if slot < len(inputs))
            ):
                self.make_way(live, is_read=False)
                self.succeed(live, None)
            yield

    def source_of(self, tensor: Tensor, last_use: int) -> View | None:
        if (live := self.live(tensor)) is None:
            return None
        live.activation.life.feeds_a_program = True
        return self.view(live, tensor, last_use)

    def ran(self, run: ProgramRun, outputs: Mapping[int, Tensor]) -> None:
        program, makers = run.program, dict[int, SegmentOutputs]()
        replayable = self.may_replay and not self.in_function and program.is_replayable
        held: dict[int, list[weakref.ref[Tensor]]] = {}
        for tensor in run.held_in_common():
            held.setdefault(_torch.storage_id(tensor), []).append(weakref.ref(tensor))
        for slot, tensor in outputs.items():
            if self.live(tensor) is None:
                index, owner = program.producer[slot], program.owners[slot]
                call, self.position = run.calls[index](), run.first + program.producer[owner]
                if replayable and call is not None and owner == slot and index not in makers:
                    makers[index] = SegmentOutputs(run, call)
                live = self.add(tensor, maker := makers.get(index) if owner == slot else None)
                live.activation.life.serves_its_program = owner in program.kept_outputs
                self._account.adopt(live.storage, self.position)
                live.sharers = list(
                    {id(ref()): ref for ref in held.get(_torch.storage_id(tensor), ())}.values()
                )
                self.returned.setdefault(run.first, {})[owner] = live.activation.life
                if maker is not None:
                    maker.results.add(slot, live.activation, tensor)
        self.position = run.stop
        self.nodes.skip()

    def own_tensors(self) -> list[int]:
        """The storage of each tensor that is only there to watch it."""
        return [key for key, live in self._live.items() if live.has_handle]


class _HandOver:
    """A pack hook that returns what has been made already. Autograd keeps the hook, so it lets go of that."""

    def __init__(self, saved: SavedTensor) -> None:
        self._saved = [saved]

    def __call__(self, _: Tensor) -> SavedTensor:
        return self._saved.pop()
