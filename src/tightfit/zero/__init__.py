"""ZeRO stages 1 and 2 (Rajbhandari et al., 2020) around any `torch.optim` optimizer."""
