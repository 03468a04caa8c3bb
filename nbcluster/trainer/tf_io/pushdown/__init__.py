"""Putting off the work of a `tf.data` pipeline until it is known whose rows it is for.

Every rank runs a **raw** pipeline, which has the original's order and random draws but none of its
maps. It then finishes only its own rows of each batch, or, where rows depend on one another, its
turn of whole batches.
"""
