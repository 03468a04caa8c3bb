"""For a cell that uses no framework, so that its workers need not have or load one."""
