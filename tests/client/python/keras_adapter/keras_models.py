"""Models and data for the tests of the Keras adapter."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from support.common import assert_matches

LOSS = "sparse_categorical_crossentropy"
_IMAGES, _LABELS = load_digits(return_X_y=True)


def digits(count):
    return (_IMAGES[:count] / 16).astype(np.float32), _LABELS[:count]


def _dense(units, activation, seed):
    initializer = keras.initializers.GlorotUniform(seed)
    return layers.Dense(units, activation, kernel_initializer=initializer)


def classifier(seed=0, width=16, middle=(), built=True):
    start = [keras.Input((64,))] if built else []
    return keras.Sequential(
        [*start, _dense(width, "tanh", seed), *middle, _dense(10, "softmax", seed)]
    )


class Bag(keras.Model):
    """Subclassed, and with an embedding of each pixel's shade, whose gradient is IndexedSlices."""

    def __init__(self):
        super().__init__()
        initializer = keras.initializers.RandomNormal(seed=0)
        self.shades = layers.Embedding(40, 2, embeddings_initializer=initializer)
        self.head = _dense(10, "softmax", 0)

    def call(self, images):
        rows = self.shades(keras.ops.cast(images * 16, "int32"))
        return self.head(keras.ops.reshape(rows, (-1, 128)))


class Rotating(layers.Layer):
    """Assigns its trained weight inside a branch of the graph, and keeps its norm."""

    def build(self, shape):
        initializer = keras.initializers.RandomNormal(1.0, 0.5, seed=0)
        self.scale = self.add_weight(shape=shape[-1:], initializer=initializer, name="scale")

    def call(self, inputs, training=False):
        def rotate():
            self.scale.assign(tf.roll(self.scale, 1, 0))

        if training:
            tf.cond(tf.size(inputs) > 0, rotate, lambda: None)
        return inputs * self.scale


@keras.saving.register_keras_serializable("tests")
class Counting(layers.Layer):
    """Has non-trainable weights that float32 cannot hold."""

    def build(self, shape):
        self.seen = self.add_weight((), "zeros", "int64", trainable=False, name="seen")
        self.time = self.add_weight((1,), "zeros", "float64", trainable=False, name="time")
        self.odd = self.add_weight((), "zeros", "bool", trainable=False, name="odd")
        self.seen.assign(2**53 + 1)

    def call(self, inputs, training=False):
        if training:
            self.seen.assign_add(1)
            self.time.assign(self.time._value + 1 + 2**-40)
            self.odd.assign(tf.logical_not(self.odd))
        return inputs


class Centering(layers.Layer):
    """Computes from a copy of its weight that no graph could make."""

    def adapt(self, samples):
        self.mean = self.add_weight(shape=samples.shape[1:], trainable=False, name="mean")
        self.mean.assign(samples.mean(0))
        self.finalize_state()

    def finalize_state(self):
        self.copy = self.mean.numpy()

    def call(self, inputs):
        return (inputs - self.copy) / 4


def fit(model, optimizer, data, batch_size, *, compiled_with=(), **options):
    model.compile(optimizer, LOSS, **dict(compiled_with))
    model.fit(*data, batch_size=batch_size, shuffle=False, verbose=0, **options)
    return model


def tape_step(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, model(x)))
    gradients = tape.gradient(loss, model.trainable_weights)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    return gradients


def steps(model, start, stop):
    """Eagerly, which is quicker than a trace, and with the compiled optimizer."""
    for step in range(start, stop):
        batch = slice(8 * step, 8 * step + 8)
        x, y = (part[batch] for part in digits(8 * stop))
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
            loss = model.optimizer.scale_loss(tf.reduce_mean(losses))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return model


def assert_same_weights(model, other):
    for weight, expected in zip(model.get_weights(), other.get_weights(), strict=True):
        assert_matches(weight, expected)


def assert_same_bits(model, weights):
    for weight, expected in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(weight, expected, strict=True)


def assert_held(weights, model):
    """`weights` are a job's or a file's, by name."""
    held, own = (
        sorted((value.shape, str(value.dtype), value.tobytes()) for value in values)
        for values in (weights.values(), model.get_weights())
    )
    assert held == own


def vector(*values, name="w", **options):
    variable = keras.Variable(np.array(values, np.float32), name=name)
    for key, value in options.items():
        setattr(variable, key, value)
    return variable
