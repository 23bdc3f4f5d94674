"""Prints results as Markdown tables, a row as soon as it is known."""

from statistics import median


def table(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def number(value):
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.{1 if value >= 3 else 2}f}"


def spread(values):
    """The median, then the lowest and the highest."""
    return number(median(values)) + (f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else "")


def ratios(ours, theirs):
    """Each round's own ratio, so that a slow minute of the machine cancels out."""
    return spread([one / other for one, other in zip(ours, theirs, strict=True)])
