"""The orthogonalised read of a matrix memory."""
