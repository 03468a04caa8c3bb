"""Models that are split between the ranks, as by `fully_shard`."""
