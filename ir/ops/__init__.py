"""The ops. Each has its shape rule, NumPy reference, gradient rule and builder in one place."""
