"""What every part needs: devices, digests, finding a model, escaping, safe outputs, quantities, chat templates."""
