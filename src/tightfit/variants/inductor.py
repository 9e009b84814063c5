"""The Inductor engine."""


def decompositions() -> dict:
    raise NotImplementedError


class InductorGraph:
    pass
