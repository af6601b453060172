"""A Keras job that takes its orders line by line, since importing Keras takes long.

Each order runs in a new model. It answers with the epoch at which training began, and the number
of updates that its optimizer had then. The order `die` kills it part-way through a save.
"""

import json
import os
import signal
import sys

import h5py
import keras
import numpy as np

X = np.random.default_rng(0).normal(size=(16, 4)).astype("f4")


def new_model():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile("adam", "mse", run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    return model


def callback(kind, run):
    if kind == "backup":
        return keras.callbacks.BackupAndRestore(
            run, double_checkpoint=True, delete_checkpoint=False
        )
    name = {"zip": "model-{epoch:02d}-{loss:.2f}.keras", "weights": "{epoch:02d}.weights.h5"}[kind]
    return keras.callbacks.ModelCheckpoint(f"{run}/{name}", save_weights_only=kind == "weights")


def train(kind, run, until, load=None, epoch=0, die=False):
    model, began = new_model(), []
    if load and kind == "zip":
        model = keras.models.load_model(load)
    elif load and kind == "weights":
        model.load_weights(load)

    def note(epoch, _):
        began.append((epoch, int(model.optimizer.iterations.numpy())))
        if die and epoch + 1 == until:
            h5py.Group.create_dataset = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [callback(kind, run), keras.callbacks.LambdaCallback(on_epoch_begin=note)]
    model.fit(X, X[:, :1], 8, epochs=until, initial_epoch=epoch, callbacks=callbacks, verbose=0)
    return began[0]


if __name__ == "__main__":
    for line in sys.stdin:
        print("began", json.dumps(train(**json.loads(line))), flush=True)
