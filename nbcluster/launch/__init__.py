"""Starting a scheduler and workers on other machines."""
