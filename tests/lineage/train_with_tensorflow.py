"""Pretrain, then fine-tune from a middle step. Run as a program, with a folder."""

import sys

import tensorflow as tf


def train(directory, steps, start=None):
    weights = tf.Variable([0.0, 0.0])
    checkpoint = tf.train.Checkpoint(weights=weights)
    if start:
        checkpoint.restore(start).assert_consumed()
    manager = tf.train.CheckpointManager(checkpoint, directory, max_to_keep=None)
    for step in steps:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((weights - (-1.0 if start else 1.0)) ** 2)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))
        manager.save(step)


if __name__ == "__main__":
    top = sys.argv[1]
    train(f"{top}/pretrain", range(100, 600, 100))
    train(f"{top}/finetune", range(10, 40, 10), f"{top}/pretrain/ckpt-300")
