"""Saved policies, from `random`, `PATH`, `actor:PATH` or `critic:PATH`."""

import collections
import functools
import importlib.metadata
import importlib.util
import json
import os
import zipfile
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from trajectory_tools import collectors
from trajectory_tools.cli.settings import Settings
from trajectory_tools.collectors.policies import stock
from trajectory_tools.collectors.policies.binding import PolicyLike
from trajectory_tools.disk import paths


def for_agents(settings: Settings, agents: Sequence[Hashable]) -> dict[Hashable, PolicyLike]:
    """Agents that have no policy of their own get the shared one, even if they join later."""

    @functools.cache  # Agents with the same policy object are served as one batch.
    def made(text: str) -> PolicyLike:
        policy = _load(text)
        explores = settings.epsilon and policy is not None
        return collectors.EpsilonGreedy(policy, settings.epsilon) if explores else policy

    by_name = {str(agent): agent for agent in agents}
    for name in settings.policies:
        if name not in by_name:
            raise ValueError(f"there is a policy for {name!r}, but the agents are {list(by_name)}")
    shared = made(settings.policy)
    named = {by_name[name]: made(text) for name, text in settings.policies.items()}
    return collections.defaultdict(lambda: shared, named)


def _load(text: str) -> Any:
    if text == "random":
        return None
    role, colon, path = text.partition(":")
    if not colon or role not in ("actor", "critic"):
        role, path = "", text
    path = paths.resolve_local(path, "a policy")
    if not os.path.exists(path):
        raise FileNotFoundError(f"there is no policy at {path}")
    if os.path.isdir(path):
        if role:
            raise ValueError(f"{role}: is for .keras files. Give a SavedModel's folder without it.")
        return _saved_model(path)
    model = _keras_model(path)
    if role == "critic":
        return collectors.Critic(model)
    return collectors.Actor(model, sample=role == "actor")


def _saved_model(path: str) -> Any:
    policy = tf.saved_model.load(path) if tf.saved_model.contains_saved_model(path) else None
    if not stock.is_stock(policy):
        raise ValueError(f"{path} is not a policy that TF-Agents' PolicySaver wrote")
    return policy


def _keras_model(path: str) -> Any:
    """Safe mode does not cover HDF5 models, and weights in an .npz may be pickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            archive.getinfo("model.weights.h5")
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            safe = path.endswith(".keras") and not any(
                ".npz" in name for name in archive.namelist()
            )
    except (zipfile.BadZipFile, KeyError):
        safe = False
    if not safe:
        raise ValueError(
            f"{path} is not a .keras file with HDF5 weights, and other kinds cannot be loaded in "
            'safe mode. Save it with model.save("policy.keras").'
        )
    keras = _keras_for(path, version)
    try:
        return keras.models.load_model(path, compile=False, safe_mode=True)
    except (ValueError, TypeError) as error:
        reason = str(error).rpartition("Exception encountered: ")[2].split(". ")[0]
        raise ValueError(f"{path} cannot be loaded in Keras' safe mode: {reason}") from error


def _keras_for(path: str, version: str) -> Any:
    """Keras 2 is `keras` beside TensorFlow 2.15, and `tf_keras` beside later releases."""
    installed = importlib.metadata.version("keras")
    if version.startswith("2.") == installed.startswith("2."):
        return importlib.import_module("keras")
    if version.startswith("2.") and importlib.util.find_spec("tf_keras"):
        return importlib.import_module("tf_keras")
    needed = "tf-keras" if version.startswith("2.") else "TensorFlow 2.16 or later"
    raise ValueError(
        f"{path} was saved by Keras {version}, but this is {installed}. Install {needed}."
    )
