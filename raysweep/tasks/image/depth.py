"""The schedule by which more blocks of a pretrained backbone become trainable."""

from dataclasses import dataclass
from typing import cast

from raysweep.config.depth import DepthPolicy, DepthStep
from raysweep.config.space import Values


@dataclass(frozen=True, kw_only=True)
class BlockDepthPolicy(DepthPolicy):
    """Proposes the next third of the blocks or, as a cheaper alternative, twice the current number."""

    fields: tuple[str, ...] = ("trainable_blocks",)
    block_count: int

    def list_steps(self, values: Values) -> list[DepthStep]:
        current = self.block_count if values["trainable_blocks"] == "all" else cast(int, values["trainable_blocks"])
        thirds = (self.block_count // 3, 2 * self.block_count // 3, self.block_count)
        depths = [depth for depth in thirds if depth > current][:1]
        depths += [2 * current] if depths and 2 * current < depths[0] else []
        # Lower pretrained blocks often need a smaller learning rate than the last block alone.
        lower_learning_rate: Values = {"learning_rate": float(f"{cast(float, values['learning_rate']) / 3:.3g}")}
        return [
            DepthStep(
                depth={"trainable_blocks": "all" if depth == self.block_count else depth},
                variants=[{}, lower_learning_rate],
            )
            for depth in depths
        ]
