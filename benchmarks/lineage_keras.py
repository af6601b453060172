"""A family of Keras models, in the bundles that `tf.train.CheckpointManager` writes."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf
from lineage_families import BATCH, CLASSES, Family, pictures

tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)

LAYERS = {
    "dense": lambda width, name: keras.layers.Dense(width, activation="relu", name=name),
    "conv": lambda width, name: keras.layers.Conv2D(width, 2, activation="relu", name=name),
    "separable": lambda width, name: keras.layers.SeparableConv2D(
        width, 2, activation="tanh", name=name
    ),
}


class Writer(Family):
    def new(self, seed):
        keras.utils.set_random_seed(self.recipe.seed + seed)
        layer, width = LAYERS[self.recipe.architecture], self.recipe.width
        return keras.Sequential(
            [
                keras.Input((8, 8, 3)),
                *(layer(width, name) for name in ("embed", "blocks.0.", "blocks.1.")),
                keras.layers.Flatten(),
                keras.layers.Dense(CLASSES, name="head"),
            ]
        )

    def load(self, path, frozen=lambda name: False):
        model = self.new(0)
        tf.train.Checkpoint(model=model).restore(path).expect_partial()
        assert not np.array_equal(model.weights[0], self.new(0).weights[0])
        for layer in model.layers:
            layer.trainable = not frozen(layer.name)
        return model

    def fit(self, model, job):
        rate, schedules = self.recipe.rate * job.rate, keras.optimizers.schedules
        decays = {"linear": schedules.PolynomialDecay, "cosine": schedules.CosineDecay}
        if job.schedule in decays:
            rate = decays[job.schedule](rate, job.steps, 0.0)
        optimizer = keras.optimizers.AdamW(rate, self.recipe.decay)
        optimizer.build(model.trainable_variables)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        manager = tf.train.CheckpointManager(
            checkpoint, job.name, max_to_keep=None, checkpoint_name="checkpoint"
        )

        @tf.function(autograph=False)
        def learn(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
            optimizer.apply(tape.gradient(loss, model.trainable_variables))

        images, labels = pictures(job.task)
        random = np.random.default_rng(self.recipe.seed + job.order)
        for step in range(1, job.steps + 1):
            batch = random.integers(len(labels), size=BATCH)
            learn(images[batch].transpose(0, 2, 3, 1), labels[batch])
            if step % job.every == 0:
                manager.save(step)

    def derived(self) -> None:
        for name, parent in (("prefixed", self.save(2)), ("served", "gentle-4/checkpoint-30")):
            self.load(parent).export(name, verbose=False)
            self.note(name, "export", parent)
