"""One piece of work, and those who compete at it."""

from dataclasses import dataclass, field

# The name and the environment of the process that runs each module.
CONTESTANTS = {
    "ours": ("ours", None),
    "limits": ("limit", None),
    "peers.by_hand": ("By hand", None),
    "peers.cpprb": ("cpprb", "cpprb"),
    "peers.flashbax": ("Flashbax", "flashbax"),
    "peers.gymnasium_pool": ("Gymnasium", None),
    "peers.grain": ("Grain", "grain"),
    "peers.reverb": ("Reverb", "reference"),
    "peers.tf_agents_buffers": ("TF-Agents", None),
    "peers.tf_agents_collect": ("TF-Agents", None),
    "peers.tf_agents_files": ("TF-Agents", "reference"),
    "peers.torchrl": ("TorchRL", "torchrl"),
    "peers.torchrl_compressed": ("TorchRL", "torchrl"),
}


@dataclass(frozen=True)
class Entry:
    """One contestant in one set-up: a function that returns `Work`, and its options."""

    contestant: str
    venv: str | None
    setup: str
    function: str
    options: dict

    @property
    def name(self) -> str:
        return f"{self.contestant}: {self.setup}" if self.setup else self.contestant


@dataclass(frozen=True)
class Case:
    """`target` is a ratio to the best peer, or to the limit. Longer rounds are also fewer."""

    title: str
    unit: str
    target: float
    ours: list[Entry]
    peers: list[Entry] = field(default_factory=list)
    limit: Entry | None = None
    against_limit: bool = False
    lower_is_better: bool = False
    round_length: float = 1
    group: str = ""

    @property
    def entries(self) -> list[Entry]:
        return [*self.ours, *self.peers, *([self.limit] if self.limit else [])]


def entry(function: str, setup: str = "", **options: object) -> Entry:
    process = next(value for key, value in CONTESTANTS.items() if function.startswith(f"{key}."))
    return Entry(*process, setup, function, options)
