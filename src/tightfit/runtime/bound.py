"""A program at fixed sizes: all that running and planning it needs, worked out once."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from tightfit._torch.symbols import evaluate
from tightfit.capture.ops import Expr, same_layout
from tightfit.capture.programs import Program, Site
from tightfit.device.backends import backend_of, main_device
from tightfit.device.progress import say
from tightfit.planner.chain import Call, Chain, Group, Offload, Option, Value, fastest_option
from tightfit.planner.simulate import simulate
from tightfit.variants.joint import Untraceable
from tightfit.variants.library import Library, Menu


class SiteUntraceable(Exception):
    def __init__(self, site: Site, reason: str) -> None:
        self.site, self.reason = site, reason


class Bound:
    """Slots that share a storage form a family, which goes by its first slot, the owner."""

    def __init__(self, program: Program, sizes: Mapping[Expr, int], library: Library) -> None:
        self.program, self.sizes, self.sites = program, dict(sizes), program.sites
        self.menus: list[Menu] = []
        new = {site.segment for site in self.sites if not library.has_traced(site.segment)}
        for site in self.sites:
            if new and not library.has_traced(site.segment):
                number = 1 + sum(map(library.has_traced, new))
                say("compiling segment %d of %d: %s", number, len(new), site.name)
            try:
                self.menus.append(
                    library.menu(site.segment, tuple(sizes[symbol] for symbol in site.symbols), site.tiling)
                )
            except Untraceable as error:
                raise SiteUntraceable(site, str(error)) from error
        self.roots = len(program.inputs)
        self.owners = program.owners
        self.producer = {slot: index for index, site in enumerate(self.sites) for slot in site.outputs}
        self.nbytes = {
            s: n for site, m in self._both() for s, n in zip(site.outputs, m.output_bytes, strict=True)
        }
        self.first_reader = {
            slot: i for i, site in reversed(list(enumerate(self.sites))) for slot in site.inputs
        }
        self.last_uses: list[list[int]] = [[] for _ in self.sites]  # of the slots that sites return
        users = {slot: i for i, site in enumerate(self.sites) for slot in site.inputs + site.outputs}
        for slot, index in users.items():
            if slot >= self.roots:
                self.last_uses[index].append(slot)
        self.families: dict[int, list[int]] = {}
        for slot, owner in enumerate(self.owners):
            self.families.setdefault(owner, []).append(slot)
        self.family_last_reader = {
            self.owners[slot]: i for i, site in enumerate(self.sites) for slot in site.inputs
        }
        self.shared = {self.owners[slot] for slot in program.outputs}
        common = self.shared.union(range(self.roots))
        self.common_slots = [slot for slot in self.producer if self.owners[slot] in common]
        # For each site, the families of ours that it is the last to read.
        self.finishes: list[list[int]] = [[] for _ in self.sites]
        for owner, index in self.family_last_reader.items():
            if owner >= self.roots:
                self.finishes[index].append(owner)
        # Leading sites without a backward, such as a frozen trunk, keep only what later sites read.
        self.inert = sum(
            1 for _ in itertools.takewhile(lambda m: not m.traits.differentiable_inputs, self.menus)
        )
        self.gradient_readers: dict[int, list[int]] = {}
        for index, (site, menu) in enumerate(self._both()):
            for position in menu.traits.differentiable_inputs:
                self.gradient_readers.setdefault(site.inputs[position], []).append(index)
        self.updated = {site.inputs[i] for site, menu in self._both() for i in menu.traits.updated_inputs}
        self.eager_reads = {
            self.owners[site.inputs[number]]
            for site, menu in self._both()
            for number in frozenset().union(*menu.traits.eager_reads)
            if number < len(site.inputs)
        }
        self.freed = self._freed_inputs()
        self.device = main_device(menu.device for menu in self.menus)
        # A replay must then give the very same bits, so each call keeps to the variant that it first ran.
        self.delicate = any(menu.traits.delicate for menu in self.menus)
        # Each call then dies in its own backward, and with the first reader of an input goes that input.
        self.is_simple_chain = len(program.outputs) == 1 and all(len(s.outputs) == 1 for s in self.sites)
        self.is_simple_chain &= (
            all(menu.traits.differentiable_inputs for menu in self.menus) and not self.updated
        )
        self.marked = any(site.marked for site in self.sites)

    def _both(self) -> list[tuple[Site, Menu]]:
        return list(zip(self.sites, self.menus, strict=True))

    def _freed_inputs(self) -> list[tuple[int, ...]]:
        """For each site, the inputs that it may free as its backward goes: nothing after it needs them."""
        saved = {
            self.owners[site.outputs[position]]
            for site, menu in self._both()
            for variant in menu.variants
            for position in variant.saved_outputs
        }
        return [
            tuple(
                position
                for position, slot in enumerate(site.inputs)
                if slot >= self.roots and slot not in saved and self.families[self.owners[slot]] == [slot]
                if self.first_reader[slot] == index and self.menus[self.producer[slot]].traits.replayable
            )
            for index, site in enumerate(self.sites)
        ]

    def is_transient(self, owner: int) -> bool:
        return self.family_last_reader.get(owner, self.inert) < self.inert

    @cached_property
    def shared_bytes(self) -> int:
        return sum(self.nbytes[owner] for owner in self.shared if owner >= self.roots)

    @cached_property
    def name(self) -> str:
        return " .. ".join(dict.fromkeys((self.sites[0].name, self.sites[-1].name)))

    @cached_property
    def gradients_made_bytes(self) -> list[int]:
        """Before each site's backward: the gradients of the program's inputs that later sites have made."""
        made = [0] * len(self.sites)
        for slot, readers in self.gradient_readers.items():
            if slot < self.roots and readers[-1]:
                made[readers[-1] - 1] += self._root_bytes(slot)
        return list(itertools.accumulate(reversed(made)))[::-1]

    @cached_property
    def gradient_bytes(self) -> int:
        return sum(self._root_bytes(slot) for slot in self.gradient_readers if slot < self.roots)

    def _root_bytes(self, slot: int) -> int:
        spec = self.program.inputs[slot].spec
        assert spec is not None
        return int(evaluate(spec.nbytes, self.sizes))

    @cached_property
    def quietly_updated(self) -> set[int]:
        return {site.inputs[position] for site, m in self._both() for position in m.traits.quiet_updates}

    @cached_property
    def eagerly_saved_outputs(self) -> set[int]:
        return {
            slot
            for site, menu in self._both()
            for number, slot in enumerate(site.outputs, len(site.inputs))
            if slot in self.program.outputs and any(number in reads for reads in menu.traits.eager_reads)
        }

    @cached_property
    def _tangent_bytes(self) -> list[int]:
        """During each site's backward: the gradients of our own tensors that are waiting or in use."""
        totals = [0] * len(self.sites)
        for index, (site, menu) in enumerate(self._both()):
            for position, spec in zip(menu.traits.differentiable_outputs, menu.tangents, strict=True):
                slot, readers = site.outputs[position], self.gradient_readers.get(site.outputs[position], [])
                for waiting in range(index, max(readers, default=index)):
                    totals[waiting] += spec.nbytes
                given = [self._gradient_stride(reader, slot) for reader in readers]
                if any(not same_layout(spec.shape, spec.stride, stride) for stride in given):
                    totals[index] += spec.nbytes
        return totals

    def _gradient_stride(self, reader: int, slot: int) -> tuple[int, ...]:
        menu = self.menus[reader]
        position = menu.traits.differentiable_inputs.index(self.sites[reader].inputs.index(slot))
        return menu.variants[-1].gradient_strides[position]

    def calls(
        self,
        first: int,
        pinned: Collection[int],
        given_up: Collection[int],
        forward_bytes: int,
        backward_bytes: list[int],
    ) -> list[Call]:
        """The planner's view. `pinned` families are held outside, so the bytes given here include them."""
        backward = [given + own for given, own in zip(backward_bytes, self._tangent_bytes, strict=True)]
        # Forward may have to run again when backward arrives, on top of what that holds.
        first_pass, again = forward_bytes, backward[-1]
        calls, rounding = [], backend_of(self.device).rounding_bytes
        for index, (site, menu) in enumerate(self._both()):
            owned = [slot for slot in site.outputs if self.owners[slot] == slot]
            values = {
                slot: Value(
                    self.nbytes[slot] + rounding([self.nbytes[slot]]),
                    first + self.family_last_reader[slot],
                    slot in self.shared,
                )
                for slot in owned
                if slot in self.family_last_reader and slot not in pinned and not self.is_transient(slot)
            }
            freed = [position for position in self.freed[index] if site.inputs[position] not in pinned]
            freed += [
                p
                for p, slot in enumerate(site.inputs)
                if slot in given_up and self.first_reader[slot] == index
            ]
            options = []
            for variant in menu.variants:
                option = variant.option(freed)
                extra = {self.owners[site.outputs[position]] for position in variant.saved_outputs}
                unvalued = sum(self.nbytes[slot] for slot in extra.intersection(owned) - values.keys())
                unvalued += rounding(variant.saved_sizes)
                options.append(
                    replace(option, saved_bytes=option.saved_bytes + unvalued) if unvalued else option
                )
            replayable = self._replayable(index)
            base = max(first_pass, again)
            calls.append(
                Call(
                    site.name,
                    tuple(options),
                    tuple(values.values()),
                    base,
                    backward[index],
                    replayable,
                    index > 0,
                    self.delicate,
                )
            )
            copies = menu.updated_bytes
            passing = sum(
                self.nbytes[slot] for slot in owned if self.is_transient(slot) and slot not in self.shared
            )
            passing -= sum(
                self.nbytes[o] for o in self.finishes[index] if self.is_transient(o) and o not in self.shared
            )
            first_pass += copies + passing + sum(self.nbytes[slot] for slot in owned if slot in self.shared)
            again += passing + sum(
                self.nbytes[slot] for slot in owned if slot in self.shared and slot not in pinned
            )
        return calls

    @cached_property
    def least_forward_bytes(self) -> int:
        calls = self.calls(0, (), (), 0, [-(1 << 60)] * len(self.sites))
        chain = Chain(tuple(replace(call, backward_base=-(1 << 60)) for call in calls))
        return simulate(chain, tuple(self.keeping_nothing())).peak_bytes

    def keeping_nothing(self) -> list[Group]:
        """For a forward that has no plan: spans as long as they can be."""
        groups: list[Group] = []
        for replayable, members in itertools.groupby(range(len(self.sites)), self._replayable):
            indices = list(members)
            spans = [Group(indices[0], (0,) * len(indices), span=True)]
            groups += spans if replayable else [Group(index, (0,)) for index in indices]
        return groups

    def keeping_all(self) -> list[Group]:
        return [Group(index, (option,)) for index, option in enumerate(self._fastest)]

    def as_marked(self, offload: bool) -> list[Group]:
        """Manual mode: what lies between marks is a span, and what follows the last one is kept."""
        last_mark = max((index for index, site in enumerate(self.sites) if site.marked), default=-1)
        groups: list[Group] = []
        for index, option in enumerate(self._fastest):
            span = index <= last_mark and self._replayable(index)
            option = 0 if span and self.delicate else option
            if span and groups and groups[-1].span and not self.sites[index - 1].marked:
                groups[-1] = replace(groups[-1], options=(*groups[-1].options, option))
            else:
                groups.append(Group(index, (option,), span))
        for position, group in enumerate(groups):
            if offload and group.span and group.stop < len(self.sites):
                how = Offload.OVERLAPPED if self._replayable(group.stop) else Offload.BLOCKING
                groups[position] = replace(group, offload=how)
        return groups

    def _replayable(self, index: int) -> bool:
        return self.menus[index].traits.replayable and index >= self.inert

    @cached_property
    def _fastest(self) -> list[int]:
        def options(menu: Menu) -> tuple[Option, ...]:
            return tuple(variant.option(()) for variant in menu.variants)

        return [fastest_option(Call("", options(menu))) for menu in self.menus]
