"""Finds out how much room a scope has at this moment."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tightfit.device.backends import backend_of
from tightfit.runtime.ledger import Ledger
from tightfit.runtime.limits import Staged
from tightfit.runtime.residents import census
from tightfit.runtime.room import Room

if TYPE_CHECKING:
    from tightfit.runtime.recording import Recording
    from tightfit.runtime.scope import Scope


def allocated_bytes(scope: "Scope") -> int | None:
    """None where no allocator keeps count, as in a dry run."""
    return backend_of(scope.ledger.device).allocated_bytes() if scope.fitted.fake_mode is None else None


def _recordings(ledger: Ledger) -> list["Recording"]:
    return [recording for owner in ledger.recordings for recording in owner.kept.values()]


def pool_bytes(ledger: Ledger) -> int:
    return sum(recording.nbytes for recording in _recordings(ledger))


def survey(scope: "Scope", pressed: bool) -> Room:
    ledger, device, rivals = scope.ledger, scope.ledger.device, scope.rivals()
    in_flight = {scope.fitted, *(rival.fitted for rival in rivals if rival.pending)}
    weights = {id(weight): weight for fitted in in_flight for weight in fitted.all_weights()}
    wrapping = scope.fitted.wrapping()
    weights.update((id(weight), weight) for weight in wrapping.weights)
    for key in wrapping.covered:
        ledger.forget(key)
    inputs = [tensor for each in (scope, *rivals) for tensor in each.inputs.values()]
    named = [fitted.options.optimizer for fitted in in_flight if fitted.options.optimizer is not None]
    reached = {key for each in (scope, *rivals) for key in each.notes.leaves}
    elsewhere = wrapping.covered.union(ledger.blocks)
    residents = census(device, weights.values(), inputs, named, elsewhere, reached)
    residents = replace(residents, other=residents.other + wrapping.reserved_bytes)
    rival_bytes, pools = sum(rival.held_bytes for rival in rivals), pool_bytes(ledger)
    counted = residents.total - residents.foreseen + rival_bytes + pools + ledger.block_bytes
    in_use, unseen = allocated_bytes(scope), 0
    if in_use is not None or any(fitted.options.budget.nbytes is None for fitted in in_flight):
        counted += scope.held_bytes  # it takes time to count, and nothing else depends on it
    if in_use is None:
        in_use = counted
    else:
        in_use += sum(recording.idle_bytes for recording in _recordings(ledger))
        # FSDP2's reserve is not in use at every moment, and must last even so.
        unseen = max(0, in_use - counted) if wrapping.covered else in_use - counted
        residents = replace(residents, other=residents.other + unseen)
    budget = min(
        fitted.limit(device).budget_bytes(fitted.options.budget, in_use, pressed) for fitted in in_flight
    )
    limit, host_bytes = scope.fitted.limit(device), None
    staged = Staged(*map(sum, zip(*(each.host_bytes for each, _ in residents.sharded), strict=True)))
    if not limit.backend.is_host:
        scope.fitted.host_limit.check(staged)
    if scope.tier is not None and scope.tier.in_host_memory:
        host_bytes = scope.fitted.offload_bytes(staged, scope.tier)
    return Room(
        budget,
        residents,
        ledger.block_bytes - scope.notes.account.nbytes,
        rival_bytes,
        pools,
        limit.margin_bytes(residents.weights, unseen),
        wrapping,
        host_bytes,
        limit.backend.out_of_memory,
    )
