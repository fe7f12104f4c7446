"""Large numbers, in three digits and a decimal prefix."""


def _scaled(value: float, units: tuple[str, ...]) -> str:
    power = sum(value >= 999.5 * 1000**k for k in range(len(units) - 1))
    return f"{value / 1000**power:.3g}{units[power]}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, (" B", " kB", " MB", " GB", " TB", " PB"))


def count(value: float) -> str:
    return _scaled(value, ("", "k", "M", "B", "T"))
