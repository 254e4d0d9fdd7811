"""The parts of looptree-tile-opencl: problems, their model, their operands and their nests."""
