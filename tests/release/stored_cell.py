"""What the frozen stored run was made by, under Python 3.11 and Keras 3.16."""

SETUP = """
import keras, numpy as np
x = np.linspace(-1, 1, 128, dtype="float32").reshape(32, 4)
y = x.sum(axis=1)
"""
CELL = """
print("training")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse")
history = model.fit(x, y, batch_size=8, epochs={}, verbose=0).history
"""
