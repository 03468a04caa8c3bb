"""The kernel side: connecting, submitting cells and following runs."""
