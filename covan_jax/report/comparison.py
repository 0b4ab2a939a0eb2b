"""A `diff` or a `check` as the page's data."""

from typing import Any

from covan_jax.regression import Comparison


def comparison_data(comparison: Comparison, source: bool) -> dict[str, Any]:
    data = comparison.to_dict()
    if not source:
        for finding in data["findings"]:
            finding["source"] = None
    return data | {"where": comparison.where, "pairs": comparison.equations}
