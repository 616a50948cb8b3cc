"""What several parts of the package need: loading, devices, losses and progress bars."""
