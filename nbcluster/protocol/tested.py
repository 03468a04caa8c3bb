"""The overrides reach into Keras and TensorFlow, so only these series may run them."""

TESTED = {"tensorflow": "2.22", "keras": "3.16"}
