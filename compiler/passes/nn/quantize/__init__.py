"""Integer and fixed-point formats for `nn`: which each tensor gets, and the ops that follow."""
