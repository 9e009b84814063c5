"""Finds the largest batch that fits in few trials, since each is a forward."""

from collections.abc import Callable

# Whether a batch fits, and the least bytes that it needs. If it does not fit, they may be too few.
Trial = Callable[[int], tuple[bool, int]]
MOST = 1 << 16
_GROWTH = 8  # the most that one trial exceeds the largest known to fit


def largest_batch(trial: Trial, budget: int, first: int, result: tuple[bool, int]) -> int:
    """`result` is the trial of `first`. Returns 0 if none fits, and at most `MOST`.

    Need is nearly linear in the batch, so guesses interpolate; every third one halves what is left.
    A batch of 1 has a graph of its own, so it is tried last.
    """
    needs = {first: result[1]}
    low, high = (first, max(first, MOST) + 1) if result[0] else (0, first)
    while high - low > 1:
        if low and high in needs and needs[high] > needs[low] and len(needs) % 3:
            guess = low + (high - low) * (budget - needs[low]) // (needs[high] - needs[low])
        else:
            guess = (low + high) // 2 if high in needs else low * _GROWTH
        guess = min(max(guess, low + 1, 2), high - 1)
        fits, needs[guess] = trial(guess)
        low, high = (guess, high) if fits else (low, guess)
    return low
