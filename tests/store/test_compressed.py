"""The compressed column by itself, against a dict of the values that it was given."""

import concurrent.futures
import itertools
import sys

import numpy as np
import pytest

from tests.frames import Scene, hasten, noise
from trajectory_tools.schema.specs import Spec
from trajectory_tools.store import byte_log, compressed
from trajectory_tools.store.compressed import CompressedColumn

SPEC = Spec((64, 64), np.dtype(np.uint8))


@pytest.fixture
def eager(monkeypatch):
    hasten(monkeypatch)


class Driven:
    """Calls a column as a ring does."""

    def __init__(self, capacity, directory=None, spec=SPEC):
        self.column, self.capacity = CompressedColumn(spec, capacity, directory), capacity
        self.held, self.written = spec.zeros((0,)), 0

    @property
    def oldest(self):
        return self.written - len(self.held)

    def add(self, values):
        self.column.write(self.written, values)
        self.commit(values)
        self.column.release(self.oldest)

    def commit(self, values):
        self.held = np.concatenate([self.held, values])[-self.capacity :]
        self.written += len(values)

    def check(self):
        order = np.random.default_rng(0).permutation(len(self.held))
        assert np.array_equal(self.column.gather(self.oldest + order), self.held[order])

    def periods(self):
        return len(self.column.periods(self.oldest, self.written))


@pytest.mark.parametrize("disk", [False, True])
@pytest.mark.parametrize("capacity", [1, 2, 17, 60])
def test_random_writes_agree_with_the_values(capacity, disk, eager, tmp_path):
    random = np.random.default_rng(capacity)
    driven, scene, most_periods = Driven(capacity, str(tmp_path) if disk else None), Scene(0), 0
    for _ in range(300):
        count = random.choice([0, 1, 1, 3, 9, 9, capacity, 2 * capacity, 3 * capacity + 1])
        values = scene.frames(count) if random.random() < 0.8 else noise(random, count)
        choice = random.random()
        if choice < 0.2:  # The ring refuses the rows.
            driven.column.write(driven.written, values)
        elif choice < 0.3:  # Ctrl-C comes before it releases any.
            driven.column.write(driven.written, values)
            driven.commit(values)
        elif choice < 0.35:
            driven.held = driven.held[:0]
            driven.column.release(driven.written)
        else:
            driven.add(values)
        if random.random() < 0.3:
            scene = Scene(random.integers(1000))
        driven.check()
        most_periods = max(most_periods, driven.periods())
    assert most_periods > 1 or capacity < 60


@pytest.mark.slow
@pytest.mark.parametrize("disk", [False, True])
def test_ctrl_c_at_any_line_leaves_the_rows(disk, eager, tmp_path):
    def interrupted(call, line):
        lines = itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_filename not in (compressed.__file__, byte_log.__file__):
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    random = np.random.default_rng(0)
    for line in itertools.count():
        driven = Driven(30, str(tmp_path) if disk else None)
        driven.add(noise(random, 30))
        driven.add(Scene(0).frames(18))
        values = np.concatenate([Scene(1).frames(17), noise(random, 12)])

        was_cut = interrupted(lambda: driven.add(values), line)  # noqa: B023
        driven.check()
        for more in (noise(random, 30), Scene(2).frames(9)):
            driven.add(more)
            driven.check()
        if not was_cut:
            break
    assert line > 100


def test_a_dictionary_follows_the_frames_and_memory_stays_flat():
    driven, sizes = Driven(4000), []
    for seed in range(4):
        lanes = [Scene(seed * 4 + lane) for lane in range(4)]
        for _ in range(4):
            ticks = np.stack([lane.frames(500) for lane in lanes], axis=1)
            driven.add(ticks.reshape(-1, *SPEC.shape))
            assert driven.periods() <= 4
        driven.check()
        sizes.append(driven.column.nbytes(driven.oldest, driven.written))
    assert max(sizes) < 0.1 * driven.held.nbytes  # Without a dictionary, no scene compresses.


def test_noise_costs_little_more_than_raw_and_the_file_stops_growing(tmp_path):
    spec, random = Spec((1024,), np.dtype(np.uint8)), np.random.default_rng(0)
    driven = Driven(20_000, str(tmp_path), spec)
    for _ in range(600):
        driven.column.write(driven.written, noise(random, 100, spec.shape))
        driven.written += 100
        driven.column.release(max(driven.written - 20_000, 0))
    assert driven.column.nbytes(40_000, 60_000) < 1.025 * 20_000 * 1024
    assert driven.column._log._file.memory.size() < 1.04 * 20_000 * 1024


@pytest.mark.parametrize("shape", [(64, 64), (210, 160, 3)])
def test_threads_decode_at_once(shape, eager):
    driven = Driven(40, spec=Spec(shape, np.dtype(np.uint8)))
    scene = Scene(0, shape)
    for _ in range(5):
        driven.add(scene.frames(8))
    assert driven.periods() > 1
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: driven.check(), range(40)))


def test_a_log_in_ram_maps_segments_as_it_needs_them(monkeypatch):
    monkeypatch.setattr(byte_log, "SEGMENT_BYTES", 2 * byte_log.PAGE_BYTES)
    log, random, written = byte_log.ByteLog(1 << 30, None), np.random.default_rng(0), b""
    for size in random.integers(1, 150_000, 40):
        log.write(len(written), data := random.bytes(size))
        written += data
        log.release(oldest := max(len(written) - 400_000, 0))
        assert log.read(np.array([oldest]), np.array([len(written)])).tobytes() == written[oldest:]
    assert 4 <= len(log._segments[0]) <= 6
