"""Running a step on part of a batch, for the back ends whose compiler does not share it out."""
