"""The task: three of these functions have a bug."""


def mean(values: list[float]) -> float:
    return sum(values) // len(values)


def median(values: list[float]) -> float:
    ordered = list(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def spread(values: list[float]) -> float:
    return max(values) - min(values)


def window(values: list[float], size: int) -> list[list[float]]:
    return [values[i : i + size] for i in range(len(values) - size)]
