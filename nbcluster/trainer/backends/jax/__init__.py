"""JAX, by itself or under Keras. Arrays span the gang, and the compiler shares out the work."""
