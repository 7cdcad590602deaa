import collections

import numpy as np
import optree
import pytest
import tensorflow as tf

from trajectory_tools.schema import metadata, nests
from trajectory_tools.schema.arguments import whole_number

Pair = collections.namedtuple("Pair", "second first")
NEST = {"b": Pair(1, (2, 3)), "a": {"z": 4, "y": ()}}


def test_nests_are_walked_as_tensorflow_and_optree_walk_them():
    paths, leaves = zip(*nests.walk(NEST))
    assert list(leaves) == tf.nest.flatten(NEST) == optree.tree_leaves(NEST) == [4, 1, 2, 3]
    assert [nests.value_at(NEST, path) for path in paths] == list(leaves)
    assert nests.map_with_paths(lambda path, _: nests.value_at(NEST, path), NEST) == NEST


@pytest.mark.parametrize("value", [1000, 1e3, np.int32(1000), np.float32(1000)])
def test_a_whole_number_may_be_written_as_a_float(value):
    found = whole_number("size", value)
    assert (found, type(found)) == (1000, int)


@pytest.mark.parametrize("value", [0, 1.5, True, "3", None, np.inf, np.nan, 2**31])
def test_other_values_are_refused(value):
    with pytest.raises(ValueError, match="size must be a whole number from 1 to 2,147,483,647"):
        whole_number("size", value)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"a": {"dtype": "O", "shape": [], "values": ["AA=="]}}']
)
def test_damaged_metadata_is_a_clear_error(text):
    with pytest.raises(ValueError, match="metadata is damaged"):
        metadata.from_json(text)
