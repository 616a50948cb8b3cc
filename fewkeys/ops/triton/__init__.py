"""The Triton back end. Imported on first use, since Triton is optional."""
