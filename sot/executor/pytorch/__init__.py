"""What torch does: tensor operations and their guards, modes, autograd and DTensors."""
