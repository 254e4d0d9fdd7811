"""`accc eval --diagnose`: which tensors lose accuracy, and the narrowest formats that keep it."""
