"""Hooks into Ray's callbacks for Lightning, Keras and Transformers. They run in a worker."""
