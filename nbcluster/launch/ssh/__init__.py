"""Workers on machines that SSH reaches."""
