"""The public functions and classes. They use only public Ray."""
