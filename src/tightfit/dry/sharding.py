"""What `shard` would hold on the fullest of some ranks, from its own accounts and with no process group."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tightfit.device.backends import is_host
from tightfit.device.sizes import parse_size
from tightfit.dry.machine import Machine
from tightfit.zero.collectives import Team
from tightfit.zero.footprint import Accountant, Footprint
from tightfit.zero.kinds import classify
from tightfit.zero.local import LocalGradients
from tightfit.zero.optimizer import ShardedOptimizer, shard
from tightfit.zero.partition import Partition
from tightfit.zero.reducer import Reducer
from tightfit.zero.roster import Roster
from tightfit.zero.share import Share

_DEFAULTS = shard.__kwdefaults__ or {}


@dataclass(frozen=True)
class _ImaginedGroup:
    """Stands in for a process group, and only tells a rank and a size."""

    number: int
    count: int

    def rank(self) -> int:
        return self.number

    def size(self) -> int:
        return self.count


class ImaginedShards(ShardedOptimizer):
    """It only answers the governor's question about memory, and cannot step."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, ranks: int, machine: Machine) -> None:
        vars(self)["_wrapped"] = optimizer
        roster, kind = Roster(model, optimizer.param_groups), classify(optimizer, _DEFAULTS["layout"], False)
        partition = Partition(kind.layout, ranks, parse_size(_DEFAULTS["bucket_size"], "bucket_size"))
        bundles = partition.add(roster.admit(roster.newcomers(optimizer.param_groups)))
        owned = [0] * ranks
        for bucket in (bucket for bundle in bundles for bucket in bundle.buckets):
            for rank, parts in enumerate(bucket.parts):
                owned[rank] += sum(part.size for part in parts)
        group: Any = _ImaginedGroup(owned.index(max(owned)), ranks) if ranks > 1 else None
        team = Team(roster.device, group, native=not is_host(machine.device))
        share = Share(optimizer, team.rank, None)
        share.add(bundles, self._groups_by_param())
        reducer = (
            Reducer(team, roster.names, _DEFAULTS["stage"], _DEFAULTS["overlap"])
            if ranks > 1
            else LocalGradients(roster.names)
        )
        reducer.add(bundles)
        self._foreseen = Accountant(team, kind, partition, share, reducer).footprint(optimizer.param_groups)

    def _footprint(self) -> Footprint:
        return self._foreseen
