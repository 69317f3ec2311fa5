"""The parts of `paramd.torch.DiLoCo`."""
