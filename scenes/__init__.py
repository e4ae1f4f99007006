"""The parity scenes and the demo scene, made by code."""
