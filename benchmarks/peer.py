"""What users do today, with TensorFlow: python peer.py latest|write-2gb RUN [SHARE]"""

import sys
from pathlib import Path

import tensorflow as tf


def main() -> None:
    job, root = sys.argv[1], Path(sys.argv[2])
    if job == "write-2gb":
        count = round(125 * float(sys.argv[3] if sys.argv[3:] else 1))
        weights = [tf.Variable(tf.random.uniform([1_000_000])) for _ in range(count)]
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=weights), str(root), None)
        for _ in range(4):
            weights[0].assign_add(weights[1])
            manager.save()
        return
    for directory in [root, *(path for path in root.iterdir() if path.is_dir())]:
        assert tf.train.latest_checkpoint(str(directory))


if __name__ == "__main__":
    main()
