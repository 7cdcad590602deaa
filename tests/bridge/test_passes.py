"""The tests' short cut past tf.data gives what tf.data does."""

import pytest

import trajectory_tools as tt
from tests import passes, twin

VIEWS = [
    tt.Windows(2),
    tt.Transitions(2, 0.5),
    tt.Episodes(),
    tt.Steps(3),
    tt.Rollouts(3),
    tt.Chunks(2, 3),
    tt.Sequences(3),
]


@pytest.mark.slow
@pytest.mark.parametrize("view", VIEWS, ids=lambda view: type(view).__name__)
def test_the_cursor_gives_the_batches_of_tf_data(view):
    buffer, _, _ = twin.filled(0, capacity=100, lanes=3, ticks=50)
    direct, bridged = (
        passes.batches(buffer, view, 7, tf_data, shuffle=True, seed=0) for tf_data in (False, True)
    )
    assert len(direct) > 1
    twin.assert_same(direct, bridged)
