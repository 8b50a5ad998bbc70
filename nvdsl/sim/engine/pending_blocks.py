"""The blocks of a launch that have not started: which start next, and which a cancel gets."""

from __future__ import annotations

from nvdsl.sim.engine.schedules import Schedule

#: Where blocks can be cancelled, one cluster in so many starts, so that a small grid steals too.
_CLUSTERS_PER_START = 3
#: Under a seed, the chance that a cancel fails though blocks are left, as it may on a busy GPU.
_REFUSAL_CHANCE = 0.1


class PendingBlocks:
    def __init__(
        self, blocks: int, cluster_size: int, wave: int, schedule: Schedule, cancellable: bool
    ) -> None:
        self.cluster_size, self.wave, self.schedule = cluster_size, wave, schedule
        self.cancellable = cancellable
        #: The batches of the wave of blocks that fit on the GPU together, and the blocks after it.
        self.batches: list[range] = []
        self.later = range(blocks)

    def __len__(self) -> int:
        return len(self.later) + sum(map(len, self.batches))

    def start(self, batch_size: int, room: int) -> range:
        """The next batch, of at most `room` blocks. It is empty if none can start."""
        if not self.batches and self.later:
            count = self._next_wave()
            self.batches = self.schedule.batches(self.later[:count], batch_size)
            self.later = self.later[count:]
        if not self.batches or room <= 0:
            return range(0)
        blocks = self.batches.pop()
        self.batches += [blocks[room:]] * (len(blocks) > room)
        return blocks[:room]

    def _next_wave(self) -> int:
        if not self.cancellable:
            return self.wave
        clusters = len(self.later) // self.cluster_size
        if self.schedule.seed is None:
            count = -(-clusters // _CLUSTERS_PER_START)
        else:
            count = int(self.schedule.random.integers(clusters)) + 1
        return min(count * self.cluster_size, self.wave)

    def cancel(self) -> int | None:
        """Takes a cluster out of the launch, and gives its first block."""
        size = self.cluster_size
        chance = 1.0 if self.schedule.seed is None else self.schedule.random.random()
        if not (self.cancellable and self.later) or chance < _REFUSAL_CHANCE:
            return None
        if chance < 0.5:
            first, self.later = self.later[-size], self.later[:-size]
        else:
            first, self.later = self.later[0], self.later[size:]
        return first
