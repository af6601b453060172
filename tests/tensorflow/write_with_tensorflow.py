"""Run as a script: real TensorFlow writes bundles of every kind, and judges state files."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.checkpoint.checkpoint_management import update_checkpoint_state_internal

from ckptctl.formats.tensorflow import state
from ckptctl.formats.tensorflow.generated import bundle_pb2, state_pb2

DTYPES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"


def save(prefix, values, slices=None):
    names = list(values)
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=[name.partition("#")[0] for name in names],
        shape_and_slices=slices or [""] * len(names),
        tensors=[tf.convert_to_tensor(values[name]) for name in names],
    )


def write_bundles(out):
    random = np.random.default_rng(0)
    numbers = tf.constant(random.uniform(0, 100, (3, 5)))
    dtypes = [*DTYPES.split(), "bool", "complex64", "complex128"]
    values = {name: tf.cast(numbers, name) for name in dtypes}
    values["qint8"] = tf.quantization.quantize(tf.ones(4), 0, 1, tf.qint8).output
    save(out / "dtypes", values | {"scalar": 1.5, "none": tf.zeros((0, 3)), "模型": 2})
    save(out / "empty", {"none": tf.zeros(0)})
    save(out / "large", {"a": random.random(700_001), "b": 1, "c": random.random(300_000)})
    lengths = [0, 1, 127, 128, 16383, 16384, 3 << 20]
    texts = {
        "lengths": [random.bytes(n) for n in lengths],
        "many": tf.reshape([b"x" * (n % 300) for n in range(90_000)], (300, 300)),
        "blank": b"",
        "none": tf.zeros((2, 0), tf.string),
    }
    save(out / "strings", texts)
    lists = [tf.raw_ops.TensorListFromTensor(tensor=tf.ones(n), element_shape=-1) for n in (1, 40)]
    save(out / "variants", {"pair": tf.stack(lists), "one": lists[0]})
    save(out / "blocks", {f"{n:05d}/{'layer/' * 30}kernel": np.int32(n) for n in range(4000)})
    halves = {"w#0": tf.ones((2, 3)), "w#1": tf.zeros((2, 3)), "s#0": [b"a"], "s#1": [b"bc"]}
    save(out / "sliced", halves, ["4 3 0,2:-", "4 3 2,2:-", "2 0,1", "2 1,1"])
    iterator = iter(tf.data.Dataset.range(500).shuffle(200).batch(4))
    next(iterator)
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=1000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(iterator=iterator).write(str(out / "iterator"))
    tf.train.Checkpoint(w=tf.Variable(random.random(900))).write(str(out / "shards"), options)


def judge(directory):
    try:
        found = tf.train.get_checkpoint_state(str(directory))
    except ValueError:
        return "fails"
    if found is None:
        return "sees no checkpoint"
    paths = [found.model_checkpoint_path, *found.all_model_checkpoint_paths]
    pointer, *paths = [path.removeprefix(f"{directory}/") for path in paths]
    times = list(found.all_model_checkpoint_timestamps)
    return [pointer, paths, times, found.last_preserved_timestamp]


def main(top):
    assert state_pb2.StateFile(model_checkpoint_path="a").ByteSize() == 3
    assert bundle_pb2.Header(num_shards=1).ByteSize() == 2
    write_bundles(top / "bundles")
    odd = "a\\b \"c\" 'd' \t\r\n\x01\x7f\x80é\u2028模🙂-5"
    for name, times, preserved in (("v1", None, None), ("v2", [1e16, 1.5e9 + 1 / 3], 1e-5)):
        (top / name).mkdir()
        update_checkpoint_state_internal(
            str(top / name), f"/{odd}", ["/ckpt-1", f"/{odd}"], None, False, times, preserved
        )
        assert state.parse((top / name / "checkpoint").read_bytes()).state.pointer == f"/{odd}"
    verdicts = {path.name: judge(path) for path in (top / "states").iterdir()}
    (top / "verdicts.json").write_text(json.dumps(verdicts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
