"""Simulators and robots under the observation contract of `etude.core.embodiment`."""
