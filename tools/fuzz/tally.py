"""What a run of many programs found, and what it exercised."""

import collections
from collections.abc import Mapping

from fuzz.check import Outcome


def tally(outcomes: Mapping[int, Outcome]) -> str:
    """`outcomes` is by seed."""
    facts = collections.Counter({"captured": 0, "recomputed": 0})
    failures = collections.defaultdict(list)
    for seed, outcome in sorted(outcomes.items()):
        facts.update(outcome.facts)
        if outcome.failure is not None:
            failures[outcome.failure].append(seed)
    lines = [f"{len(outcomes):6} programs", *(f"{count:6} {fact}" for fact, count in facts.most_common())]
    lines.append(f"{sum(map(len, failures.values())):6} failed")
    lines += [f"{len(seeds):6} {failure} (seeds {_some(seeds)})" for failure, seeds in failures.items()]
    return "\n".join(lines)


def _some(seeds: list[int]) -> str:
    return ", ".join(map(str, seeds[:12])) + (", ..." if len(seeds) > 12 else "")
