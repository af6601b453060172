"""A real TensorFlow job: a model series and a data iterator for each rank.

Imports TensorFlow once, then serves one JSON request a line, each in a forked process that can be
killed. No TensorFlow operation runs in the parent, so forking it is safe.
"""

import json
import os
import sys
import time

import tensorflow as tf

RANKS = 3


def managers(root, keep):
    model = tf.train.Checkpoint(step=tf.Variable(0), weights=tf.Variable(tf.zeros([20_000])))
    found = [tf.train.CheckpointManager(model, root, keep)]
    for rank in range(RANKS):
        data = iter(tf.data.Dataset.range(10**9).shard(RANKS, rank))
        name = f"iter_ckpt_rank_{rank:02}"
        state = tf.train.Checkpoint(step=tf.Variable(0), data=data)
        found.append(
            tf.train.CheckpointManager(state, f"{root}/{name}", keep, checkpoint_name=name)
        )
    return found


def serve(root, saves=0, keep=None, restore=None, until=None, pause=0.0):
    """Restore the given prefixes, or by each manager's own pointer; then train."""
    series = managers(root, keep)
    for n, manager in enumerate(series):
        prefix = restore[n] if restore else manager.latest_checkpoint
        if prefix:
            manager.checkpoint.restore(prefix).assert_consumed()
    restored = [int(manager.checkpoint.step) for manager in series]
    step = restored[0]
    for _ in range(saves):
        if until and os.path.exists(until):
            break
        time.sleep(pause)
        step += 10
        for manager in series:
            manager.checkpoint.step.assign(step)
            if manager is not series[0]:
                next(manager.checkpoint.data)
            manager.save(step)
    positions = [int(next(manager.checkpoint.data)) // RANKS for manager in series[1:]]
    return {"restored": restored, "step": step, "positions": positions}


if __name__ == "__main__":
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            print(json.dumps({"pid": os.getpid()}), flush=True)
            print(json.dumps(serve(**json.loads(line))), flush=True)
            os._exit(0)
        print(json.dumps({"status": os.waitpid(pid, 0)[1]}), flush=True)
