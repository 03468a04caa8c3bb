"""Making Keras forget earlier cells. The notebook owns the state, and sends what it has."""

import keras

from nbcluster.shipping import kinds


class Defaults:
    def __init__(self) -> None:
        self._settings = {library: library.settings() for library in kinds.frameworks()}
        self._registered = dict(keras.saving.get_custom_objects())

    def restore(self) -> None:
        keras.utils.clear_session(free_memory=False)
        for library, settings in self._settings.items():
            library.apply_settings(settings)
        keras.saving.get_custom_objects().clear()
        keras.saving.get_custom_objects().update(self._registered)
