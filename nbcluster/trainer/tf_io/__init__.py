"""`tf.data` and `tf.summary`, which a cell may use under any back end."""
