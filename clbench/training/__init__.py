"""The training loop, the plugin interface, the batch sampler, the LR schedule and checkpointing."""
