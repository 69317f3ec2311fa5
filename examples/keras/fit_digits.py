"""Trains a small network on scikit-learn's handwritten digits, with Adan on a server.

Alone, it starts a server of its own. As one of two synchronous workers:

    PARAMD_ADDRESS=127.0.0.1:7070 RANK=0 WORLD_SIZE=2 python examples/keras/fit_digits.py
"""

import os

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import paramd.keras

EPOCHS, STEPS_PER_EPOCH = 12, 20


def main() -> None:
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(images / 16, labels, train_size=1280, random_state=0)

    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    optimizer = paramd.keras.Adan(
        learning_rate=0.02,
        weight_decay=0.02,
        job="digits",
        schedule={"type": "cosine_decay", "decay_steps": EPOCHS * STEPS_PER_EPOCH},
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

    with optimizer:
        optimizer.pull_weights()  # Opens the job, so that a restarted worker knows where it is.
        model.fit(
            x[rank::world_size],
            y[rank::world_size],
            batch_size=len(x) // STEPS_PER_EPOCH // world_size,
            initial_epoch=optimizer.job.step // STEPS_PER_EPOCH,
            epochs=EPOCHS,
            verbose=2 if rank == 0 else 0,
        )
        steps = optimizer.job.step
    _, accuracy = model.evaluate(test_x, test_y, verbose=0)
    print(f"test accuracy {accuracy:.3f} after {steps} steps")


if __name__ == "__main__":
    main()
