"""Points `tf.keras` at tf-keras when TF-Agents is installed, whichever was imported first."""

import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

_SWITCH = "TF_USE_LEGACY_KERAS"
_ON = ("1", "true", "True")


def wanted() -> bool:
    """Whether TF-Agents is installed, and the user has not chosen Keras 3 over it."""
    return importlib.util.find_spec("tf_agents") is not None and os.getenv(_SWITCH, "1") in _ON


def select() -> None:
    """Must run before TF-Agents is imported: on Keras 3 its networks have no variables."""
    if not wanted() or (_SWITCH in os.environ and "tensorflow" not in sys.modules):
        return
    if importlib.metadata.version("keras").startswith("2."):  # TensorFlow 2.15's needs no help.
        return
    os.environ[_SWITCH] = "1"
    tf = sys.modules.get("tensorflow")
    tf_keras = importlib.util.find_spec("tf_keras")
    if tf is None or tf_keras is None:
        return
    if any("tf_keras" in Path(folder).parts for folder in tf.__path__):  # It has chosen so itself.
        return
    if any(
        "tf_keras" not in getattr(vars(module).get("__spec__"), "origin", "").split(os.sep)
        for module in (sys.modules.get("tensorflow.keras"), vars(tf)["keras"])
        if module is not None and vars(module).get("__spec__") is not None
    ):
        raise ImportError(
            "TF-Agents is installed and needs tf-keras, but `tf.keras` has already loaded Keras 3. "
            "Restart Python and import trajectory_tools first, or set TF_USE_LEGACY_KERAS=1. "
            "To keep Keras 3 as `tf.keras` and do without TF-Agents, set TF_USE_LEGACY_KERAS=0."
        )
    # `import tensorflow.keras` searches this path, which TensorFlow fixed when it was imported.
    tf.__path__.insert(0, str(Path(str(tf_keras.origin)).parent / "api" / "_v2"))
