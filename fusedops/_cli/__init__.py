"""The `fusedops` command."""
