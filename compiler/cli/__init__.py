"""The accc and accc-opt commands."""
