"""The equation of each first-stage instruction."""

import hlo

Labels = dict[hlo.Instance, int]
"""By instruction at a call site: its equation. One that has none is left out."""


def labels_by_id(entry: hlo.CallSite, labels: Labels) -> dict[str, int]:
    """A reducer that several reductions share has one id, and keeps the first one's equation."""
    return {
        instance.id: labels[instance]
        for site in entry.walk()
        for instance in site.instances()
        if instance in labels
    }
