"""The child process of a worker that runs cells, kept warm between them."""
