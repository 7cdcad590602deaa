"""The main workflows, in a process that has lost the names that Windows or macOS lacks."""

import mmap
import os
import select
import selectors
import signal
import sys

import gymnasium
import h5py
import numpy as np
import psutil  # noqa: F401  (it looks for some of the names as it is imported)

import trajectory_tools as tt

POSIX_NAMES = {
    os: "pread preadv pwrite fork register_at_fork memfd_create posix_fallocate posix_fadvise "
    "sched_getaffinity sched_setaffinity sched_setscheduler getuid killpg setsid fdatasync "
    "O_DIRECTORY",
    mmap: "MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS PROT_READ PROT_WRITE MADV_DONTNEED MADV_HUGEPAGE "
    "MADV_NOHUGEPAGE",
    select: "poll epoll",
    selectors: "PollSelector EpollSelector",
    signal: "SIGALRM SIGHUP SIGUSR1 setitimer pthread_sigmask",
}
STEPS, SHAPE = 400, (64, 64, 3)  # Enough for the files' index to be cached.


class Screen(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, SHAPE, np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.frame(), {}

    def step(self, action):
        self.steps += 1
        return self.frame(), 1.0, self.steps == 10, False, {}

    def frame(self):
        return self.np_random.integers(256, size=SHAPE, dtype=np.uint8)


def frames_of(observations):
    return {frame.tobytes() for frame in np.asarray(observations)}


def drawn_from(source):
    """All the frames that an action was taken on, if the draws are enough."""
    items, _ = next(iter(tt.datasets.sample(source, tt.Transitions(), 12 * STEPS, seed=0)))
    return frames_of(items.time_step.observation)


def collected(workers, **options):
    buffer = tt.ReplayBuffer(capacity=2 * STEPS, seed=0, **options)
    with tt.collectors.make_env(Screen, 2, workers=workers) as env:
        tt.collectors.MultiAgentDriver(env, None, buffer, seed=0).run(steps=STEPS)
    return buffer


def main():
    assert "trajectory_tools.disk.ranges" not in sys.modules
    for module, names in POSIX_NAMES.items():
        for name in names.split():
            vars(module).pop(name, None)

    expected = drawn_from(collected(workers=0))
    assert len(expected) == STEPS
    on_disk = collected(workers=2, directory="rows")
    assert drawn_from(on_disk) == expected

    for directory in (None, "rows"):
        on_disk.save("replay.zip")
        restored = tt.ReplayBuffer(capacity=2 * STEPS, seed=0, compress=True, directory=directory)
        restored.restore("replay.zip")
        assert drawn_from(restored) == expected

    for _ in range(2):
        tt.export(on_disk, "run", overwrite=True)
        assert drawn_from(tt.load("run")) == expected

    frames = np.frombuffer(b"".join(sorted(expected)), np.uint8).reshape(STEPS, *SHAPE)
    with h5py.File("d4rl.hdf5", "w") as file:
        for name in ("observations", "next_observations"):
            file.create_dataset(name, data=frames, chunks=(4, *SHAPE), compression="gzip")
        file["actions"], file["rewards"] = np.zeros((STEPS, 1)), np.ones(STEPS)
        file["terminals"] = np.ones(STEPS, bool)
    assert drawn_from(tt.load("d4rl.hdf5")) == expected
    print(*sorted(os.listdir()))


if __name__ == "__main__":
    main()
