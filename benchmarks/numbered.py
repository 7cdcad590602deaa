"""An environment whose every row says what it should be, and the check of the soak's items."""

import gymnasium
import numpy as np

import trajectory_tools as tt

GAMMA = 0.5
VIEWS = (
    tt.Windows(4),
    tt.Transitions(3, GAMMA, history=2),
    tt.Episodes(),
    tt.Steps(2),
    tt.Windows(2, goal=tt.Goal("future"), returns=1.0),
)
_PICTURES = np.random.default_rng(0).integers(256, size=(97, 32, 4), dtype=np.uint8).repeat(8, 2)


def _length(copy, episode):
    return 1 + (7 * copy + 13 * episode) % 40


def _frames(places: np.ndarray) -> np.ndarray:
    """A picture that compresses, with its place written in the corner."""
    frames = _PICTURES.take(places.sum(axis=-1) % len(_PICTURES), axis=0)
    frames[..., 0, :12] = np.ascontiguousarray(places, np.int32).view(np.uint8)
    return frames


class Numbered(gymnasium.Env):
    """Observes (copy, episode, step), earns its step's number, and terminates every other time."""

    observation_space = gymnasium.spaces.Dict(
        place=gymnasium.spaces.Box(0, 2**31 - 1, (3,), np.int32),
        frame=gymnasium.spaces.Box(0, 255, _PICTURES.shape[1:], np.uint8),
    )
    action_space = gymnasium.spaces.Discrete(2)

    def _observe(self):
        place = np.array(self.at, np.int32)
        return {"place": place, "frame": _frames(place)}

    def reset(self, seed=None, options=None):
        self.at = [self.at[0], self.at[1] + 1, 0] if seed is None else [seed % 10**6, 0, 0]
        return self._observe(), {}

    def step(self, action):
        self.at[2] += 1
        copy, episode, step = self.at
        over = step == _length(copy, episode)
        return self._observe(), float(step), over and episode % 2 == 0, over, {}


def _expected(view, anchor, width):
    """Places, rewards and mask, worked out from each item's anchor alone."""
    copy, episode, step = anchor.T[..., None]
    end = _length(copy, episode)

    def seen(steps):
        return np.stack(np.broadcast_arrays(copy, episode, np.clip(steps, 0, end)), axis=-1)

    if isinstance(view, tt.Transitions):
        ahead, past = np.arange(3), np.arange(-1, 1)
        reward = ((step + ahead + 1) * GAMMA**ahead * (step + ahead < end)).sum(axis=1)
        pair = [seen(step + past), seen(np.minimum(step + 3, end) + past)]
        return np.concatenate(pair, axis=1), reward, (step < end)[:, 0]
    first = step - (width - 1) if isinstance(view, tt.Windows) else step
    steps = first + np.arange(width)
    return seen(steps), (np.maximum(steps, 0) + 1) * (steps < end), (steps >= 0) & (steps <= end)


def _verify_future(anchor, info):
    copy, episode, step = anchor.T
    end, distance = _length(copy, episode), np.asarray(info.goal_distance)
    goal = np.stack([copy, episode, step + distance], axis=1)
    np.testing.assert_array_equal((distance >= 1) & (step + distance <= end), True)
    np.testing.assert_array_equal(info.goal["place"], goal)
    np.testing.assert_array_equal(info.goal["frame"], _frames(goal))
    np.testing.assert_array_equal(info.returns[:, -1], (end - step) * (end + step + 1) / 2)


def verify(view, items, info) -> int:
    """Raises on a wrong item. Returns how many there were."""
    if isinstance(view, tt.Transitions):
        before, after = items.time_step.observation, items.next_time_step.observation
        seen = {name: np.concatenate([before[name], after[name]], axis=1) for name in before}
        reward, column = items.next_time_step.reward, 1
    else:
        seen = {name: np.asarray(leaf) for name, leaf in items.observation.items()}
        reward, column = items.reward, -1 if isinstance(view, tt.Windows) else 0
    anchor = seen["place"][:, column]
    places, rewards, mask = _expected(view, anchor, seen["place"].shape[1])
    pairs = (seen["place"], places), (seen["frame"], _frames(places))
    for found, wanted in (*pairs, (reward, rewards), (info.mask, mask)):
        if not np.array_equal(found, wanted):
            raise AssertionError(f"a wrong item from {view}")
    if view.waits_for_end:
        _verify_future(anchor, info)
    return len(anchor)
