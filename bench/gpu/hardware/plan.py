"""What every job needs to know. A job's name is its fields, joined by colons."""

from dataclasses import dataclass
from pathlib import Path

# In the order to run them.
TARGETS = ("sm_90a", "sm_80")


@dataclass(frozen=True)
class Plan:
    bundle: Path
    capability: int
    lengths: list[int]
    runs: int
    is_rehearsal: bool

    @property
    def targets(self) -> tuple[str, ...]:
        """Those that this GPU can run."""
        return TARGETS if self.capability == 90 else TARGETS[1:]

    @property
    def batch(self) -> str:
        """The sequences and tokens at which the blocks' goals are set."""
        return f"2x{self.lengths[0]}" if self.is_rehearsal else "8x2048"

    @property
    def torch_device(self) -> str:
        """The emulator cannot load PyTorch's kernels."""
        return "cpu" if self.is_rehearsal else "cuda"
