"""The quick ways in which records and rows travel, each beside a plain one."""

import os

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from tf_agents.policies.py_policy import PyPolicy
from tf_agents.specs import ArraySpec, tensor_spec
from tf_agents.trajectories import PolicyStep

import trajectory_tools as tt
from tests import toys
from tests.collecting import collect, episodes_of
from tests.twin import assert_same, whole
from trajectory_tools.collectors import MultiAgentDriver, make_env
from trajectory_tools.collectors.envs.mailbox import Mailbox
from trajectory_tools.collectors.envs.steps import HEADER, write_header

# Fields of odd sizes leave those after them unaligned.
OBSERVED = spaces.Dict(
    flags=spaces.MultiBinary(3),
    frame=spaces.Box(0, 255, (7, 9, 3), np.uint8),
    position=spaces.Box(-1, 1, (2,), np.float64),
)
ACTED = spaces.Dict(buttons=spaces.MultiBinary(5), push=spaces.Box(-1, 1, (3,), np.float32))


class Noting(toys.Spaces):
    """Notes each observation that is acted on, with its action."""

    def __init__(self, notes):
        super().__init__(OBSERVED, ACTED)
        self.notes = notes

    def reset(self, seed=None, options=None):
        self.seen, info = super().reset(seed=seed)
        return self.seen, info

    def step(self, action):
        self.notes.append((self.seen, action))
        self.seen, *outcome = super().step(action)
        return self.seen, *outcome


class TakesBlocks:
    """Fills buffers by way of blocks, as any other sink does."""

    def __init__(self):
        self.buffers = tt.AgentBuffers()

    def add_block(self, agent, block):
        assert all(leaf.flags.aligned for leaf in block.leaves)
        self.buffers.add_block(agent, block)


@pytest.mark.parametrize("options", [{}, {"compress": True}])
def test_each_step_stores_what_the_environment_noted(options):
    notes, buffers, sink = [], tt.AgentBuffers(**options), TakesBlocks()
    driver = MultiAgentDriver(make_env(lambda: Noting(notes), 3), None, buffers, sink, seed=0)
    for _ in range(4):
        driver.collect_step()
        assert len(buffers["agent"]) == len(notes)
    driver.run(steps=9)
    for filled in (buffers, sink.buffers):
        ring = filled["agent"].store.ring
        rows = ring.layout.unflatten(ring.read(np.arange(len(notes))).leaves)
        for stored, noted in zip((rows.observation, rows.action), zip(*notes), strict=True):
            for name, values in stored.items():
                np.testing.assert_array_equal(values, [one[name] for one in noted])


def test_steps_store_what_a_run_does_as_agents_come_and_go():
    buffers, sink = tt.AgentBuffers(), TakesBlocks()
    driver = MultiAgentDriver(make_env(toys.Shifts, 3), None, buffers, seed=0)
    for _ in range(12):
        driver.collect_step()
    MultiAgentDriver(make_env(toys.Shifts, 3), None, sink, seed=0).run(steps=36)
    assert list(buffers) == list(sink.buffers)
    for agent in buffers:
        assert_same(episodes_of(buffers, agent), episodes_of(sink.buffers, agent))


def test_strings_in_a_policy_s_info_stay_with_their_rows():
    class Telling(PyPolicy):
        def _action(self, time_step, policy_state, seed=None):
            step = int(time_step.observation[2])
            return PolicyStep(0, (), {"said": b"x" * step, "step": step})

    env = make_env(toys.Counter, 2)
    specs = tensor_spec.to_nest_array_spec((env.time_step_spec(), env.action_spec()))
    info = {"said": ArraySpec((), object), "step": ArraySpec((), np.int16)}
    buffers, _ = collect(env, Telling(*specs, info_spec=info), steps=20)
    rows = whole(buffers, tt.Steps())[0]
    assert list(map(len, rows.policy_info["said"])) == rows.observation[:, 2].tolist()
    assert rows.policy_info["step"].tolist() == rows.observation[:, 2].tolist()


def test_a_header_is_written_as_numpy_would():
    values, raw = (1, 65_000, 2, 7, 0.5, 1 << 40, -1.25, 3.5, 1 << 35), bytearray(HEADER.itemsize)
    write_header(raw, 0, *values)
    assert raw == np.array(values, HEADER).tobytes()


@pytest.mark.parametrize("has_memfd", [True, False])
def test_a_mailbox_grows_with_what_is_put_in_it(has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    reader, random = Mailbox(), np.random.default_rng(0)
    writer = Mailbox(os.dup(reader.descriptor))
    for lengths in ([], [3], [1, 5000], [2], [40_000, 1, 7]):
        arrays = [np.frombuffer(random.bytes(96 * n), HEADER)[::2] for n in lengths]
        writer.put(arrays)
        parts = reader.take([array.nbytes for array in arrays])
        assert list(map(bytes, parts)) == [array.tobytes() for array in arrays]


@pytest.mark.slow
def test_workers_give_the_same_images_and_leave_nothing_open():
    def make():
        return toys.Spaces(spaces.Box(0, 255, (84, 84, 3), np.uint8), spaces.Discrete(2))

    local = whole(collect(make_env(make, 3), steps=30)[0], tt.Steps())[0]
    before = psutil.Process().num_fds()
    with make_env(make, 3, workers=2) as env:
        assert_same(whole(collect(env, steps=30)[0], tt.Steps())[0], local)
    assert psutil.Process().num_fds() <= before


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has it")
@pytest.mark.parametrize("workers", [1, 2])
def test_workers_keep_to_a_core_only_if_they_fill_all_cores(workers, monkeypatch):
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        pytest.skip("there is one core")
    cores_of, others = os.sched_getaffinity, set(psutil.Process().children())
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(allowed[:2]))
    with make_env(toys.Counter, 2, workers):
        started = set(psutil.Process().children()) - others
        found = sorted(sorted(cores_of(process.pid)) for process in started)
    assert found == ([allowed] if workers == 1 else [allowed[:1], allowed[1:2]])
