"""A worker's side: its devices, its trainers, and watching over them."""
