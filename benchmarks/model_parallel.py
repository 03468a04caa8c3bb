"""Each rank's peak memory under Keras's ModelParallel, against a whole copy on each rank.

`KERAS_BACKEND=jax python -m benchmarks.model_parallel`. Each case has new trainers, and stores a
checkpoint with its file of weights.
"""

from benchmarks.sharding import MEASURING, compare

CELL = f"""
import json, re, jax, keras, numpy as np

def main():
    {MEASURING}
    if is_sharded:
        devices = keras.distribution.list_devices()
        mesh = keras.distribution.DeviceMesh((1, len(devices)), ("batch", "model"), devices)
        layouts = keras.distribution.LayoutMap(mesh)
        layouts[".*/kernel"] = (None, "model")
        keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))
    stack = [keras.layers.Dense(width) for _ in range(layers)]
    model = keras.Sequential([keras.Input((width,)), *stack])
    model.compile(keras.optimizers.AdamW(), "mse")
    rows = np.ones((24, width), "float32")
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: peaks.update(training=peak()))
    model.fit(rows, rows, batch_size=8, verbose=0, callbacks=[note])
    peaks["saving"] = peak()
    print(json.dumps(peaks))

main()
"""

if __name__ == "__main__":
    compare(CELL, ("whole", "ModelParallel"), __doc__, stores=True)
