"""Summing arrays over the ranks on their hosts: through shared memory, or else over TCP."""
