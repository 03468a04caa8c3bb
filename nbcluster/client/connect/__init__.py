"""Reaching a scheduler, or starting a local one."""
