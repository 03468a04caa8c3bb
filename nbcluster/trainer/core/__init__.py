"""What every cell has, whatever its framework: shell, output, files, controls, reports."""
