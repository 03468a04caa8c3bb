"""How values, files and modules travel between the notebook and trainers, both ways."""
