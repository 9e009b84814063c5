"""The wrapped optimizer together with those inside it, as in Lookahead and SAM.

Each may have groups and state of its own. All of them must see the same share, and all their state is
sharded and saved.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


class Family:
    """The wrapped optimizer, together with any optimizers inside it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.outer = optimizer
        self.members: dict[str, Optimizer] = {}  # by the prefix of their state's names, such as "base."
        self.busy = False  # shard has called a member, which has not returned yet
        self._find("", optimizer)

    def _find(self, prefix: str, value: object) -> None:
        children: Iterable[tuple[object, object]] = ()
        if isinstance(value, Optimizer):
            if value not in self.members.values():
                self.members[prefix] = value
                children = [item for item in vars(value).items() if item[0] not in ("state", "param_groups")]
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            children = [(index, item) for index, item in enumerate(items) if isinstance(item, Optimizer)]
        for name, child in children:
            self._find(f"{prefix}{name}.", child)

    def states(self) -> dict[str, dict[Any, Any]]:
        """Return the members' `state` by prefix. One that several members share comes once."""
        found: dict[int, tuple[str, dict[Any, Any]]] = {}
        for prefix, member in self.members.items():
            found.setdefault(id(member.state), (prefix, member.state))
        return dict(found.values())

    def groups(self) -> list[dict[str, Any]]:
        return list({id(g): g for member in self.members.values() for g in member.param_groups}.values())

    def state_of(self, key: Tensor) -> dict[str, Any]:
        """Return what all members keep for `key`. The values are live."""
        return {
            f"{prefix}{name}" if prefix else name: value
            for prefix, state in self.states().items()
            for name, value in state.get(key, {}).items()
        }

    def put(self, key: Tensor, values: Mapping[str, Any]) -> None:
        """Make `values`, named as by `state_of`, all that the members keep for `key`."""
        states = self.states()
        for state in states.values():
            state.pop(key, None)
        for name, value in values.items():
            prefix = max(filter(str(name).startswith, states), key=len)
            states[prefix].setdefault(key, {})[name.removeprefix(prefix) if prefix else name] = value

    @contextmanager
    def calling(self) -> Iterator[None]:
        previous, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = previous


class Lineup:
    """Shows the members some stand-ins in place of the `managed` parameters, for one call after another.

    The groups are changed in place, since members share them in ways that cannot all be followed. Every
    call sees the settings as they were before the first, so a counter that is kept there advances once.
    """

    def __init__(self, family: Family, managed: Container[Tensor]) -> None:
        self._family, self._groups = family, family.groups()
        self._original = [dict(group) for group in self._groups]
        self._places: dict[Tensor, list[tuple[int, int]]] = defaultdict(list)
        for number, group in enumerate(self._groups):
            for index, param in enumerate(group["params"]):
                self._places[param].append((number, index))
        self.others = [param for param in self._places if param not in managed]

    @contextmanager
    def showing(self, stand_ins: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
        """`stand_ins` pairs a parameter with what to show for it. They appear in the parameters' order."""
        shown: list[list[tuple[int, Tensor]]] = [[] for _ in self._groups]
        for param, stand_in in stand_ins:
            for number, index in self._places[param]:
                shown[number].append((index, stand_in))
        kept = [dict(group) for group in self._groups]
        for group, original, entries in zip(self._groups, self._original, shown, strict=True):
            entries.sort(key=lambda entry: entry[0])
            _replace(group, original | {"params": [stand_in for _, stand_in in entries]})
            if "param_names" in group:
                group["param_names"] = [original["param_names"][index] for index, _ in entries]
        try:
            with self._family.calling():
                yield
            for group, original, settings in zip(self._groups, self._original, kept, strict=True):
                settings |= {
                    name: value
                    for name, value in group.items()
                    if name not in ("params", "param_names")
                    and (name not in original or value is not original[name])
                }
        finally:
            for group, settings in zip(self._groups, kept, strict=True):
                _replace(group, settings)


def _replace(group: dict[str, Any], contents: dict[str, Any]) -> None:
    group.clear()
    group.update(contents)
