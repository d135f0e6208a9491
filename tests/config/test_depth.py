"""The depths whose activations are cached before the search."""

import pytest

from raysweep import ViTConfig, choice, integer
from raysweep.config.depth import DepthPolicy
from raysweep.config.space import parse_space


@pytest.mark.parametrize(
    ("domain", "expected"), [(integer(1, 12, log=True), set(range(1, 13))), (choice(1, 4, "all"), {1, 4, "all"})]
)
def test_every_searched_depth_is_listed(domain, expected):
    space = parse_space(ViTConfig(trainable_blocks=domain), ViTConfig(), None)
    configs = DepthPolicy(fields=("trainable_blocks",)).list_depth_configs(space)
    assert {space.build_config(values).trainable_blocks for values in configs} == expected
