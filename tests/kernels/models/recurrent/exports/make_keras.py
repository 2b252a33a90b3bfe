"""Writes the Keras exports in this folder. Needs keras, tensorflow and tf2onnx."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

FOLDER = Path(__file__).parent
WINDOW, INPUTS = 6, 3


def stacked():
    scaling = layers.Rescaling([0.5, 2.0, 0.3], offset=[-0.25, 2.0, -0.6])
    recurrent = [layers.LSTM(7, return_sequences=True), layers.Dropout(0.2), layers.LSTM(5)]
    head = [layers.Dense(4, "relu"), layers.BatchNormalization(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((WINDOW, INPUTS)), scaling, *recurrent, *head])


def plain():
    return keras.Sequential([keras.Input((WINDOW, INPUTS)), layers.LSTM(5), layers.Dense(1)])


def two_heads():
    window = keras.Input((WINDOW, INPUTS))
    hidden = layers.Dense(4, "elu")(layers.LSTM(5)(window))
    return keras.Model(window, [layers.Dense(1, "sigmoid")(hidden), layers.Dense(2, "swish")(hidden)])


def main():
    keras.utils.set_random_seed(0)
    for build in (plain, stacked, two_heads):
        model = build()
        model.set_weights(
            [weights + np.random.uniform(0, 0.3, weights.shape) for weights in model.get_weights()]
        )
        model(np.zeros((1, WINDOW, INPUTS), np.float32))
        model.export(FOLDER / f"keras_{build.__name__}.onnx", format="onnx", verbose=False)


if __name__ == "__main__":
    main()
