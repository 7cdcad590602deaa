"""Each private name that we use still does what we use it for, and stands in one file."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools
from trajectory_tools import collectors, datasets
from trajectory_tools.bridge import internals


def sources_that_match(pattern):
    """The library's files, by their paths within the package."""
    found = set()
    for package in (trajectory_tools, collectors, datasets):
        folder = Path(package.__file__).parent
        prefix = Path(*package.__name__.split(".")[1:])
        for path in folder.rglob("*.py"):
            if re.search(pattern, path.read_text()):
                found.add((prefix / path.relative_to(folder)).as_posix())
    return found


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (
            r"tensorflow\.(python|core)\b|from tensorflow import|__internal__|\b_autograph\b",
            "bridge/internals.py",
        ),
        (r"ray\._private|from ray import _private", "collectors/remote/cluster.py"),
        (
            r"\b(_wrapped_policy|policy\._policy|_length_accumulator|_np_state|_py_metric)\b",
            "collectors/tf_agents_internals.py",
        ),
    ],
)
def test_a_librarys_private_names_stand_in_one_file(pattern, home):
    assert sources_that_match(pattern) == {home}


def test_the_private_names_of_ray_still_exist():
    pytest.importorskip("ray")
    from ray._private import node, ray_constants

    from trajectory_tools.collectors.remote import cluster

    start_api_server = node.Node.start_api_server
    with cluster.loopback():  # Patching a name that is gone raises.
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert node.Node.start_api_server is not start_api_server


def test_specs_are_encoded_as_a_structured_value_with_their_bounds():
    specs = {
        "action": internals.BoundedTensorSpec((), tf.int64, 0, 4),
        "observation": tf.TensorSpec((3,), tf.float32),
    }
    assert isinstance(specs["action"], tf.TensorSpec)
    fields = internals.StructuredValue.FromString(internals.encode_specs(specs)).dict_value.fields
    assert tf.make_ndarray(fields["action"].bounded_tensor_spec_value.maximum) == 4
    assert [axis.size for axis in fields["observation"].tensor_spec_value.shape.dim] == [3]


def test_bounded_specs_are_those_of_tf_agents():
    specs = pytest.importorskip("tf_agents.specs")
    assert internals.BoundedTensorSpec is specs.BoundedTensorSpec


@pytest.mark.parametrize("jit", [False, True])
def test_a_direct_call_reads_variables_as_they_are_and_keeps_its_function_alive(jit):
    weight = tf.Variable(2.0)
    function = tf.function(lambda x: weight * x, jit_compile=jit)
    call = internals.direct_call(function.get_concrete_function(tf.TensorSpec([2])))
    del function
    gc.collect()
    assert call(np.float32([1, 2])).numpy().tolist() == [2, 4]
    weight.assign(3.0)
    assert call(np.float32([1, 2])).numpy().tolist() == [3, 6]


def test_a_direct_call_still_goes_through_xla():
    function = tf.function(tf.strings.as_string, jit_compile=True)
    call = internals.direct_call(function.get_concrete_function(tf.TensorSpec([])))
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        call(np.ones((), np.float32))


def test_an_op_callback_replaces_outputs_inside_its_block_only():
    graphs = []

    def negate_squares(op_type, inputs, attributes, outputs, op_name=None, graph=None):
        if tf.compat.as_str(op_type) != "Square":
            return outputs
        graphs.append(graph)
        return [-outputs[0]]

    @tf.function(autograph=False)
    def squares(x):
        with internals.op_callback(negate_squares):
            inside = tf.square(x)
        assert graphs == [tf.compat.v1.get_default_graph()]
        return inside, tf.square(x)

    assert np.array(squares(tf.constant(3))).tolist() == [-9, 9]


def test_a_traceable_body_is_inlined_and_follows_the_autograph_setting():
    def magnitude(x):
        if x < 0:
            return -x
        return x

    body = internals.traceable_body(tf.function(magnitude))
    traced = tf.function(body, autograph=False).get_concrete_function(tf.TensorSpec([]))
    assert [float(traced(tf.constant(x))) for x in (-2.0, 3.0)] == [2, 3]
    assert "Less" in {op.type for op in traced.graph.get_operations()}
    assert internals.traceable_body(tf.function(magnitude, autograph=False)) is magnitude


class Number(internals.Checkpointed):
    def __init__(self, value):
        self.value = value

    def _restore_other_object(self, read):
        self.value = read("inner", "value")
        if self.value is None:
            raise ValueError("not a number")


def save_numbers(trackables, file_prefix):
    prefix = file_prefix + "-numbers"
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(trackables),
        shape_and_slices=[""] * len(trackables),
        tensors=[number.value for number in trackables.values()],
    )
    return [prefix]


def restore_numbers(trackables, merged_prefix):
    reader = tf.train.load_checkpoint(tf.convert_to_tensor(merged_prefix).numpy().decode())
    for name, number in trackables.items():
        number.value = reader.get_tensor(name)


internals.register_saver("test_numbers", Number, save_numbers, restore_numbers)


def test_a_registered_saver_writes_and_restores_its_objects(tmp_path):
    path = tf.train.Checkpoint(number=Number(7)).write(str(tmp_path / "saved"))
    restored = Number(0)
    tf.train.Checkpoint(number=restored).read(path).assert_consumed()
    assert restored.value == 7


def test_a_checkpointed_object_refuses_what_another_saved(tmp_path):
    path = tf.train.Checkpoint(number=tf.Module()).write(str(tmp_path / "saved"))
    with pytest.raises(ValueError, match="not a number"):
        tf.train.Checkpoint(number=Number(0)).read(path)


def test_a_checkpointed_object_can_read_what_another_saved(tmp_path):
    other = tf.train.Checkpoint(inner=tf.train.Checkpoint(value=tf.Variable(7)))
    path = tf.train.Checkpoint(number=other).write(str(tmp_path / "saved"))
    tf.train.Checkpoint(number=(restored := Number(0))).read(path).expect_partial()
    assert restored.value == 7


def test_a_checkpointed_object_that_was_not_saved_is_reported(tmp_path):
    path = tf.train.Checkpoint(other=tf.Variable(1)).write(str(tmp_path / "saved"))
    status = tf.train.Checkpoint(other=tf.Variable(0), number=Number(0)).read(path)
    with pytest.raises(AssertionError, match="not bound"):
        status.assert_existing_objects_matched()
