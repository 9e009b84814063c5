"""Which of a program's tensors each of its segment calls makes, reads and may free."""

import itertools
from collections.abc import Sequence

from tightfit.capture.programs import Program, Site
from tightfit.device.backends import main_device
from tightfit.variants.library import Menu


class ProgramSlots:
    """A program's tensors, numbered as slots. Its inputs come first, and are called roots.

    Slots that share a storage form a family, which goes by its first slot, the owner.
    """

    def __init__(self, program: Program, menus: Sequence[Menu]) -> None:
        self.program, self.sites, self.menus = program, program.sites, menus
        self.name = " .. ".join(dict.fromkeys((self.sites[0].name, self.sites[-1].name)))
        self.roots = len(program.inputs)
        self.owners = program.owners
        self.producer = {slot: index for index, site in enumerate(self.sites) for slot in site.outputs}
        sizes = (zip(site.outputs, menu.output_bytes, strict=True) for site, menu in self._both())
        self.nbytes = dict(itertools.chain.from_iterable(sizes))
        reads = [(slot, index) for index, site in enumerate(self.sites) for slot in site.inputs]
        self.first_reader = dict(reversed(reads))
        self.last_uses: list[list[int]] = [[] for _ in self.sites]  # of the slots that sites return
        users = {slot: i for i, site in enumerate(self.sites) for slot in site.inputs + site.outputs}
        for slot, index in users.items():
            if slot >= self.roots:
                self.last_uses[index].append(slot)
        self.families: dict[int, list[int]] = {}
        for slot, owner in enumerate(self.owners):
            self.families.setdefault(owner, []).append(slot)
        self.family_last_reader = {self.owners[slot]: index for slot, index in reads}
        self.shared = {self.owners[slot] for slot in program.outputs}  # families that it returns
        common = self.shared.union(range(self.roots))
        self.common_slots = [slot for slot in self.producer if self.owners[slot] in common]
        # For each site, the families of ours that it is the last to read.
        self.finishes: list[list[int]] = [[] for _ in self.sites]
        for owner, index in self.family_last_reader.items():
            if owner >= self.roots:
                self.finishes[index].append(owner)
        # Leading sites without a backward, such as a frozen trunk, keep only what later sites read.
        trains = [bool(menu.traits.differentiable_inputs) for menu in menus]
        self.inert = [*trains, True].index(True)
        self.gradient_readers: dict[int, list[int]] = {}
        for index, (site, menu) in enumerate(self._both()):
            for position in menu.traits.differentiable_inputs:
                self.gradient_readers.setdefault(site.inputs[position], []).append(index)
        self.updated = {site.inputs[i] for site, menu in self._both() for i in menu.traits.updated_inputs}
        self.quietly_updated = {site.inputs[i] for site, m in self._both() for i in m.traits.quiet_updates}
        self.statistics = {site.inputs[i] for site, menu in self._both() for i in menu.traits.statistics}
        self.eager_reads = {  # the families that plain PyTorch's backward would read
            self.owners[slot]
            for site, menu in self._both()
            for number, slot in enumerate(site.inputs + site.outputs)
            if any(number in each for each in menu.traits.eager_reads)
        }
        self._saved_outputs = {
            self.owners[site.outputs[position]]
            for site, menu in self._both()
            for variant in menu.variants
            for position in variant.saved_outputs
        }
        self.kept_outputs = self._saved_outputs.union(self.family_last_reader)  # families that it may hold
        self.freed = self._freed_inputs()
        self.device = main_device(menu.device for menu in self.menus)
        # A replay must then give the very same bits, so each call keeps to the variant that it first ran.
        self.needs_bitwise_replay = any(menu.traits.needs_bitwise_replay for menu in self.menus)
        self.is_replayable = all(menu.traits.replayable for menu in self.menus)
        self.marked = any(site.marked for site in self.sites)

    def _both(self) -> list[tuple[Site, Menu]]:
        return list(zip(self.sites, self.menus, strict=True))

    def _freed_inputs(self) -> list[tuple[int, ...]]:
        """For each site, the inputs that it may free as its backward goes: nothing after it needs them."""
        saved = self._saved_outputs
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
