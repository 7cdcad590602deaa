"""A slow, obviously right twin of the store and its views, on rows that describe themselves."""

import numpy as np
import optree

import trajectory_tools as tt
from trajectory_tools import datasets

FIRST, MID, LAST = 0, 1, 2


def row(kind, observation, next_kind, reward=0.0, discount=1.0):
    return tt.Trajectory(
        np.int32(kind),
        np.int64(observation),
        np.float32(observation + 0.5),
        (),
        np.int32(next_kind),
        np.float32(reward),
        np.float32(discount),
    )


def stack(rows):
    return optree.tree_map(lambda *leaves: np.stack(leaves), *rows)


def episode(start, rewards, terminated):
    """Rows whose observations count up from `start`."""
    kinds = [FIRST, *[MID] * (len(rewards) - 1), LAST]
    rows = [row(kinds[i], start + i, kinds[i + 1], reward) for i, reward in enumerate(rewards)]
    rows[-1] = rows[-1]._replace(discount=np.float32(not terminated))
    return [*rows, row(LAST, start + len(rewards), FIRST)]


def example(seed=0, **options):
    """The stream of the manual: episode A terminates, and episode B is truncated."""
    buffer = tt.ReplayBuffer(capacity=100, seed=seed, **options)
    for one in episode(10, [1, 2], True) + episode(20, [3, 4, 5], False):
        buffer.add_batch(stack([one]))
    return buffer


def random_stream(random, lane, longest=6, cuts=True):
    """Endless episodes, some cut short. Every observation is unique, and some discounts are 0.5."""
    start = lane * 1_000_000
    while True:
        rewards = random.integers(-4, 5, random.integers(1, longest + 1))
        rows = episode(start, rewards, random.random() < 0.5)
        start += 100
        for t in np.flatnonzero(random.random(len(rows) - 2) < 0.3):
            rows[t] = rows[t]._replace(discount=np.float32(0.5))
        if cuts and len(rows) > 3 and random.random() < 0.15:
            rows = rows[: random.integers(1, len(rows) - 1)]
        yield from rows


def filled(seed, capacity, lanes, ticks, longest=6, cuts=True, **options):
    """A buffer and its twin, given the same random rows."""
    random = np.random.default_rng(seed)
    streams = [random_stream(random, lane, longest, cuts) for lane in range(lanes)]
    buffer, twin = tt.ReplayBuffer(capacity=capacity, seed=seed, **options), Twin(capacity)

    def advance(count):
        for _ in range(count):
            rows = [next(stream) for stream in streams]
            buffer.add_batch(stack(rows))
            twin.log += enumerate(rows)

    advance(ticks)
    return buffer, twin, advance


class Twin:
    def __init__(self, capacity):
        self.capacity, self.log = capacity, []

    def streams(self):
        held = self.log[-self.capacity :]
        return [
            [r for lane, r in held if lane == wanted] for wanted in sorted({a for a, _ in held})
        ]

    def pieces(self):
        """What is held of each episode."""
        for stream in self.streams():
            edges = [i for i, r in enumerate(stream) if i == 0 or r.step_type == FIRST]
            yield from (stream[a:b] for a, b in zip(edges, [*edges[1:], None]))

    def table(self):
        """The length, total reward and ending of each episode, in stream order."""
        newest = [stream[-1] for stream in self.streams()]
        for rows in self.pieces():
            actions = [r for r in rows if r.step_type != LAST]
            if rows[0].step_type != FIRST:
                ending = "cut"
            elif rows[-1].step_type == LAST:
                ending = "truncated" if actions[-1].discount else "terminated"
            else:
                ending = "open" if any(rows[-1] is r for r in newest) else "cut"
            yield len(actions), float(sum(r.reward for r in actions)), ending

    def items(self, view):
        return [plain(item) for item in getattr(self, type(view).__name__.lower())(view)]

    def windows(self, view):
        for rows in self.pieces():
            for t, anchor in enumerate(rows):
                if anchor.step_type != LAST and (past := history(rows, t, view.length, view.pad)):
                    yield stack(past), [t - i >= 0 for i in reversed(range(view.length))]

    def transitions(self, view):
        def seen(rows, t):
            past = stack(history(rows, t, view.history or 1, view.pad)).observation
            return past if view.history else past[0]

        for rows in self.pieces():
            for t, now in enumerate(rows):
                k = min(view.n_step, len(rows) - 1 - t)
                if not k or (k < view.n_step and rows[-1].step_type != LAST):
                    continue
                if not history(rows, t, view.history or 1, view.pad):
                    continue
                gamma, span = view.gamma or 1, rows[t : t + k]
                reward = sum(
                    gamma**i * np.prod([before.discount for before in span[:i]]) * r.reward
                    for i, r in enumerate(span)
                )
                discount = gamma ** (k - 1) * np.prod([r.discount for r in span])
                item = tt.Transition(
                    tt.TimeStep(now.step_type, 0, 0, seen(rows, t)),
                    tt.PolicyStep(now.action, (), ()),
                    tt.TimeStep(rows[t + k].step_type, reward, discount, seen(rows, t + k)),
                )
                yield item, True

    def episodes(self, view):
        for rows in self.pieces():
            if rows[0].step_type == FIRST and rows[-1].step_type == LAST:
                yield padded(rows, view.max_length)

    def steps(self, view):
        for rows in self.pieces():
            has_ended = rows[-1].step_type == LAST
            terminated = has_ended and len(rows) > 1 and rows[-2].discount == 0
            for t, now in enumerate(rows):
                if now.step_type == LAST:
                    continue
                if terminated or t + view.length <= len(rows):
                    yield padded(rows[t : t + view.length], view.length)
                elif has_ended:
                    yield padded(
                        rows[-view.length :], view.length, front=max(view.length - len(rows), 0)
                    )

    def actions(self, behind, ahead):
        """Each action that has these rows around it, as far as its episode goes."""
        for rows in self.pieces():
            for t, now in enumerate(rows):
                has_future = rows[-1].step_type == LAST or t + ahead < len(rows)
                if now.step_type != LAST and history(rows, t, behind + 1, "repeat") and has_future:
                    yield rows, t

    def chunks(self, view):
        for rows, t in self.actions(view.history - 1, view.horizon - 1):
            coming = [r for r in rows[t : t + view.horizon] if r.step_type != LAST]
            missing = view.horizon - len(coming)
            item = tt.Chunk(
                stack(history(rows, t, view.history, view.pad)).observation,
                np.array([r.action for r in coming] + [coming[-1].action] * missing),
                np.array([r.reward for r in coming] + [0] * missing),
                (),
                np.arange(t + 1 - view.history, t + 1) >= 0,
                np.arange(view.horizon) < len(coming),
            )
            yield item, True

    def sequences(self, view):
        for rows, t in self.actions(view.burn_in, view.length - 1):
            if rows[t].observation % 100 % view.stride == 0:  # Episodes start at a round hundred.
                held = rows[max(t - view.burn_in, 0) : t + view.length]
                yield padded(held, view.burn_in + view.length, front=max(view.burn_in - t, 0))

    def rollouts(self, view):
        for rows in self.streams():
            start = 0
            for t in range(len(rows) - view.length + 1):
                if t and rows[t - 1].next_step_type != rows[t].step_type:
                    start = t
                part = rows[t : t + view.length]
                is_unbroken = all(a.next_step_type == b.step_type for a, b in zip(part, part[1:]))
                if is_unbroken and (t - start) % view.stride == 0:
                    yield stack(part), [True] * view.length

    def rests(self):
        """For each observation of an episode that has ended, the rows from it on."""
        ended = [rows for rows in self.pieces() if rows[-1].step_type == LAST]
        return {int(rows[t].observation): rows[t:] for rows in ended for t in range(len(rows))}


def discounted(rows, gamma):
    total = 0.0
    for one in reversed(rows[:-1]):
        total = one.reward + gamma * one.discount * total
    return total


def history(rows, t, length, pad):
    if t < length - 1 and rows[0].step_type != FIRST:
        return None
    front = rows[0] if pad == "repeat" else optree.tree_map(np.zeros_like, rows[0])
    return [rows[i] if i >= 0 else front for i in range(t - length + 1, t + 1)]


def padded(rows, length, front=0):
    blank = {"reward": np.float32(0), "discount": np.float32(0)}
    before = rows[0]._replace(step_type=np.int32(LAST), next_step_type=np.int32(FIRST), **blank)
    back = length - front - len(rows)
    mask = [False] * front + [True] * len(rows) + [False] * back
    return stack([before] * front + rows + [rows[-1]._replace(**blank)] * back), mask


def plain(item):
    """An item and its mask as a flat tuple of numbers."""
    return tuple(float(x) for leaf in optree.tree_leaves(item) for x in np.ravel(leaf))


def unbatch(items, info):
    leaves = [np.asarray(leaf) for leaf in optree.tree_leaves((items, info.mask))]
    return [plain([leaf[i] for leaf in leaves]) for i in range(len(leaves[0]))]


def every_item(source, view, batch_size=7, **options):
    batches = list(datasets.single_pass(source, view, batch_size, **options).as_numpy_iterator())
    items = [item for batch in batches for item in unbatch(*batch)]
    assert items
    return items


def whole(source, view, **options):
    """All items as one NumPy batch. There is at least one."""
    (batch,) = datasets.single_pass(source, view, 100_000, **options).as_numpy_iterator()
    return batch


def lines_of(source, **options):
    """The episode table's length, total reward and ending."""
    table = tt.episode_table(source, **options)
    return list(zip(*(table[name].tolist() for name in ("length", "total_reward", "ending"))))


def take(rows, index):
    return optree.tree_map(lambda leaf: leaf[index], rows)


def row_by_row(rows, **options):
    buffer = tt.ReplayBuffer(**options)
    for i in range(len(rows.step_type)):
        buffer.add_row(take(rows, i))
    return buffer


def all_rows(source, **options):
    return next(datasets.rows(source, 100_000, **options).as_numpy_iterator())


def assert_same(found, expected):
    """Equal in structure, names, dtypes, shapes and values, and not empty."""
    found_leaves, found_structure = optree.tree_flatten(found)
    expected_leaves, expected_structure = optree.tree_flatten(expected)
    assert found_structure == expected_structure
    assert any(np.size(leaf) for leaf in expected_leaves)
    for ours, theirs in zip(found_leaves, expected_leaves):
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)
