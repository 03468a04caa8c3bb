"""`%cluster` and `%%cluster`: their flags, subcommands and completion."""
