"""The byte ranges that a call's arrays cover. Arrays that overlap share one."""

from __future__ import annotations

from collections.abc import Sequence

from nvdsl.runtime.views import ArrayView

VECTOR_BYTES = 16


def overlapping(ranges: Sequence[tuple[int, int]]) -> list[list[int]]:
    """Groups the positions of ranges that overlap. Both levels are in the order given."""
    groups: list[list[int]] = []
    end = 0
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        low, high = ranges[index]
        if groups and low < end:
            groups[-1].append(index)
        else:
            groups.append([index])
        end = max(end, high)
    return sorted(map(sorted, groups))


def overlap_groups(views: Sequence[ArrayView]) -> list[list[int]]:
    """The same for views. Those on different devices never overlap."""
    bases = [id(view.device) << 64 for view in views]
    return overlapping([(at + v.low, at + v.high) for at, v in zip(bases, views, strict=True)])


class Span:
    """One range of bytes, and the arrays that lie in it, by their position among the arguments."""

    def __init__(self, members: dict[int, ArrayView]) -> None:
        self.members = members
        views = list(members.values())
        self.on_host = views[0].device is None
        self.low = min(view.low for view in views)
        self.start = self.low
        if len(views) > 1 or not self.on_host:
            # Arrays of different types must each keep their alignment.
            self.start -= self.low % VECTOR_BYTES
        self.nbytes = max(view.high for view in views) - self.start

    def offset_of(self, index: int) -> int:
        return self.members[index].address - self.start

    def name(self, names: Sequence[str]) -> str:
        """What reports call its copy on the device."""
        return ", ".join(names[at] for at in self.members)


def spans_of(views: Sequence[ArrayView]) -> list[Span]:
    return [Span({index: views[index] for index in group}) for group in overlap_groups(views)]
