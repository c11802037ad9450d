"""Runs a schedule on its back end, with its gradients."""
