"""What conversion and distillation train with: the stepper, the KL, learning rates, ranks and the workspace."""
