"""Fused CPU kernels, written in Python and compiled for this processor when they are first used."""
